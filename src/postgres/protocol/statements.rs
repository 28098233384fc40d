//! The statements and portals that the driver has made and not closed.
//!
//! Their text and types stay here, so a run can parse its statement again in the same request. It
//! does when the server's plan was made under other settings, and behind a pooler, where a name is
//! missing, or stale, or another client's.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::description::{Description, hash};
use super::frames::{HEADER, frame, frames, put_close, put_frame, put_run, put_statement, string};
use super::held_rows::{HELD_ROWS_TEXT, HeldRows};
use super::naming::{Keeper, Naming};
use super::request::{Edit, Kind, Name, Request};
use super::session_settings::SettingsKey;
use super::sql::Sql;
use super::terms::Step;
use super::type_lookups::{Lookup, TypeLookups};

/// Roughly what a cache keeps of a statement that failed to prepare, besides its text.
const TRACE_OF_A_FAILURE: usize = 256;

#[derive(Default)]
pub(super) struct Statements {
    pub(super) naming: Naming,
    /// `Some` during a call that will ask for its rows if their columns have changed.
    pub(super) held_rows: Option<HeldRows>,
    pub(super) type_lookups: TypeLookups,
    by_name: BTreeMap<Name, Statement>,
    portals: BTreeMap<Name, Sql>,
    newest: Name,
    weight: usize,
}

#[derive(Default)]
pub(super) struct Statement {
    pub(super) sql: Sql,
    /// `None` for that of the held rows, and until the server has answered.
    pub(super) description: Option<Arc<Description>>,
    /// Of the description and, from the first run on, of the look-ups.
    pub(super) fingerprint: u64,
    /// Those on which the driver's idea of its types rests. They follow its Parse, so they are
    /// gathered at the first run.
    pub(super) lookups: Option<Vec<Arc<Lookup>>>,
    /// The last request that validated it inside a transaction, and the `names` of its settings.
    pub(super) validated_by: Option<(u64, u64)>,
    /// The bytes of SQL that it counts for.
    weight: usize,
    /// It has not run since the last call of `unused`.
    is_unused: bool,
    /// The server may have something under its name.
    is_named: bool,
    /// The request that last parsed it by name, and the `plans` of its settings.
    plan: Option<(u64, u64)>,
}

/// Where a request stands, as it is written.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) number: u64,
    /// Requests with a lower number have been answered.
    pub(super) answered: u64,
    pub(super) settings: SettingsKey,
}

impl Statement {
    /// A Parse that is still outstanding may be skipped, and leave the old plan in place.
    pub(super) fn has_plan(&self, at: Position) -> bool {
        let fits = |(number, plans)| number < at.answered && plans == at.settings.plans;
        self.plan.is_some_and(fits) && !self.sql.reads_clock
    }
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

    /// The statement of a request that begins with a Bind.
    pub(super) fn bound_by(&mut self, bytes: &[u8]) -> Option<&mut Statement> {
        let (_, body) = frames(bytes).next().filter(|(tag, _)| *tag == b'B')?;
        let statement = self.by_name.get_mut(string(body, 1))?;
        if let (None, Some(description)) = (&statement.lookups, &statement.description) {
            let lookups = self.type_lookups.behind(description);
            for lookup in &lookups {
                statement.fingerprint = hash((statement.fingerprint, &lookup.rows));
            }
            statement.lookups = Some(lookups);
        }
        Some(statement)
    }

    /// The reply to a request about a statement that the server does not have.
    pub(super) fn answer(&mut self, bytes: &[u8], now: Instant) -> Option<Vec<u8>> {
        let (tag, body) = frames(bytes).next()?;
        match tag {
            b'C' => {
                let name = string(body.strip_prefix(b"S")?, 0);
                let statement = self.by_name.get(name).filter(|it| !it.is_named)?;
                // It has never run, as when the driver finds a parameter of the wrong type.
                if let (None, Some(description)) = (&statement.lookups, &statement.description) {
                    self.naming.revise(description.text_hash, false, now);
                }
                self.close(name);
                Some(frame(b'3', &[]))
            }
            b'P' if self.holds_rows() && string(body, 1) == HELD_ROWS_TEXT.as_bytes() => {
                self.add(string(body, 0), Statement::default());
                self.held_rows.as_ref().map(HeldRows::describe)
            }
            b'B' if self.holds_rows() && self.bound_by(bytes)?.description.is_none() => {
                Some([frame(b'2', &[]), self.held_rows.take()?.frames].concat())
            }
            _ => None,
        }
    }

    /// Writes the driver's frames as the server is to get them.
    pub(super) fn translate(
        &mut self,
        bytes: &[u8],
        request: &mut Request,
        at: Position,
        out: &mut Vec<u8>,
    ) {
        let (tag, body) = frames(bytes).next().unwrap_or_default();
        let rest = bytes.get(HEADER + body.len()..).unwrap_or_default();
        if request.binds && self.naming.needs_discard(request.sql, at.settings) {
            put_statement("DISCARD PLANS", out);
            request.prefix.push(Step::Other);
        }
        let is_written = match (tag, string(body, 0)) {
            (b'P', _) => return self.put_prepare(body, rest, request, at, out),
            (b'B', _) => self.put_bind(body, request, at, out),
            (b'C', [b'S', name @ ..]) => {
                self.close(name);
                false
            }
            (b'C', [_, name @ ..]) => {
                self.portals.remove(name);
                false
            }
            _ => false,
        };
        out.extend_from_slice(if is_written { rest } else { bytes });
    }

    fn put_prepare(
        &mut self,
        body: &[u8],
        rest: &[u8],
        request: &mut Request,
        at: Position,
        out: &mut Vec<u8>,
    ) {
        let mut description = Description::of_parse(body);
        description.revision = self.naming.revision(&description);
        request.text_hash = description.text_hash;
        let is_named = self.naming.keeps_backend();
        let name = if is_named { &*description.name } else { b"" };
        (self.naming).put_parse(name, &description, &description.declared, at.settings, out);
        if description.is_unnamed() {
            return out.extend_from_slice(rest);
        }
        put_frame(out, b'D', &[b"S", name, b"\0"]);
        put_frame(out, b'S', &[]);
        let statement = Statement {
            sql: request.sql,
            weight: body.len(),
            is_named,
            plan: is_named.then_some((at.number, at.settings.plans)),
            ..Statement::default()
        };
        self.add(&description.name, statement);
        request.edit = Edit::Describes(Box::new(description), at.settings.names);
    }

    /// False if the driver's own Bind will do.
    fn put_bind(
        &mut self,
        body: &[u8],
        request: &mut Request,
        at: Position,
        out: &mut Vec<u8>,
    ) -> bool {
        let (portal, name) = (string(body, 0), string(body, 1));
        let values = body
            .get(portal.len() + 1 + name.len()..)
            .unwrap_or_default();
        if !portal.is_empty() {
            self.portals.insert(portal.into(), request.sql);
        }
        let Some(statement) = self.by_name.get_mut(name) else {
            return false;
        };
        let Some(description) = &statement.description else {
            return false;
        };
        (request.text_hash, statement.is_unused) = (description.text_hash, false);
        if statement.sql.reads_catalog && !self.type_lookups.is_off {
            request.lookup = Lookup::new(description, values).map(Box::new);
        }
        if statement.has_plan(at) {
            return false;
        }
        let is_named = self.naming.names_run(statement.sql, at.settings);
        if is_named {
            put_close(name, out);
            statement.is_named = true;
            // A pooler may parse it anew on another backend, where other columns raise no error.
            statement.plan =
                (self.naming.keeps_backend()).then_some((at.number, at.settings.plans));
        }
        let name = if is_named { name } else { b"" };
        (self.naming).put_parse(name, description, &description.parameters, at.settings, out);
        description.put_bind(portal, name, values, out);
        request.edit = Edit::Runs(description.clone());
        true
    }

    /// Asks again what the driver has asked. Settings do not bear on the answer.
    pub(super) fn put_lookup(&self, lookup: &Lookup, at: Position, out: &mut Vec<u8>) {
        let Lookup {
            statement, values, ..
        } = lookup;
        let plan = (self.by_name.get(&statement.name)).and_then(|statement| statement.plan);
        let mut name = &*statement.name;
        if plan.is_none_or(|(number, _)| number >= at.answered) {
            name = b"";
            (self.naming).put_parse(name, statement, &statement.parameters, at.settings, out);
        }
        put_run(name, values, out);
    }

    /// Returns its fingerprint.
    pub(super) fn described(&mut self, description: Description) -> u64 {
        let fingerprint = description.fingerprint();
        if let Some(statement) = self.by_name.get_mut(&description.name) {
            statement.fingerprint = fingerprint;
            statement.description = Some(Arc::new(description));
        }
        fingerprint
    }

    /// A statement that failed to prepare still counts, since deadpool's cache keeps its text.
    pub(super) fn parse_failed(&mut self, name: &[u8]) {
        self.by_name.remove(name);
        self.weight += TRACE_OF_A_FAILURE;
    }

    pub(super) fn forget_plan(&mut self, name: &[u8]) {
        if let Some(statement) = self.by_name.get_mut(name) {
            statement.plan = None;
        }
    }

    pub(super) fn forget_plans(&mut self) {
        self.by_name.values_mut().for_each(|it| it.plan = None);
    }

    /// After a failed COPY, PgBouncer may put the replies that it makes for named statements in the
    /// wrong place. The connection is closed at its return, so no Close is needed.
    pub(super) fn stop_naming(&mut self) {
        if self.naming.keeper == Keeper::PoolerIfNamed {
            self.naming.keeper = Keeper::Nobody;
            self.by_name.values_mut().for_each(|it| it.is_named = false);
        }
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

    /// The texts of those whose parameter types were inferred, and that have not run since the
    /// last call.
    pub(super) fn unused(&mut self) -> Vec<String> {
        let all = self.by_name.values_mut();
        let unused = all.filter_map(|it| {
            let was_unused = std::mem::replace(&mut it.is_unused, true);
            (it.description.as_ref()).filter(|it| was_unused && it.has_inferred_types())
        });
        unused
            .map(|it| String::from_utf8_lossy(&it.text).into_owned())
            .collect()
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

    fn add(&mut self, name: &[u8], statement: Statement) {
        self.weight += statement.weight;
        self.by_name.insert(name.into(), statement);
        self.newest = name.into();
    }

    fn close(&mut self, name: &[u8]) {
        self.weight -= self.by_name.remove(name).map_or(0, |it| it.weight);
    }
}
