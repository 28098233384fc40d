//! The statements that the client has prepared and not closed.

use std::collections::BTreeMap;

use super::sql::Sql;

pub(super) type Name = Box<[u8]>;

/// Roughly what a cache keeps of a statement that failed to prepare, besides its text.
const TRACE_OF_A_FAILURE: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Statements {
    unnamed: Sql,
    /// Each with the bytes of SQL that it counts for.
    named: BTreeMap<Name, (Sql, usize)>,
    newest: Name,
    weight: usize,
}

impl Statements {
    pub(super) fn parse(&mut self, name: &[u8], sql: Sql, bytes: usize) {
        if name.is_empty() {
            self.unnamed = sql;
        } else {
            self.named.insert(name.into(), (sql, bytes));
            self.newest = name.into();
            self.weight += bytes;
        }
    }

    /// A statement that failed to prepare still counts, since deadpool's cache keeps its text.
    pub(super) fn parse_failed(&mut self, name: &[u8]) {
        self.named.remove(name);
        self.weight += TRACE_OF_A_FAILURE;
    }

    pub(super) fn close(&mut self, name: &[u8]) {
        self.weight -= self.named.remove(name).map_or(0, |(_, bytes)| bytes);
    }

    pub(super) fn sql(&self, name: &[u8]) -> Sql {
        match name {
            [] => self.unnamed,
            _ => self
                .named
                .get(name)
                .map_or(Sql::UNREADABLE, |(sql, _)| *sql),
        }
    }

    /// The most that any of the named ones could do to a transaction.
    pub(super) fn any_sql(&self) -> Sql {
        match self
            .named
            .values()
            .any(|(sql, _)| sql.may_end_transaction())
        {
            true => Sql::UNREADABLE,
            false => Sql::default(),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.named.len()
    }

    /// The bytes of SQL kept since `tare`. The newest statement is left out, since the wire cannot
    /// tell yet whether it is cached, or will be closed as soon as it has run.
    pub(super) fn weight(&self) -> usize {
        self.weight - self.named.get(&self.newest).map_or(0, |(_, bytes)| *bytes)
    }

    /// Stops weighing the statements of the moment. The cache has been cleared, so any that remain
    /// are held by the app.
    pub(super) fn tare(&mut self) {
        self.named.values_mut().for_each(|(_, bytes)| *bytes = 0);
        self.weight = 0;
    }
}
