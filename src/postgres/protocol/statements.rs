//! The statements and portals that the driver has made and not closed.
//!
//! The driver calls its statements s0, s1 and so on in every process, and a pooler may run each
//! transaction on another backend. There a name is missing, or stale, or another client's. So the
//! text and the types stay here, and each run parses the unnamed statement in the same request.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::columns::{Description, HELD_ROWS_TEXT, HeldRows};
use super::frames::{HEADER, SYNC, frame, frames, put_frame, string};
use super::request::{Edit, Kind, Name, Request};
use super::sql::Sql;

/// Roughly what a cache keeps of a statement that failed to prepare, besides its text.
const TRACE_OF_A_FAILURE: usize = 256;

#[derive(Default)]
pub(super) struct Statements {
    /// Statements that are prepared from now on get no name on the server.
    pub(super) are_unnamed: bool,
    /// `Some` during a call that will ask for its rows if their columns have changed.
    pub(super) held_rows: Option<HeldRows>,
    by_name: BTreeMap<Name, Statement>,
    portals: BTreeMap<Name, Sql>,
    newest: Name,
    weight: usize,
}

struct Statement {
    sql: Sql,
    /// The bytes of SQL that it counts for.
    weight: usize,
    place: Place,
}

enum Place {
    Server,
    Here(Arc<Description>),
    HeldRows,
}

impl Statements {
    /// What the driver's frames ask for, and the SQL in them, if there is any.
    pub(super) fn read<'a>(&self, bytes: &'a [u8]) -> (Request, Option<&'a [u8]>) {
        let (mut request, mut text) = (Request::default(), None);
        for (tag, body) in frames(bytes) {
            match tag {
                b'Q' => (request.kind, text) = (Kind::Query, Some(string(body, 0))),
                b'P' => {
                    (request.kind, text) = (Kind::Prepare, Some(string(body, 1)));
                    request.parses = Some(string(body, 0).into());
                }
                b'B' => {
                    (request.kind, request.binds) = (Kind::Prepare, true);
                    let statement = self.by_name.get(string(body, 1));
                    request.sql = statement.map(|it| it.sql).unwrap_or_default();
                }
                b'E' if request.binds => request.kind = Kind::Execute,
                b'E' => {
                    request.kind = Kind::Execute;
                    let sql = self.portals.get(string(body, 0));
                    request.sql = sql.copied().unwrap_or_default();
                }
                b'C' => request.kind = Kind::Close,
                _ => {}
            }
        }
        request.sql = text.map_or(request.sql, Sql::read);
        request.stores_nothing = request.sql.reads_catalog;
        (request, text)
    }

    /// The reply to a request about a statement that the server does not have.
    pub(super) fn answer(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        let (tag, body) = frames(bytes).next()?;
        let place = |name: &[u8]| self.by_name.get(name).map(|statement| &statement.place);
        match tag {
            b'C' => {
                let name = string(body.strip_prefix(b"S")?, 0);
                place(name).filter(|place| !matches!(place, Place::Server))?;
                self.close(name);
                Some(frame(b'3', &[]))
            }
            b'P' if self.holds_rows() && string(body, 1) == HELD_ROWS_TEXT.as_bytes() => {
                self.add(string(body, 0), Sql::default(), 0, Place::HeldRows);
                self.held_rows.as_ref().map(HeldRows::describe)
            }
            b'B' if self.holds_rows() && matches!(place(string(body, 1))?, Place::HeldRows) => {
                Some([frame(b'2', &[]), self.held_rows.take()?.frames].concat())
            }
            _ => None,
        }
    }

    /// Writes the driver's frames as the server is to get them.
    pub(super) fn translate(&mut self, bytes: &[u8], request: &mut Request, out: &mut Vec<u8>) {
        let (tag, body) = frames(bytes).next().unwrap_or_default();
        let name = || string(body, 0);
        match tag {
            b'P' if !name().is_empty() => {
                self.add(name(), request.sql, body.len(), Place::Server);
                if self.are_unnamed {
                    put_frame(out, b'P', &[&body[name().len()..]]);
                    put_frame(out, b'D', &[b"S\0"]);
                    request.edit = Edit::Describes(Description {
                        text: string(body, 1).into(),
                        ..Description::default()
                    });
                    return out.extend_from_slice(SYNC);
                }
            }
            b'B' => {
                let (portal, name) = (name(), string(body, 1));
                if !portal.is_empty() {
                    self.portals.insert(portal.into(), request.sql);
                }
                if let Some(Place::Here(statement)) = self.by_name.get(name).map(|it| &it.place) {
                    statement.put_bind(portal, &body[portal.len() + 1 + name.len()..], out);
                    request.edit = Edit::Runs(statement.clone());
                    return out.extend_from_slice(&bytes[HEADER + body.len()..]);
                }
            }
            b'C' => match name().split_first() {
                Some((b'S', name)) => self.close(name),
                Some((_, name)) => _ = self.portals.remove(name),
                None => {}
            },
            _ => {}
        }
        out.extend_from_slice(bytes);
    }

    pub(super) fn described(&mut self, name: &[u8], description: Description) {
        if let Some(statement) = self.by_name.get_mut(name) {
            statement.place = Place::Here(Arc::new(description));
        }
    }

    /// A statement that failed to prepare still counts, since deadpool's cache keeps its text.
    pub(super) fn parse_failed(&mut self, name: &[u8]) {
        self.by_name.remove(name);
        self.weight += TRACE_OF_A_FAILURE;
    }

    pub(super) fn hold(&mut self, bytes: &[u8]) {
        if let Some(held) = &mut self.held_rows {
            held.frames.extend_from_slice(bytes);
        }
    }

    pub(super) fn end_loan(&mut self) {
        self.held_rows = None;
        // The driver closes none that it has failed to bind.
        self.portals.clear();
    }

    pub(super) fn holds_rows(&self) -> bool {
        (self.held_rows.as_ref()).is_some_and(|held| !held.columns.is_empty())
    }

    pub(super) fn count(&self) -> usize {
        self.by_name.len()
    }

    /// The bytes of SQL kept since `tare`. The newest statement is left out, since the wire cannot
    /// tell yet whether it is cached, or will be closed as soon as it has run.
    pub(super) fn weight(&self) -> usize {
        self.weight - self.by_name.get(&self.newest).map_or(0, |it| it.weight)
    }

    /// Stops weighing the statements of the moment. The cache has been cleared, so any that remain
    /// are held by the app.
    pub(super) fn tare(&mut self) {
        self.by_name.values_mut().for_each(|it| it.weight = 0);
        self.weight = 0;
    }

    fn add(&mut self, name: &[u8], sql: Sql, weight: usize, place: Place) {
        let statement = Statement { sql, weight, place };
        self.by_name.insert(name.into(), statement);
        self.newest = name.into();
        self.weight += weight;
    }

    fn close(&mut self, name: &[u8]) {
        self.weight -= self.by_name.remove(name).map_or(0, |it| it.weight);
    }
}
