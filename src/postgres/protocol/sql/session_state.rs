//! Finding SQL that leaves something in its session after the transaction has ended.

use super::lexer::{Kind, Lexer};

/// The settings that a pooler keeps for each client, and makes on whichever backend serves it.
pub(crate) const TRACKED_SETTINGS: [&str; 5] = [
    "application_name",
    "client_encoding",
    "DateStyle",
    "standard_conforming_strings",
    "TimeZone",
];
const TEMPORARY: [&str; 2] = ["temp", "temporary"];
const SESSION_LOCKS: [&str; 4] = [
    "pg_advisory_lock",
    "pg_advisory_lock_shared",
    "pg_try_advisory_lock",
    "pg_try_advisory_lock_shared",
];

/// Whether the text shows that it does, tracked settings aside. What a function does is hidden.
pub(crate) fn keeps_session_state(text: &[u8]) -> bool {
    (Lexer::new(text).statements()).any(|statement| any_statement(&statement, keeps_state))
}

/// Tests a statement or, if it is a `DO`, each of those in its body.
pub(super) fn any_statement(sql: &Lexer<'_>, test: fn(&Lexer<'_>) -> bool) -> bool {
    let Some(block) = sql.after(&["do"]) else {
        return test(sql);
    };
    let bodies = block.filter(|token| token.kind == Kind::String);
    (bodies.flat_map(|body| Lexer::new(body.unquoted()).statements())).any(|mut sql| {
        while !test(&sql) {
            // In PL/pgSQL a statement can also begin after one of these words.
            if !sql.any(|token| token.is(&["begin", "then", "else", "loop"])) {
                return false;
            }
        }
        true
    })
}

pub(super) fn prepares_transaction(sql: &Lexer<'_>) -> bool {
    (sql.after(&["prepare"])).is_some_and(|rest| rest.starts_with(&["transaction"]))
}

fn keeps_state(sql: &Lexer<'_>) -> bool {
    if let Some(rest) = sql.after(&["set"]) {
        return sets_for_session(rest);
    }
    // Such statements name a function, and do not call it.
    let is_ddl = sql.starts_with(&["create", "alter", "drop", "grant", "revoke", "comment"])
        && !(sql.starts_with(&["create"]) && created(sql).starts_with(&["table"]));
    sql.starts_with(&["listen"])
        || sql.starts_with(&["prepare"]) && !prepares_transaction(sql)
        || sql.starts_with(&["declare"]) && sql.contains_phrase(&["with", "hold", "for"])
        || temporary_name(sql).is_some() && !sql.contains_phrase(&["on", "commit", "drop"])
        || !is_ddl && calls_session_function(sql.clone())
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

/// The name of the temporary object that a statement makes.
pub(crate) fn temporary_name<'a>(sql: &Lexer<'a>) -> Option<&'a [u8]> {
    let target = match sql.after(&["create"]) {
        Some(rest) => rest.skipping(&["or", "replace"]),
        None if sql.starts_with(&["select", "with"]) => after_into(sql.clone())?,
        None => return None,
    };
    let target = target.skipping(&["local", "global"]);
    let is_temporary = target.starts_with(&TEMPORARY);
    let name = (target.skipping(&TEMPORARY))
        .skipping(&["recursive", "table", "view", "sequence", "type", "domain"])
        .skipping(&["function", "procedure", "if", "not", "exists"]);
    let mut name = match name.after(&["pg_temp"]) {
        Some(qualified) => qualified.after(&["."])?,
        None => is_temporary.then_some(name)?,
    };
    // In PL/pgSQL `INTO temp` names a variable.
    let name = name.next().filter(|name| !name.is(&["from", ",", "."]))?;
    Some(name.unquoted())
}

/// From the kind of object on, for a `CREATE`.
fn created<'a>(sql: &Lexer<'a>) -> Lexer<'a> {
    (sql.clone()
        .skipping(&["create", "local", "global", "unlogged"]))
    .skipping(&TEMPORARY)
}

fn after_into(mut sql: Lexer<'_>) -> Option<Lexer<'_>> {
    let mut follows_verb = false;
    loop {
        let token = sql.next()?;
        if token.is(&["into"]) && !follows_verb {
            return Some(sql);
        }
        follows_verb = token.is(&["insert", "merge"]);
    }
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
    let mut last = last.skipping(&["is_local", ":", "=", ">"]);
    let value = last.next();
    value.is_some_and(|value| {
        value.is(&["true"])
            || value.kind == Kind::String && value.spells(&["t", "true", "y", "yes", "on", "1"])
    }) && last.starts_with(&[")", ":"])
}
