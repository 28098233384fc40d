//! Records how a session is set up, as queries that set it up again after a cleaning.
//!
//! The hook itself runs once. It need not be safe to repeat, and Diesel keeps the client that it
//! would need.

use std::collections::HashMap;

use bytes::Buf;

use super::frames::{frames, string};
use super::request::Name;
use super::sql::{Ddl, Lexer, Sql, temporary_name};

/// A connection that no pool has adopted would otherwise record for as long as it is used.
const MOST_BYTES: usize = 1 << 20;

/// A parameter stays one, since it may be a secret, and the server shows and logs a query's text.
pub(crate) struct Query {
    pub text: String,
    /// With none it is a simple query.
    pub parameters: Vec<Parameter>,
}

pub(crate) struct Parameter {
    /// 0 if the server inferred it.
    pub declared_type: u32,
    /// In the binary format.
    pub value: Option<Vec<u8>>,
}

/// Why a set-up cannot be replayed.
type Obstacle = &'static str;

#[derive(Default)]
pub(crate) struct Recording {
    /// The body of each Parse, by the statement's name.
    prepared: HashMap<Name, Box<[u8]>>,
    bytes: usize,
    temporary_names: Vec<Name>,
    has_left_out: bool,
    replay: Vec<Query>,
    obstacle: Option<Obstacle>,
}

impl Query {
    pub fn simple(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            parameters: Vec::new(),
        }
    }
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

    /// The queries for the requests that have been answered since the last call.
    pub fn take(&mut self) -> Result<Vec<Query>, Obstacle> {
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
        let (text, parameters) = match body(b'B') {
            Some(bind) => {
                let parse = self.prepared.get(string(bind, 1));
                let parse = parse.ok_or("it ran an unknown statement")?;
                (string(parse, 1).to_vec(), parameters(parse, bind))
            }
            None => (query.to_vec(), Some(Vec::new())),
        };
        let mut batch = Vec::new();
        for sql in Lexer::new(&text).statements() {
            if self.needs_replay(&sql)? {
                batch.push(sql.rest());
            }
        }
        if !batch.is_empty() {
            self.replay.push(Query {
                text: String::from_utf8_lossy(&batch.join(&b';')).into_owned(),
                parameters: parameters.ok_or("it sent a parameter in the text format")?,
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
        Ok(needs_replay)
    }
}

/// From the bodies of a Parse and a Bind, each of which begins with two strings.
fn parameters(parse: &[u8], bind: &[u8]) -> Option<Vec<Parameter>> {
    let [mut types, mut rest] = [parse, bind].map(|body| {
        let rest = body.splitn(3, |&byte| byte == 0).nth(2);
        rest.unwrap_or_default()
    });
    types.try_get_u16().ok()?;
    for _ in 0..rest.try_get_u16().ok()? {
        rest.try_get_u16().ok().filter(|&format| format == 1)?;
    }
    let count = rest.try_get_u16().ok()?;
    let parameters = (0..count).map(|_| {
        // NULL has the length -1.
        let value = match usize::try_from(rest.try_get_i32().ok()?) {
            Ok(length) => Some(rest.split_off(..length)?.to_vec()),
            Err(_) => None,
        };
        Some(Parameter {
            declared_type: types.try_get_u32().unwrap_or(0),
            value,
        })
    });
    parameters.collect()
}
