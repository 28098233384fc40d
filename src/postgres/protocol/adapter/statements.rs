//! Prepared statements that have no name on the server.
//!
//! The driver calls its statements s0, s1 and so on in every process, and a pooler may run each
//! transaction on another backend. There a name is missing, or stale, or another client's. So the
//! text and the types stay here, and each run parses the unnamed statement in the same request.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};

use super::columns::{self, HELD_ROWS_TEXT, HeldRows};
use super::{SYNC, frame, put_frame, refusal};
use crate::postgres::protocol::frames::{HEADER, strings, whole_frames};
use crate::postgres::protocol::sql::{Sql, keeps_session_state};
use crate::postgres::protocol::statements::Name;

pub(super) struct Translator {
    pub(super) keeps_names: bool,
    pub(super) refuses_session_state: bool,
    by_name: HashMap<Name, Statement>,
    /// `Some` during a call that will ask for its rows if their columns have changed.
    pub(super) held: Option<HeldRows>,
}

enum Statement {
    Named(Sql),
    Unnamed(Arc<Unnamed>),
    HeldRows,
}

#[derive(Default)]
pub(super) struct Unnamed {
    text: Box<[u8]>,
    sql: Sql,
    /// The parameters' number and types, which a Parse takes as the server has described them.
    parameters: Box<[u8]>,
    /// The body of a RowDescription, or empty.
    columns: Box<[u8]>,
}

/// What a reply needs before the driver may have it.
pub(super) enum Edit {
    None,
    /// This and `Describes` are for a Parse. The statement is remembered if the server accepts it.
    Names(Name, Sql),
    Describes(Name, Unnamed),
    /// It also answers a Parse and a Describe that the driver knows nothing of.
    Runs(Arc<Unnamed>),
    /// Its rows become [`HeldRows`].
    Holds,
    /// Nothing of it is passed on but an error.
    Discards,
    /// Its error becomes the adapter's own.
    Refuses,
}

pub(super) enum Translated {
    /// It goes to the server. `Sql` says what it runs.
    Sent(Sql, Edit),
    /// The adapter answers it, with these frames and then a ReadyForQuery.
    Answered(BytesMut),
}

/// The driver would decode the rows as something else.
pub(super) struct ColumnsChanged;

impl Translator {
    pub(super) fn new(keeps_names: bool) -> Self {
        Self {
            keeps_names,
            refuses_session_state: false,
            by_name: HashMap::new(),
            held: None,
        }
    }

    /// Whether the request closes a statement that the server does not have. That is then done.
    pub(super) fn closes_unnamed(&mut self, request: &[u8]) -> bool {
        let name = closed_by(request);
        let statement = name.and_then(|name| self.by_name.get(name));
        matches!(statement, Some(Statement::Unnamed(_) | Statement::HeldRows))
            && name.and_then(|name| self.by_name.remove(name)).is_some()
    }

    pub(super) fn translate(&mut self, request: &[u8], out: &mut BytesMut) -> Translated {
        let first = whole_frames(request).next().unwrap_or(request);
        let (body, rest) = (&first[HEADER..], &request[first.len()..]);
        let mut fields = strings(body);
        let mut field = || fields.next().unwrap_or_default();
        let sql = match (first[0], field(), field()) {
            (b'Q', text, _) | (b'P', _, text)
                if self.refuses_session_state && keeps_session_state(text) =>
            {
                refusal::put_failing_request(out);
                return Translated::Sent(Sql::default(), Edit::Refuses);
            }
            (b'Q', text, _) | (b'P', [], text) => Sql::read(text),
            (b'P', name, text) if text == HELD_ROWS_TEXT.as_bytes() && self.holds_rows() => {
                self.by_name.insert(name.into(), Statement::HeldRows);
                return Translated::Answered(
                    self.held.iter().flat_map(HeldRows::describe).collect(),
                );
            }
            (b'P', name, text) if self.keeps_names => {
                out.put_slice(request);
                let edit = Edit::Names(name.into(), Sql::read(text));
                return Translated::Sent(Sql::default(), edit);
            }
            (b'P', name, text) => {
                put_frame(out, b'P', &[&body[name.len()..]]);
                put_frame(out, b'D', &[b"S\0"]);
                out.put_slice(SYNC);
                let statement = Unnamed {
                    text: text.into(),
                    sql: Sql::read(text),
                    ..Unnamed::default()
                };
                return Translated::Sent(Sql::default(), Edit::Describes(name.into(), statement));
            }
            (b'B', portal, name) => match self.by_name.get(name) {
                Some(Statement::Unnamed(statement)) => {
                    statement.bind(portal, &body[portal.len() + 1 + name.len()..], out);
                    out.put_slice(rest);
                    return Translated::Sent(statement.sql, Edit::Runs(statement.clone()));
                }
                Some(Statement::HeldRows) => {
                    let mut reply = frame(b'2', &[]);
                    reply.unsplit(self.held.take().unwrap_or_default().frames);
                    return Translated::Answered(reply);
                }
                Some(Statement::Named(sql)) => *sql,
                None => Sql::UNREADABLE,
            },
            _ => {
                closed_by(request).and_then(|name| self.by_name.remove(name));
                Sql::default()
            }
        };
        out.put_slice(request);
        Translated::Sent(sql, Edit::None)
    }

    /// Passes on a frame of a reply, other than a row.
    pub(super) fn edit(
        &mut self,
        edit: &mut Edit,
        frame: &[u8],
        out: &mut BytesMut,
    ) -> Result<(), ColumnsChanged> {
        let body = &frame[HEADER..];
        match (frame[0], edit) {
            (b'1', Edit::Names(name, sql)) => {
                self.by_name
                    .insert(std::mem::take(name), Statement::Named(*sql));
            }
            (b't', Edit::Describes(_, statement)) => statement.parameters = body.into(),
            (b'T' | b'n', Edit::Describes(name, statement)) => {
                statement.columns = body.into();
                let statement = Statement::Unnamed(Arc::new(std::mem::take(statement)));
                self.by_name.insert(std::mem::take(name), statement);
            }
            (b'T', Edit::Runs(statement)) if !columns::agree(body, &statement.columns) => {
                return Err(ColumnsChanged);
            }
            (b'1' | b'T' | b'n', Edit::Runs(_)) | (b'C' | b'Z', Edit::Discards) => return Ok(()),
            (b'E', Edit::Runs(_)) if columns::is_miscount(body) => {
                put_frame(out, b'E', &[&columns::as_stale_plan(body)]);
                return Ok(());
            }
            (b'E', Edit::Refuses) if refusal::is_expected(body) => {
                refusal::put_error(out);
                return Ok(());
            }
            (b'C', Edit::Holds) => self.hold(frame),
            _ => {}
        }
        out.put_slice(frame);
        Ok(())
    }

    pub(super) fn hold(&mut self, bytes: &[u8]) {
        if let Some(held) = &mut self.held {
            held.frames.put_slice(bytes);
        }
    }

    pub(super) fn holds_rows(&self) -> bool {
        (self.held.as_ref()).is_some_and(|held| !held.columns.is_empty())
    }
}

impl Unnamed {
    /// `values` is the driver's Bind from the end of the statement's name on.
    fn bind(&self, portal: &[u8], values: &[u8], out: &mut BytesMut) {
        put_frame(out, b'P', &[b"\0", &self.text, b"\0", &self.parameters]);
        match columns::with_format_for_each(values, &self.columns) {
            Some((values, formats)) => put_frame(out, b'B', &[portal, b"\0", values, &formats]),
            None => put_frame(out, b'B', &[portal, b"\0", values]),
        }
        put_frame(out, b'D', &[b"P", portal, b"\0"]);
    }
}

/// The name of the statement that a request closes.
pub(super) fn closed_by(request: &[u8]) -> Option<&[u8]> {
    let [b'C', _, _, _, _, b'S', name @ ..] = request else {
        return None;
    };
    strings(name).next()
}
