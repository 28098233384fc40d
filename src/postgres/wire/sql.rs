//! The little that the pool reads of SQL text.
//!
//! Where the text is unclear, the answer is the one that assumes a commit: a wrong "yes" costs a
//! retry, and a wrong "no" could repeat a write.

use super::adapter::HELD_ROWS_TEXT;
use super::frames::KEPT;

/// The driver's look-ups of custom types.
const TYPE_LOOKUPS: [&[u8]; 3] = [
    b"SELECT t.typname, t.typtype, t.typelem, r.rngsubtype, t.typbasetype, n.nspname, t.typrelid\nFROM pg_catalog.pg_type t\n",
    b"SELECT enumlabel\nFROM pg_catalog.pg_enum\n",
    b"SELECT attname, atttypid\nFROM pg_catalog.pg_attribute\n",
];
/// Ends a question that the pool asks just after `BEGIN`, so that the work gets a snapshot of its
/// own. The transaction is open afterwards, whatever the reply.
pub(crate) const BEGIN_AFRESH: &str = "; ROLLBACK AND CHAIN /*mendpool*/";
/// The bytes of a statement, comments aside, that show what kind it is.
const ENOUGH_TO_TELL: usize = 100;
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
    /// It is seen to set `synchronous_commit`, to any value.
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

    /// Reads no more of a whole text than the scanner does, since a long script would take too long.
    pub(crate) fn skim(text: &[u8], is_batch: bool) -> Self {
        let (start, truncated) = (&text[..text.len().min(KEPT)], text.len() > KEPT);
        match is_batch {
            true => Self::of_batch(start, truncated),
            false => Self::of_statement(start, truncated),
        }
    }

    /// Reads one statement. Its start is enough, unless that is all comment.
    pub(super) fn of_statement(text: &[u8], truncated: bool) -> Self {
        if truncated && skip_blanks(text).len() < ENOUGH_TO_TELL {
            return Self::UNREADABLE;
        }
        let (verb, rest) = first_word(text);
        let is = |keywords: &[&str]| is_one_of(verb, keywords);
        let is_followed = |first, second| is(&[first]) && begins_with(rest, second);
        let may_mention = |keywords| truncated || mentions(text, keywords);
        let makes_temporary = is_followed("create", &["temp", "temporary", "local", "global"]);
        let is_ddl = is(&DDL) && !makes_temporary;
        let ddl = if is_followed("drop", &["table"]) || is_followed("create", &["index", "unique"])
        {
            Ddl::MaybeTemporary
        } else if is_ddl || is(&["do"]) && may_mention(&DDL) {
            Ddl::Lasting
        } else {
            Ddl::None
        };
        Self {
            control: control(verb, rest),
            commits_midway: is(&["call", "do"])
                || (is_ddl || is(&["reindex"])) && mentions(text, &["concurrently"]),
            looks_like_read: is(&["select", "table", "values", "show", "begin", "start"])
                || verb.is_empty() && rest.starts_with(b"(")
                || is(&["with"]) && !may_mention(&["insert", "update", "delete", "merge"]),
            ddl,
            makes_temporary,
            resets_all: is_followed("reset", &["all"]),
            sets_commit_mode: sets_commit_mode(verb, rest),
            is_bookkeeping: text == HELD_ROWS_TEXT.as_bytes()
                || TYPE_LOOKUPS.iter().any(|start| text.starts_with(start)),
        }
    }

    /// Reads a simple query. Every semicolon counts as the end of a statement, even one in a string.
    pub(super) fn of_batch(text: &[u8], truncated: bool) -> Self {
        if truncated {
            return Self {
                sets_commit_mode: mentions(text, &["synchronous_commit"]),
                ..Self::UNREADABLE
            };
        }
        if text.ends_with(BEGIN_AFRESH.as_bytes()) {
            return Self {
                is_bookkeeping: true,
                ..Self::default()
            };
        }
        let semicolons = text.iter().enumerate().filter(|(_, byte)| **byte == b';');
        let starts = [0].into_iter().chain(semicolons.map(|(at, _)| at + 1));
        let statements = starts
            .map(|at| skip_blanks(&text[at..]))
            .filter(|rest| !rest.is_empty());
        statements
            .map(|text| Self::of_statement(text, false))
            .reduce(Self::followed_by)
            .unwrap_or_default()
    }

    pub(crate) fn may_end_transaction(self) -> bool {
        !matches!(self.control, Control::None | Control::Begin)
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

fn control(verb: &[u8], rest: &[u8]) -> Control {
    let is = |keywords| is_one_of(verb, keywords);
    if is(&["rollback", "abort"]) {
        let rest = after_keyword(rest, &["work", "transaction"]).unwrap_or(rest);
        return match (begins_with(rest, &["to"]), begins_with(rest, &["prepared"])) {
            (true, _) => Control::None,
            (_, true) => Control::Unclear,
            _ => Control::Rollback,
        };
    }
    if is(&["commit", "end"]) || is(&["prepare"]) && begins_with(rest, &["transaction"]) {
        Control::Commit
    } else if is(&["begin", "start"]) {
        Control::Begin
    } else {
        Control::None
    }
}

fn sets_commit_mode(verb: &[u8], rest: &[u8]) -> bool {
    let own = || rest.split(|&byte| byte == b';').next().unwrap_or_default();
    let sets = is_one_of(verb, &["set"])
        || is_one_of(verb, &["select"]) && mentions(own(), &["set_config"]);
    sets && mentions(own(), &["synchronous_commit"])
}

fn mentions(text: &[u8], keywords: &[&str]) -> bool {
    let mut words = text.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
    words.any(|word| is_one_of(word, keywords))
}

fn is_one_of(word: &[u8], keywords: &[&str]) -> bool {
    keywords
        .iter()
        .any(|keyword| word.eq_ignore_ascii_case(keyword.as_bytes()))
}

fn begins_with(sql: &[u8], keywords: &[&str]) -> bool {
    after_keyword(sql, keywords).is_some()
}

fn after_keyword<'a>(sql: &'a [u8], keywords: &[&str]) -> Option<&'a [u8]> {
    let (word, rest) = first_word(sql);
    is_one_of(word, keywords).then_some(rest)
}

/// With what follows it.
fn first_word(sql: &[u8]) -> (&[u8], &[u8]) {
    let sql = skip_blanks(sql);
    let letters = sql.iter().take_while(|byte| byte.is_ascii_alphabetic());
    sql.split_at(letters.count())
}

/// Skips white space, empty statements and comments, which nest.
fn skip_blanks(mut sql: &[u8]) -> &[u8] {
    let mut depth = 0_usize;
    loop {
        sql = match sql {
            [b'/', b'*', rest @ ..] => {
                depth += 1;
                rest
            }
            [b'*', b'/', rest @ ..] if depth > 0 => {
                depth -= 1;
                rest
            }
            [_, rest @ ..] if depth > 0 => rest,
            [b'-', b'-', rest @ ..] => {
                &rest[rest
                    .iter()
                    .take_while(|byte| !b"\r\n".contains(byte))
                    .count()..]
            }
            [b';' | b' ' | b'\t'..=b'\r', rest @ ..] => rest,
            _ => return sql,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commits_midway(sql: &str) -> bool {
        Sql::of_statement(sql.as_bytes(), false).commits_midway
    }

    fn batch(sql: &str) -> Sql {
        Sql::of_batch(sql.as_bytes(), false)
    }

    #[test]
    fn procedures_are_found_behind_comments() {
        for sql in [
            "CALL p()",
            "\n do $$ $$",
            ";call p()",
            "-- why\r\nCALL p()",
            "/* a /* nested */ SELECT */ Call\"p\"()",
            "CREATE INDEX CONCURRENTLY i ON t (a)",
        ] {
            assert!(commits_midway(sql), "{sql}");
        }
        for sql in [
            "SELECT 'call'",
            "/* call */ INSERT INTO t VALUES ('concurrently')",
            "/* do",
            "",
        ] {
            assert!(!commits_midway(sql), "{sql}");
        }
    }

    #[test]
    fn a_commit_is_found_anywhere_in_a_batch() {
        for (sql, control) in [
            ("commit;", Control::Commit),
            ("/* a;b */ COMMIT", Control::Unclear),
            ("PREPARE TRANSACTION 'x'", Control::Commit),
            ("INSERT INTO t VALUES (1); END", Control::Unclear),
            ("ROLLBACK; SELECT 1", Control::Unclear),
            ("abort and chain", Control::Rollback),
            ("START TRANSACTION READ ONLY", Control::Begin),
            ("BEGIN; INSERT INTO t VALUES (1)", Control::None),
            ("ROLLBACK WORK TO s", Control::None),
            ("PREPARE p AS SELECT 1", Control::None),
            ("SELECT CASE WHEN a THEN 1 END; SELECT 2", Control::None),
        ] {
            assert_eq!(batch(sql).control, control, "{sql}");
        }
    }

    #[test]
    fn a_statement_behind_a_comment_too_long_to_read_may_do_anything() {
        let start = format!("/* {}", "x".repeat(4000));
        assert_eq!(Sql::of_statement(start.as_bytes(), true), Sql::UNREADABLE);
    }

    #[test]
    fn temporary_tables_are_no_change_of_schema() {
        for (sql, ddl) in [
            ("SELECT 1; alter table t ADD c int", Ddl::Lasting),
            ("DO $$BEGIN DROP TABLE t; END$$", Ddl::Lasting),
            ("DROP TABLE t", Ddl::MaybeTemporary),
            ("CREATE TEMP TABLE t ()", Ddl::None),
            (
                "DO $$BEGIN UPDATE t SET create_time = now(); END$$",
                Ddl::None,
            ),
        ] {
            assert_eq!(batch(sql).ddl, ddl, "{sql}");
        }
    }
}
