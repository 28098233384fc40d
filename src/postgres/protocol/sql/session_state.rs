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
    let mut all = (Lexer::new(text).statements()).flat_map(|sql| plain_statements(&sql));
    all.any(|sql| keeps_state(&sql, &TRACKED_SETTINGS))
}

/// The same for one plain statement, whatever it sets or resets.
pub(crate) fn outlasts_transaction(sql: Lexer<'_>) -> bool {
    sql.starts_with(&["reset", "discard"])
        || sql.starts_with(&["update"]) && sql.contains(&["pg_settings"])
        || keeps_state(&sql, &[])
}

/// The statement or, if it is a `DO`, each of those in its body.
pub(super) fn plain_statements<'a>(sql: &Lexer<'a>) -> impl Iterator<Item = Lexer<'a>> + use<'a> {
    let block = sql.after(&["do"]);
    let itself = block.is_none().then(|| sql.clone());
    let bodies = (block.into_iter().flatten()).filter(|token| token.kind == Kind::String);
    let inner = bodies.flat_map(|body| Lexer::new(body.unquoted()).statements());
    itself.into_iter().chain(inner.flat_map(|sql| {
        std::iter::successors(Some(sql), |sql| {
            // In PL/pgSQL a statement can also begin after one of these words.
            let mut rest = sql.clone();
            (rest.any(|token| token.is(&["begin", "then", "else", "loop"]))).then_some(rest)
        })
    }))
}

pub(super) fn prepares_transaction(sql: &Lexer<'_>) -> bool {
    (sql.after(&["prepare"])).is_some_and(|rest| rest.starts_with(&["transaction"]))
}

/// The `tracked` settings do not count.
fn keeps_state(sql: &Lexer<'_>, tracked: &[&str]) -> bool {
    if let Some(rest) = sql.after(&["set"]) {
        return sets_for_session(rest, tracked);
    }
    // Such statements name a function, and do not call it.
    let is_ddl = sql.starts_with(&["create", "alter", "drop", "grant", "revoke", "comment"])
        && !(sql.starts_with(&["create"]) && created(sql).starts_with(&["table"]));
    sql.starts_with(&["listen"])
        || sql.starts_with(&["prepare"]) && !prepares_transaction(sql)
        || sql.starts_with(&["declare"]) && sql.contains_phrase(&["with", "hold", "for"])
        || temporary_name(sql).is_some() && !sql.contains_phrase(&["on", "commit", "drop"])
        || !is_ddl && calls_session_function(sql.clone(), tracked)
}

/// `rest` is what follows `SET`.
fn sets_for_session(rest: Lexer<'_>, tracked: &[&str]) -> bool {
    let mut rest = rest.skipping(&["session"]);
    let Some(name) = rest.next() else {
        return false;
    };
    // `SET TIME ZONE` and `SET NAMES` are other ways to write two of the tracked ones.
    let is_harmless = name.is(&["local", "transaction", "constraints"])
        || name.is(&["time", "names"]) && !tracked.is_empty()
        || name.spells(tracked);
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

fn calls_session_function(mut sql: Lexer<'_>, tracked: &[&str]) -> bool {
    while let Some(name) = sql.next() {
        let is_lock = name.spells(&SESSION_LOCKS);
        if (is_lock || name.spells(&["set_config"]))
            && let Some(arguments) = sql.after(&["("])
            && (is_lock || !is_harmless_set_config(arguments, tracked))
        {
            return true;
        }
    }
    false
}

/// Whether it names a tracked setting, or its last argument, `is_local`, is plainly true.
fn is_harmless_set_config(mut arguments: Lexer<'_>, tracked: &[&str]) -> bool {
    let mut first = arguments.clone();
    let name = first.next().filter(|name| name.kind == Kind::String);
    if name.is_some_and(|name| name.spells(tracked)) && first.starts_with(&[",", ":"]) {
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
