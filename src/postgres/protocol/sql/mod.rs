//! The little that the pool reads of SQL text.
//!
//! Where the text is unclear, the answer is the one that assumes a commit: a wrong "yes" costs a
//! retry, and a wrong "no" could repeat a write.

mod lexer;
mod sanitize;
mod session_state;
#[cfg(test)]
mod tests;

use super::adapter::HELD_ROWS_TEXT;
pub(super) use lexer::Lexer;
use lexer::{is_in_word, is_one_of};
pub(crate) use sanitize::sanitize;
pub(super) use session_state::{TRACKED_SETTINGS, keeps_session_state, temporary_name};

/// The driver's look-ups of custom types.
const TYPE_LOOKUPS: [&[u8]; 3] = [
    b"SELECT t.typname, t.typtype, t.typelem, r.rngsubtype, t.typbasetype, n.nspname, t.typrelid\nFROM pg_catalog.pg_type t\n",
    b"SELECT enumlabel\nFROM pg_catalog.pg_enum\n",
    b"SELECT attname, atttypid\nFROM pg_catalog.pg_attribute\n",
];
/// Ends a question that the pool asks just after `BEGIN`, so that the work gets a snapshot of its
/// own. The transaction is open afterwards, whatever the reply.
pub(crate) const BEGIN_AFRESH: &str = "; ROLLBACK AND CHAIN /*mendpool*/";
const DDL: [&str; 3] = ["create", "alter", "drop"];

/// What some SQL does to the transaction block around it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Control {
    #[default]
    None,
    /// These three are a single statement of that kind. `ROLLBACK TO` is none of them.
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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sql {
    pub(super) control: Control,
    /// Outside a transaction block it can commit a part and then fail, as a procedure can.
    pub(super) commits_midway: bool,
    /// A guess, since a `SELECT` can call a function that writes. No proof rests on it.
    pub(crate) looks_like_read: bool,
    pub(super) ddl: Ddl,
    pub(super) makes_temporary: bool,
    pub(super) resets_all: bool,
    /// It may set `synchronous_commit`, to any value.
    pub(super) sets_commit_mode: bool,
    /// It stores nothing, and is sent in the middle of a caller's work, so it gets no fate.
    pub(super) is_bookkeeping: bool,
}

impl Sql {
    pub(super) const UNREADABLE: Self = Self {
        control: Control::Unclear,
        commits_midway: true,
        looks_like_read: false,
        ddl: Ddl::Lasting,
        makes_temporary: false,
        resets_all: true,
        sets_commit_mode: false,
        is_bookkeeping: false,
    };

    /// Reads a statement or a batch, whole.
    pub(crate) fn read(text: &[u8]) -> Self {
        if text.ends_with(BEGIN_AFRESH.as_bytes()) {
            return Self {
                is_bookkeeping: true,
                ..Self::default()
            };
        }
        let standard = Self::of_statements(Lexer::new(text));
        // Where such a string ends depends on a setting, so a COMMIT counts under either reading.
        if text.contains(&b'\\') && !standard.may_end_transaction() {
            let legacy = Self::of_statements(Lexer::with_backslash_escapes(text));
            if legacy.may_end_transaction() {
                return standard.followed_by(legacy);
            }
        }
        Self {
            is_bookkeeping: text == HELD_ROWS_TEXT.as_bytes()
                || TYPE_LOOKUPS.iter().any(|start| text.starts_with(start)),
            ..standard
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
        Self {
            control: control(sql),
            commits_midway: is(&["call", "do"])
                || (is_ddl || is(&["reindex"])) && rest.contains(&["concurrently"]),
            looks_like_read: is(&["select", "table", "values", "show", "begin", "start", "("])
                || is(&["with"]) && !rest.contains(&["insert", "update", "delete", "merge"]),
            ddl,
            makes_temporary,
            resets_all: is_followed("reset", &["all"]),
            sets_commit_mode: mentions(sql, &["synchronous_commit"])
                && (is(&["set", "do"]) || rest.contains(&["set_config"])),
            is_bookkeeping: false,
        }
    }

    fn followed_by(self, next: Self) -> Self {
        let may_end = self.may_end_transaction() || next.may_end_transaction();
        Self {
            control: if may_end {
                Control::Unclear
            } else {
                Control::None
            },
            commits_midway: self.commits_midway || next.commits_midway,
            looks_like_read: self.looks_like_read && next.looks_like_read,
            ddl: self.ddl.max(next.ddl),
            makes_temporary: self.makes_temporary || next.makes_temporary,
            resets_all: self.resets_all || next.resets_all,
            sets_commit_mode: self.sets_commit_mode || next.sets_commit_mode,
            is_bookkeeping: false,
        }
    }
}

fn control(sql: &Lexer<'_>) -> Control {
    if let Some(rest) = sql.after(&["rollback", "abort"]) {
        match rest.skipping(&["work", "transaction"]).next() {
            Some(next) if next.is(&["to"]) => Control::None,
            Some(next) if next.is(&["prepared"]) => Control::Unclear,
            _ => Control::Rollback,
        }
    } else if sql.starts_with(&["commit", "end"]) || prepares_transaction(sql) {
        Control::Commit
    } else if sql.starts_with(&["begin", "start"]) {
        Control::Begin
    } else {
        Control::None
    }
}

fn prepares_transaction(sql: &Lexer<'_>) -> bool {
    (sql.after(&["prepare"])).is_some_and(|rest| rest.starts_with(&["transaction"]))
}

/// Whether one of `words` stands anywhere in the text. That takes in strings, such as a `DO`'s body.
fn mentions(sql: &Lexer<'_>, words: &[&str]) -> bool {
    (sql.rest().split(|byte| !is_in_word(byte))).any(|word| is_one_of(word, words))
}
