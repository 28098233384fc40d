//! The terms of a transaction, and the statements with which the pool opens and ends it.

use std::sync::Arc;

use tokio_postgres::IsolationLevel;

use super::frames::{FLUSH, put_frame, put_statement};
use super::local_settings::{LocalSettings, set_local_sql};
use super::sql::{Isolation, Sql};
use super::type_lookups::Lookup;

/// A simple Query cannot share a Sync with a prefix: poolers lose track, and the server sends no
/// reply if it skips the Query. So it begins with this, which fails outside a transaction block.
pub(super) const GUARD: &str = "SAVEPOINT mendpool; RELEASE mendpool; ";
const SET_CONFIG: &[u8] = b"\0SELECT pg_catalog.set_config($1, $2, true)\0";
const TWO_TEXTS: &[u8] = &[0, 2, 0, 0, 0, 25, 0, 0, 0, 25];

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub isolation_level: Option<IsolationLevel>,
    pub read_only: bool,
    pub settings: LocalSettings,
}

/// Asks to be told as each transaction begins, without waiting for its first statement.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub id: u64,
    /// A query for one value, which runs before the transaction takes its snapshot.
    pub question: Option<&'static str>,
}

/// One of the pool's statements in front of a request. The driver sees nothing of its reply.
#[derive(Clone)]
pub(super) enum Step {
    Begin,
    Question,
    Set(Arc<str>),
    Savepoint,
    Mark,
    /// A statement of [`GUARD`].
    Guard,
    /// These three validate the statement that is about to run.
    Describe,
    Compare,
    Lookup(Arc<Lookup>),
    /// One that fails only as any statement can.
    Other,
}

/// How a transaction ends when its work has succeeded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Commit,
    /// The mark goes out in one Query with `COMMIT`, so that neither runs without the other.
    MarkAndCommit,
    /// A `COMMIT` that is sure to store nothing.
    CommitRead,
    /// For a read. `COMMIT` would keep a session setting that it made.
    Rollback,
    /// What a SERIALIZABLE transaction has read holds only once it commits, so its work is undone
    /// through a savepoint.
    UndoAndCommit,
}

impl Terms {
    pub const NONE: Self = Self {
        isolation_level: None,
        read_only: false,
        settings: LocalSettings::NONE,
    };

    /// Whether even a single statement needs a transaction around it.
    pub fn need_transaction(&self) -> bool {
        self.read_only || self.isolation_level.is_some() || !self.settings.list.is_empty()
    }

    pub fn ending(&self) -> Ending {
        match self.isolation_level {
            _ if !self.read_only => Ending::Commit,
            Some(IsolationLevel::Serializable) => Ending::UndoAndCommit,
            _ => Ending::Rollback,
        }
    }

    /// Writes what goes in front of the transaction's first request, which is to run `sql`. After an
    /// error the server skips everything up to Sync, so that request runs under the terms or not at all.
    ///
    /// If a borrower has `begun` the transaction at a stricter level, that level holds.
    pub(super) fn put_prefix(
        &self,
        begun: Option<Sql>,
        check: Option<Check>,
        sql: Sql,
        out: &mut Vec<u8>,
    ) -> Vec<Step> {
        let isolation = (self.isolation()).max(begun.and_then(|it| it.isolation));
        let (modes, mut steps) = (self.modes(isolation), Vec::new());
        if begun.is_none() || !modes.is_empty() {
            let verb = begun.map_or("BEGIN", |_| "SET TRANSACTION");
            put_statement([verb, &modes].concat(), out);
            steps.push(Step::Begin);
        }
        if let Some(check) = check {
            if let Some(question) = check.question {
                put_statement(question, out);
                // Under REPEATABLE READ the work would otherwise get the question's snapshot.
                put_statement("ROLLBACK AND CHAIN", out);
                steps.extend([Step::Question, Step::Other]);
            }
            out.extend_from_slice(FLUSH);
        }
        // `set_config` takes the snapshot, but keeps its value out of the SQL text.
        let has_one_snapshot = isolation >= Some(Isolation::RepeatableRead);
        let spares_snapshot = sql.precedes_snapshot || sql.takes_no_snapshot && has_one_snapshot;
        let mut is_parsed = false;
        for (name, value) in &self.settings.list {
            let set_local = spares_snapshot.then(|| set_local_sql(name, value));
            if let Some(Some(sql)) = &set_local {
                put_statement(sql, out);
                is_parsed = false;
            } else {
                put_set_config(name, value, std::mem::replace(&mut is_parsed, true), out);
            }
            steps.push(Step::Set(name.clone()));
        }
        steps
    }

    /// Whether `sql` would lower the isolation level of a transaction that has begun.
    pub(super) fn is_weakened_by(&self, sql: Sql) -> bool {
        // PostgreSQL runs READ UNCOMMITTED as READ COMMITTED.
        (sql.isolation)
            .is_some_and(|level| Some(level.max(Isolation::ReadCommitted)) < self.isolation())
    }

    fn isolation(&self) -> Option<Isolation> {
        self.isolation_level.map(|level| match level {
            IsolationLevel::ReadUncommitted => Isolation::ReadUncommitted,
            IsolationLevel::ReadCommitted => Isolation::ReadCommitted,
            IsolationLevel::RepeatableRead => Isolation::RepeatableRead,
            _ => Isolation::Serializable,
        })
    }

    fn modes(&self, isolation: Option<Isolation>) -> String {
        let level = match isolation {
            None => "",
            Some(Isolation::ReadUncommitted) => " ISOLATION LEVEL READ UNCOMMITTED",
            Some(Isolation::ReadCommitted) => " ISOLATION LEVEL READ COMMITTED",
            Some(Isolation::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(Isolation::Serializable) => " ISOLATION LEVEL SERIALIZABLE",
        };
        let access = if self.read_only { " READ ONLY" } else { "" };
        [level, access].concat()
    }
}

impl Ending {
    pub(super) fn stores(self) -> bool {
        matches!(self, Self::Commit | Self::MarkAndCommit)
    }

    /// Writes what it needs at the end of the prefix.
    pub(super) fn put_savepoint(self, out: &mut Vec<u8>) -> Option<Step> {
        (self == Self::UndoAndCommit).then(|| {
            put_statement("SAVEPOINT mendpool_read", out);
            Step::Savepoint
        })
    }

    /// The text of a simple Query, and the steps in front of its last statement.
    ///
    /// One with steps ends in `AND CHAIN`, and needs a `ROLLBACK` behind it. So it fails outside a
    /// transaction block, and leaves no block open if it fails. And pgpool-II ends a transaction
    /// on its standbys only for a lone statement.
    pub(super) fn query(self, mark: &[String]) -> (String, Vec<Step>) {
        let (text, steps) = match self {
            Self::Rollback => return ("ROLLBACK".to_owned(), Vec::new()),
            Self::UndoAndCommit => ("ROLLBACK TO mendpool_read".to_owned(), vec![Step::Other]),
            _ if mark.is_empty() => return ("COMMIT".to_owned(), Vec::new()),
            _ => (mark.join("; "), vec![Step::Mark; mark.len()]),
        };
        (text + "; COMMIT AND CHAIN", steps)
    }
}

impl Step {
    /// What an error of its own is to be told with.
    pub(super) fn note(&self) -> Option<String> {
        Some(match self {
            Self::Begin => "cannot begin a transaction".to_owned(),
            Self::Question => "cannot check the position".to_owned(),
            Self::Set(name) => format!("cannot set {name:?}"),
            Self::Savepoint => "cannot make a savepoint".to_owned(),
            Self::Mark => "cannot mark the commit".to_owned(),
            Self::Guard | Self::Describe | Self::Compare | Self::Lookup(_) | Self::Other => {
                return None;
            }
        })
    }
}

/// A value may be a secret, and the server shows and logs a query's text. So it is a parameter.
pub(super) fn put_set_config(name: &str, value: &str, is_parsed: bool, out: &mut Vec<u8>) {
    if !is_parsed {
        put_frame(out, b'P', &[SET_CONFIG, TWO_TEXTS]);
    }
    let [(name_length, name), (value_length, value)] =
        [name, value].map(|text| ((text.len() as u32).to_be_bytes(), text.as_bytes()));
    let two_values = &[0, 0, 0, 0, 0, 2];
    let body: [&[u8]; 6] = [
        two_values,
        &name_length,
        name,
        &value_length,
        value,
        &[0, 0],
    ];
    put_frame(out, b'B', &body);
    put_frame(out, b'E', &[&[0; 5]]);
}
