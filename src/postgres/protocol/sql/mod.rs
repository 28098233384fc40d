//! The little that the pool reads of SQL text.
//!
//! Where the text is unclear, the answer is the one that assumes a commit: a wrong "yes" costs a
//! retry, and a wrong "no" could repeat a write.

mod catalog;
mod lexer;
mod sanitize;
mod session_state;
mod settings;
#[cfg(test)]
mod tests;

pub(super) use lexer::Lexer;
use lexer::{Kind, is_in_word, is_one_of};
pub(crate) use sanitize::sanitize;
use session_state::plain_statements;
pub(super) use session_state::{
    TRACKED_SETTINGS, keeps_session_state, outlasts_transaction, temporary_name,
};
pub(super) use settings::Sets;

const DDL: [&str; 3] = ["create", "alter", "drop"];
#[rustfmt::skip]
const PLANNED: [&str; 9] = ["select", "insert", "update", "delete", "merge", "with", "values", "table", "("];
const CLOCK: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
const HINDRANCES: [&str; 5] = [
    "deferrable",
    "default_transaction_deferrable",
    "statement_timeout",
    "transaction_timeout",
    "standard_conforming_strings",
];

/// What some SQL does to the transaction block around it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Control {
    #[default]
    None,
    /// These three are a single statement of that kind. `ROLLBACK TO` is none of them, and
    /// `ROLLBACK AND CHAIN` is unclear.
    Begin,
    Commit,
    Rollback,
    /// It may end the transaction, and go on after that.
    Unclear,
}

/// Whether some SQL changes the schema. Some apps make a temporary table for every request, which
/// must not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ddl {
    #[default]
    None,
    /// It drops or indexes a table, and does not say whether that is a temporary one.
    MaybeTemporary,
    Lasting,
}

/// From the weakest up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Isolation {
    ReadUncommitted,
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Isolation {
    /// As keywords, or in a string.
    fn named_in(sql: &Lexer<'_>) -> Option<Self> {
        let levels = [
            ("uncommitted", Self::ReadUncommitted),
            ("committed", Self::ReadCommitted),
            ("repeatable", Self::RepeatableRead),
            ("serializable", Self::Serializable),
        ];
        (levels.into_iter()).find_map(|(word, level)| mentions(sql, &[word]).then_some(level))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sql {
    /// At least this many.
    pub(super) statements: usize,
    pub(super) control: Control,
    /// One of its statements is a `BEGIN`.
    pub(super) begins: bool,
    /// The weakest level that it names for its transaction.
    pub(super) isolation: Option<Isolation>,
    pub(super) starts_with_commit: bool,
    /// It ends in `AND CHAIN`.
    pub(super) chains: bool,
    /// It is a lone `PREPARE TRANSACTION`, `COMMIT PREPARED` or `ROLLBACK PREPARED`.
    pub(super) is_two_phase: bool,
    /// It begins or ends a transaction only if a backslash escapes a quote.
    pub(super) is_ambiguous: bool,
    /// Outside a transaction block it can commit a part and then fail, as a procedure can.
    pub(super) commits_midway: bool,
    /// A guess, since a `SELECT` can call a function that writes. No proof rests on it.
    pub(crate) looks_like_read: bool,
    /// One that may notify, which takes no transaction id before the commit.
    pub(super) calls_function: bool,
    /// It is sure to store nothing, as when a driver looks up a type.
    pub(super) reads_catalog: bool,
    pub(super) copies_in: bool,
    /// It must run before its transaction has taken a snapshot.
    pub(super) precedes_snapshot: bool,
    /// It starts with a statement that takes none, and that may lead up to a `LOCK`.
    pub(super) takes_no_snapshot: bool,
    /// Each of its statements is a `SET` or a `RESET`.
    pub(super) only_sets: bool,
    pub(super) turns_read_only: bool,
    /// It turns that on or off for the session's later transactions.
    pub(super) defaults_to_read_only: Option<bool>,
    /// A read-only transaction allows it, and a rollback would undo it with no error.
    pub(super) needs_write: bool,
    pub(super) ddl: Ddl,
    pub(super) makes_temporary: bool,
    pub(super) resets_all: bool,
    /// It may set `synchronous_commit`, to any value.
    pub(super) sets_commit_mode: bool,
    /// What it sets at all, and how much of that outlasts its transaction.
    pub(super) sets: Sets,
    pub(super) sets_for_session: Sets,
    /// It leaves a setting that could fail or hold up the cleaning, or make SQL be misread until then.
    pub(super) hinders_cleaning: bool,
    /// It begins or ends a transaction or a savepoint.
    pub(super) controls_transaction: bool,
    pub(super) is_planned: bool,
    /// It has a literal such as `'now'`, which keeps the time of its Parse.
    pub(super) reads_clock: bool,
}

impl Sql {
    /// A single statement of that kind.
    pub(super) fn of_control(control: Control) -> Self {
        Self {
            statements: 1,
            control,
            begins: control == Control::Begin,
            starts_with_commit: control == Control::Commit,
            controls_transaction: control != Control::None,
            ..Self::default()
        }
    }

    /// Reads a statement or a batch, whole.
    pub(crate) fn read(text: &[u8]) -> Self {
        let standard = Self::of_statements(Lexer::new(text));
        if !text.contains(&b'\\') {
            return standard;
        }
        // Where such a string ends depends on a setting, so a COMMIT counts under either reading.
        let legacy = Self::of_statements(Lexer::with_backslash_escapes(text));
        let statements = standard.statements.min(legacy.statements);
        match legacy.may_end_transaction() && !standard.may_end_transaction() {
            true => Self {
                statements,
                is_ambiguous: !standard.begins,
                ..standard.followed_by(legacy)
            },
            // So does a write that one reading takes for a part of a string.
            false => Self {
                statements,
                only_sets: standard.only_sets && legacy.only_sets,
                reads_catalog: standard.reads_catalog && legacy.reads_catalog,
                looks_like_read: standard.looks_like_read && legacy.looks_like_read,
                calls_function: standard.calls_function || legacy.calls_function,
                ..standard
            },
        }
    }

    pub(crate) fn may_end_transaction(self) -> bool {
        !matches!(self.control, Control::None | Control::Begin)
    }

    fn of_statements(sql: Lexer<'_>) -> Self {
        let statements = sql.statements().map(|sql| Self::of_statement(&sql));
        statements.reduce(Self::followed_by).unwrap_or_default()
    }

    fn of_statement(sql: &Lexer<'_>) -> Self {
        let mut rest = sql.clone();
        let verb = rest.next();
        let is = |verbs: &[&str]| verb.is_some_and(|verb| verb.is(verbs));
        let is_followed = |first, second| is(&[first]) && rest.starts_with(second);
        let makes_temporary = is(&["create"]) && temporary_name(sql).is_some();
        let is_ddl = is(&DDL) && !makes_temporary;
        let ddl = if is_followed("drop", &["table"]) || is_followed("create", &["index", "unique"])
        {
            Ddl::MaybeTemporary
        } else if is_ddl || is(&["do"]) && mentions(sql, &DDL) {
            Ddl::Lasting
        } else {
            Ddl::None
        };
        let sets_transaction = is_followed("set", &["transaction"]);
        let sets_access = is(&["set", "reset"]) && rest.contains(&["transaction_read_only"]);
        let (sets, control) = (Sets::of_statement(sql), control(sql));
        let names_modes = sets_transaction || control == Control::Begin;
        let is_on = || rest.clone().any(|value| value.spells(&["on", "true"]));
        let names_read_only = || rest.contains_phrase(&["read", "only"]);
        let turns_read_only = names_modes && names_read_only() || sets_access && is_on();
        let ends = !matches!(control, Control::None | Control::Begin);
        let calls_function = catalog::calls_function(rest.clone());
        // A new table can hide another of the same name.
        let sets = match ddl != Ddl::None || makes_temporary {
            true => Sets::Names,
            false => sets,
        };
        let outlasts = sets != Sets::Nothing && plain_statements(sql).any(outlasts_transaction);
        Self {
            isolation: match names_modes
                || is(&["set"]) && rest.contains(&["transaction_isolation"])
            {
                true => Isolation::named_in(&rest),
                false => None,
            },
            chains: ends && rest.contains_phrase(&["and", "chain"]),
            is_two_phase: ends && (is(&["prepare"]) || rest.starts_with(&["prepared"])),
            sets,
            sets_for_session: if outlasts { sets } else { Sets::Nothing },
            hinders_cleaning: mentions(sql, &HINDRANCES)
                && plain_statements(sql).any(outlasts_transaction),
            controls_transaction: control != Control::None
                || is(&["savepoint", "release", "rollback"]),
            is_planned: is(&PLANNED),
            reads_clock: (rest.clone()).any(|it| it.kind == Kind::String && it.spells(&CLOCK)),
            commits_midway: is(&["call", "do"])
                || (is_ddl || is(&["reindex"])) && rest.contains(&["concurrently"]),
            looks_like_read: is(&["select", "table", "values", "show", "begin", "start", "("])
                || is(&["with"]) && !rest.contains(&["insert", "update", "delete", "merge"]),
            calls_function,
            reads_catalog: is(&["select"])
                && !calls_function
                && catalog::is_all_that_is_read(rest.clone()),
            copies_in: is(&["copy"])
                && (["stdin", "stdout"].iter()).any(|end| rest.contains_phrase(&["from", end])),
            precedes_snapshot: sets_transaction || is(&["lock"]),
            takes_no_snapshot: is(&["set", "savepoint"]),
            only_sets: is(&["set", "reset"]),
            turns_read_only,
            defaults_to_read_only: (is(&["set", "reset"])
                && !rest.starts_with(&["local"])
                && (rest.contains(&["characteristics"])
                    && (names_read_only() || rest.contains(&["write"]))
                    || rest.contains(&["default_transaction_read_only"])))
            .then(|| names_read_only() || is_on()),
            needs_write: names_modes && rest.contains_phrase(&["read", "write"])
                || sets_access && !turns_read_only
                || mentions(sql, &["notify", "pg_notify"]) && notifies(sql),
            ddl,
            makes_temporary,
            resets_all: is_followed("reset", &["all"]),
            sets_commit_mode: mentions(sql, &["synchronous_commit"])
                && (is(&["set", "do"]) || rest.contains(&["set_config"])),
            ..Self::of_control(control)
        }
    }

    fn followed_by(self, next: Self) -> Self {
        let may_end = self.may_end_transaction() || next.may_end_transaction();
        Self {
            statements: self.statements + next.statements,
            control: if may_end {
                Control::Unclear
            } else {
                Control::None
            },
            begins: self.begins || next.begins,
            isolation: self.isolation.into_iter().chain(next.isolation).min(),
            commits_midway: self.commits_midway || next.commits_midway,
            looks_like_read: self.looks_like_read && next.looks_like_read,
            calls_function: self.calls_function || next.calls_function,
            reads_catalog: false,
            copies_in: self.copies_in || next.copies_in,
            precedes_snapshot: self.precedes_snapshot
                || self.takes_no_snapshot && next.precedes_snapshot,
            only_sets: self.only_sets && next.only_sets,
            is_two_phase: false,
            turns_read_only: self.turns_read_only || next.turns_read_only,
            defaults_to_read_only: next.defaults_to_read_only.or(self.defaults_to_read_only),
            needs_write: self.needs_write || next.needs_write,
            ddl: self.ddl.max(next.ddl),
            makes_temporary: self.makes_temporary || next.makes_temporary,
            resets_all: self.resets_all || next.resets_all,
            sets_commit_mode: self.sets_commit_mode || next.sets_commit_mode,
            sets: self.sets.max(next.sets),
            sets_for_session: self.sets_for_session.max(next.sets_for_session),
            hinders_cleaning: self.hinders_cleaning || next.hinders_cleaning,
            controls_transaction: self.controls_transaction || next.controls_transaction,
            ..self
        }
    }
}

fn control(sql: &Lexer<'_>) -> Control {
    if let Some(rest) = sql.after(&["rollback", "abort"]) {
        match rest.skipping(&["work", "transaction"]).next() {
            Some(next) if next.is(&["to"]) => Control::None,
            Some(_) => Control::Unclear,
            None => Control::Rollback,
        }
    } else if sql.starts_with(&["commit", "end"]) || session_state::prepares_transaction(sql) {
        Control::Commit
    } else if sql.starts_with(&["begin", "start"]) {
        Control::Begin
    } else {
        Control::None
    }
}

fn notifies(sql: &Lexer<'_>) -> bool {
    plain_statements(sql)
        .any(|sql| sql.starts_with(&["notify"]) || sql.contains_phrase(&["pg_notify", "("]))
}

/// Whether one of `words` stands anywhere in the text. That takes in strings, such as a `DO`'s body.
fn mentions(sql: &Lexer<'_>, words: &[&str]) -> bool {
    (sql.rest().split(|byte| !is_in_word(byte))).any(|word| is_one_of(word, words))
}
