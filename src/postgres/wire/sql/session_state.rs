//! Finding SQL that leaves something in its session after the transaction has ended.

use super::lexer::{Kind, Lexer};
use super::{creates_temporary, prepares_transaction};

/// The settings that a pooler keeps for each client, and makes on whichever backend serves it.
pub(crate) const TRACKED_SETTINGS: [&str; 5] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "standard_conforming_strings",
    "TimeZone",
];
const SESSION_LOCKS: [&str; 4] = [
    "pg_advisory_lock",
    "pg_advisory_lock_shared",
    "pg_try_advisory_lock",
    "pg_try_advisory_lock_shared",
];

/// Whether the text shows that it does, tracked settings aside. What a function does is hidden.
pub(crate) fn keeps_session_state(text: &[u8]) -> bool {
    Lexer::new(text).statements().any(|statement| {
        let Some(block) = statement.after(&["do"]) else {
            return keeps_state(&statement);
        };
        (block.filter(|token| token.kind == Kind::String))
            .flat_map(|body| Lexer::new(body.unquoted()).statements())
            .any(|statement| keeps_state(&statement.skipping(&["begin"])))
    })
}

fn keeps_state(sql: &Lexer<'_>) -> bool {
    if let Some(rest) = sql.after(&["set"]) {
        return sets_for_session(rest);
    }
    if sql.starts_with(&["create", "alter", "drop", "grant", "revoke", "comment"]) {
        // These name a function, and do not call it.
        let is_temporary =
            creates_temporary(sql) || sql.contains_phrase(&["table", "pg_temp", "."]);
        let makes_temporary = is_temporary && sql.starts_with(&["create"]);
        return makes_temporary && !sql.contains_phrase(&["on", "commit", "drop"]);
    }
    sql.starts_with(&["listen"])
        || sql.starts_with(&["prepare"]) && !prepares_transaction(sql)
        || sql.starts_with(&["declare"]) && sql.contains_phrase(&["with", "hold", "for"])
        || sql.starts_with(&["select", "with"]) && selects_into_temporary(sql.clone())
        || calls_session_function(sql.clone())
}

/// `rest` is what follows `SET`.
fn sets_for_session(rest: Lexer<'_>) -> bool {
    let mut rest = rest.skipping(&["session"]);
    let Some(name) = rest.next() else {
        return false;
    };
    // `SET TIME ZONE` and `SET NAMES` are other ways to write two of the tracked ones.
    let is_harmless = name.is(&["local", "transaction", "constraints", "time", "names"])
        || name.spells(&TRACKED_SETTINGS);
    !is_harmless || rest.starts_with(&["."])
}

/// Also `INSERT INTO temp` and a PL/pgSQL variable can follow `INTO`, so a name must come next.
fn selects_into_temporary(mut sql: Lexer<'_>) -> bool {
    let mut follows_verb = false;
    while let Some(token) = sql.next() {
        if token.is(&["into"]) && !follows_verb {
            let target = sql.skipping(&["local", "global"]);
            let name = target.after(&["temp", "temporary"]);
            return name.is_some_and(|name| !name.starts_with(&["from", ",", "."]));
        }
        follows_verb = token.is(&["insert", "merge"]);
    }
    false
}

fn calls_session_function(mut sql: Lexer<'_>) -> bool {
    while let Some(name) = sql.next() {
        let is_lock = name.spells(&SESSION_LOCKS);
        if (is_lock || name.spells(&["set_config"]))
            && let Some(arguments) = sql.after(&["("])
            && (is_lock || !is_harmless_set_config(arguments))
        {
            return true;
        }
    }
    false
}

/// Whether it names a tracked setting, or its last argument, `is_local`, is plainly true.
fn is_harmless_set_config(mut arguments: Lexer<'_>) -> bool {
    let mut first = arguments.clone();
    let name = first.next().filter(|name| name.kind == Kind::String);
    if name.is_some_and(|name| name.spells(&TRACKED_SETTINGS)) && first.starts_with(&[",", ":"]) {
        return true;
    }
    let (mut depth, mut last) = (0, arguments.clone());
    while let Some(token) = arguments.next() {
        depth += token.nesting();
        match depth {
            ..0 => break,
            0 if token.is(&[","]) => last = arguments.clone(),
            _ => {}
        }
    }
    let value = last.next();
    value.is_some_and(|value| {
        value.is(&["true"]) || value.kind == Kind::String && value.spells(&["t", "true", "on", "1"])
    }) && last.starts_with(&[")", ":"])
}
