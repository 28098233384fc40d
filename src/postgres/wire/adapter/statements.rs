//! Prepared statements that have no name on the server.
//!
//! The driver calls its statements s0, s1 and so on in every process, and a pooler may run each
//! transaction on another backend. There a name is missing, or stale, or another client's. So the
//! text and the types stay here, and each run parses the unnamed statement in the same request.
//!
//! The server then no longer checks that the columns are those that the driver will decode. It
//! still refuses another number of them, and the rest is checked here, after the statement has run.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::{BufMut, BytesMut};

use super::{SYNC, frame, put_frame};
use crate::postgres::wire::frames::{HEADER, strings, whole_frames};
use crate::postgres::wire::server_error::{COLUMNS_CHANGED, COLUMNS_MISCOUNTED};
use crate::postgres::wire::sql::Sql;
use crate::postgres::wire::statements::Name;

/// The statement that yields the [`HeldRows`]. It never reaches the server.
pub(crate) const HELD_ROWS_TEXT: &str = "/* mendpool: the rows that were held back */";
/// How the driver ends a Bind: one format for all columns, which is binary.
const ALL_BINARY: &[u8] = &[0, 1, 0, 1];
const BINARY: [u8; 2] = [0, 1];

pub(super) struct Statements {
    pub(super) keeps_names: bool,
    by_name: HashMap<Name, Statement>,
    /// `Some` while the caller would fetch them.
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
    /// Their number and their types, which a Parse takes as the server has described them.
    parameters: Box<[u8]>,
    /// The body of a RowDescription, or empty.
    columns: Box<[u8]>,
}

/// The result of a statement that has run, and whose columns have changed. Running it again could
/// repeat a write. So the driver gets the reply without the rows, and then gets those as the result
/// of a statement of their own, whose types it can look up with nothing in the way.
#[derive(Default)]
pub(super) struct HeldRows {
    columns: Box<[u8]>,
    frames: BytesMut,
}

/// What a reply needs before the driver may have it.
pub(super) enum Edit {
    None,
    /// It describes a statement, which is to be remembered.
    Describes(Name, Unnamed),
    /// It also answers a Parse and a Describe that the driver knows nothing of.
    Runs(Arc<Unnamed>),
    /// Its rows become [`HeldRows`].
    Holds,
}

pub(super) enum Translated {
    /// With what it runs.
    Sent(Sql, Edit),
    /// With the reply, short of its ReadyForQuery.
    Answered(BytesMut),
}

/// The driver would decode the rows as something else. It has been given a FATAL in their place.
pub(super) struct Unreadable;

impl Statements {
    pub(super) fn new(keeps_names: bool) -> Self {
        Self {
            keeps_names,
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
            (b'Q', text, _) => Sql::of_batch(text, false),
            (b'P', [], text) => Sql::of_statement(text, false),
            (b'P', name, text) if text == HELD_ROWS_TEXT.as_bytes() && self.holds_rows() => {
                self.by_name.insert(name.into(), Statement::HeldRows);
                return Translated::Answered(self.describe_held_rows());
            }
            (b'P', name, text) if self.keeps_names => {
                let statement = Statement::Named(Sql::of_statement(text, false));
                self.by_name.insert(name.into(), statement);
                Sql::default()
            }
            (b'P', name, text) => {
                put_frame(out, b'P', &[&body[name.len()..]]);
                put_frame(out, b'D', &[b"S\0"]);
                out.put_slice(SYNC);
                let statement = Unnamed {
                    text: text.into(),
                    sql: Sql::of_statement(text, false),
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
    ) -> Result<(), Unreadable> {
        let body = &frame[HEADER..];
        match (frame[0], &mut *edit) {
            (b't', Edit::Describes(_, statement)) => statement.parameters = body.into(),
            (b'T' | b'n', Edit::Describes(name, statement)) => {
                statement.columns = body.into();
                let statement = Statement::Unnamed(Arc::new(std::mem::take(statement)));
                self.by_name.insert(std::mem::take(name), statement);
            }
            (b'1', Edit::Runs(_)) => return Ok(()),
            (b'T' | b'n', Edit::Runs(statement)) => {
                if body.is_empty() || columns(body).eq(columns(&statement.columns)) {
                    return Ok(());
                }
                let Some(held) = &mut self.held else {
                    put_frame(out, b'E', &[columns_changed().as_bytes()]);
                    return Err(Unreadable);
                };
                (held.columns, *edit) = (body.into(), Edit::Holds);
                return Ok(());
            }
            (b'E', Edit::Runs(_)) if is_miscount(body) => {
                put_frame(out, b'E', &[&as_stale_plan(body)]);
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

    fn describe_held_rows(&self) -> BytesMut {
        let columns = self.held.as_ref().map_or(&[][..], |held| &held.columns);
        let mut reply = frame(b'1', &[]);
        put_frame(&mut reply, b't', &[&[0, 0]]);
        put_frame(&mut reply, b'T', &[columns]);
        reply
    }
}

impl Unnamed {
    /// `values` is the driver's Bind from the end of the statement's name on.
    fn bind(&self, portal: &[u8], values: &[u8], out: &mut BytesMut) {
        put_frame(out, b'P', &[b"\0", &self.text, b"\0", &self.parameters]);
        // With a format for each column, the server checks their number before it runs anything.
        match self
            .columns
            .first_chunk()
            .zip(values.strip_suffix(ALL_BINARY))
        {
            Some((count, values)) => {
                let formats = BINARY.repeat(u16::from_be_bytes(*count).into());
                put_frame(out, b'B', &[portal, b"\0", values, count, &formats]);
            }
            None => put_frame(out, b'B', &[portal, b"\0", values]),
        }
        put_frame(out, b'D', &[b"P", portal, b"\0"]);
    }
}

/// The name of the statement that a request closes.
fn closed_by(request: &[u8]) -> Option<&[u8]> {
    let [b'C', _, _, _, _, b'S', name @ ..] = request else {
        return None;
    };
    strings(name).next()
}

/// The name and the type of each column in a RowDescription. Its table may have been made anew.
fn columns(description: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = description.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let name = strings(rest).next()?;
        let (details, after) = rest.get(name.len() + 1..)?.split_first_chunk::<18>()?;
        rest = after;
        Some((name, &details[6..10]))
    })
}

fn is_miscount(error: &[u8]) -> bool {
    strings(error).any(|field| field.strip_prefix(b"R") == Some(COLUMNS_MISCOUNTED.as_bytes()))
}

/// The server's refusal, with the code and the words that it has for a named statement.
fn as_stale_plan(error: &[u8]) -> Vec<u8> {
    let fields = strings(error).map(|field| match field.first() {
        Some(b'C') => &b"C0A000"[..],
        Some(b'M') => b"Mcached plan must not change result type",
        _ => field,
    });
    fields.collect::<Vec<_>>().join(&0)
}

fn columns_changed() -> String {
    format!(
        "SFATAL\0VFATAL\0C08007\0R{COLUMNS_CHANGED}\0Mmendpool ended the connection: \
         the statement has run, but its columns have changed since it was prepared\0\0"
    )
}
