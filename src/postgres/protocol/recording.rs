//! Records how a session is set up, as statements that set it up again after a cleaning.
//!
//! The hook itself runs once. It need not be safe to repeat.

use std::collections::HashMap;

use super::frames::{NO_VALUES, frames, put_frame, put_run, string};
use super::request::Name;
use super::sql::{Ddl, Lexer, Sql, outlasts_transaction, temporary_name};

/// A connection that no pool has adopted would otherwise record for as long as it is used.
const MOST_BYTES: usize = 1 << 20;

/// Why a set-up cannot be replayed.
type Obstacle = &'static str;

#[derive(Default)]
pub(crate) struct Replay {
    pub(super) statements: Vec<Recorded>,
    /// It does more than set things for the session, so it could fail or wait.
    pub(super) is_risky: bool,
}

#[derive(Clone)]
pub(super) struct Recorded {
    /// The bodies of its Parse and its Bind, from the end of the statement's name on. A parameter
    /// stays one, since the server logs a query's text.
    parse: Box<[u8]>,
    values: Box<[u8]>,
    pub(super) ends_request: bool,
}

impl Recorded {
    pub(super) fn of_text(sql: &[u8]) -> Self {
        Self {
            parse: [b"\0", sql, &[0; 3]].concat().into(),
            values: NO_VALUES.into(),
            ends_request: false,
        }
    }

    pub(super) fn put(&self, name: &[u8], prepares: bool, out: &mut Vec<u8>) {
        if prepares {
            put_frame(out, b'P', &[name, &self.parse]);
        }
        put_run(name, &self.values, out);
    }
}

#[derive(Default)]
pub(crate) struct Recording {
    /// The body of each Parse, by the statement's name.
    prepared: HashMap<Name, Box<[u8]>>,
    bytes: usize,
    temporary_names: Vec<Name>,
    has_left_out: bool,
    replay: Replay,
    obstacle: Option<Obstacle>,
}

impl Recording {
    /// Whether a statement is missing that may have set something on the side, as a write can.
    pub fn has_left_out(&self) -> bool {
        self.has_left_out
    }

    /// The session has this many. A write to one that a function has made was left out.
    pub fn expect_temporary_tables(&mut self, count: usize) {
        if count > self.temporary_names.len() {
            self.obstacle = Some("it may write to a temporary table that a function made");
        }
    }

    /// What replays the requests that have been answered since the last call.
    pub fn take(&mut self) -> Result<Replay, Obstacle> {
        let replay = std::mem::take(&mut self.replay);
        self.obstacle.map_or(Ok(replay), Err)
    }

    /// Takes in the frames of a request that has been answered.
    pub(super) fn add(&mut self, request: &[u8], has_failed: bool, has_failed_transaction: bool) {
        self.bytes = self.bytes.saturating_add(request.len());
        let recorded = match self.bytes {
            _ if has_failed_transaction => Err("a statement failed in its transaction"),
            MOST_BYTES.. => Err("it sent over 1 MiB"),
            _ => self.record(request, has_failed),
        };
        self.obstacle = self.obstacle.or(recorded.err());
        if let Some(last) = self.replay.statements.last_mut() {
            last.ends_request = true;
        }
    }

    fn record(&mut self, request: &[u8], has_failed: bool) -> Result<(), Obstacle> {
        let body = |wanted| frames(request).find_map(|(tag, body)| (tag == wanted).then_some(body));
        let query = string(body(b'Q').unwrap_or_default(), 0);
        if has_failed {
            return match Sql::read(query).may_end_transaction() {
                true => Err("a batch failed after a part of it was committed"),
                false => Ok(()),
            };
        }
        if let Some(parse) = body(b'P') {
            self.prepared.insert(string(parse, 0).into(), parse.into());
        }
        let Some(bind) = body(b'B') else {
            for sql in Lexer::new(query).statements() {
                if self.needs_replay(&sql)? {
                    self.replay.statements.push(Recorded::of_text(sql.rest()));
                }
            }
            return Ok(());
        };
        let (portal, name) = (string(bind, 0), string(bind, 1));
        let parse = self
            .prepared
            .get(name)
            .ok_or("it ran an unknown statement")?
            .clone();
        if self.needs_replay(&Lexer::new(string(&parse, 1)))? {
            self.replay.statements.push(Recorded {
                parse: parse[name.len()..].into(),
                values: bind[portal.len() + 1 + name.len()..].into(),
                ends_request: false,
            });
        }
        Ok(())
    }

    /// What the hook has stored in a lasting table is still there, and must not be stored twice.
    fn needs_replay(&mut self, sql: &Lexer<'_>) -> Result<bool, Obstacle> {
        #[rustfmt::skip]
        const SESSION_VERBS: [&str; 16] = [
            "set", "reset", "listen", "unlisten", "declare", "call", "do", "execute",
            "begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release",
        ];
        let text = Sql::read(sql.rest());
        if text.copies_in {
            return Err("it ran COPY FROM");
        }
        if text.reads_catalog || sql.starts_with(&["prepare", "deallocate", "discard", "vacuum"]) {
            return Ok(false);
        }
        if sql.contains(&["pg_try_advisory_lock", "pg_try_advisory_lock_shared"]) {
            return Err("it tried for a lock, which another session may win meanwhile");
        }
        (self.temporary_names).extend(temporary_name(sql).map(Name::from));
        let is_temporary = |name: &[u8]| {
            (self.temporary_names.iter()).any(|temporary| temporary.eq_ignore_ascii_case(name))
        };
        let needs_replay = if sql.starts_with(&SESSION_VERBS) {
            true
        } else if text.looks_like_read {
            sql.contains(&["("]) || temporary_name(sql).is_some()
        } else if let Some(rest) = sql.after(&["insert", "update", "delete", "merge", "truncate"]) {
            let target = rest.skipping(&["into", "from", "table", "only", "pg_temp", "."]);
            target.names().next().is_some_and(is_temporary)
        } else if sql.starts_with(&["with"]) && sql.names().any(is_temporary) {
            return Err("one of its statements may write to both temporary and lasting tables");
        } else {
            sql.names().any(is_temporary)
        };
        if !needs_replay && text.ddl == Ddl::None && sql.contains(&["set_config"]) {
            return Err("one of its statements both writes and calls set_config");
        }
        self.has_left_out |= !needs_replay;
        self.replay.is_risky |= needs_replay && !is_safe_to_replay(sql);
        Ok(needs_replay)
    }
}

fn is_safe_to_replay(sql: &Lexer<'_>) -> bool {
    let calls_nothing_else = |mut rest: Lexer<'_>| {
        while let Some(token) = rest.next() {
            let is_call = rest.starts_with(&["("]) && !token.spells(&["set_config"]);
            if is_call || token.is(&["from", "into"]) {
                return false;
            }
        }
        true
    };
    let is_plain = sql.starts_with(&["set", "reset", "listen"])
        || sql.starts_with(&["select"]) && calls_nothing_else(sql.clone());
    is_plain && outlasts_transaction(sql.clone())
}
