//! Records how a session is set up, as queries that set it up again after a cleaning.
//!
//! The hook itself runs once. It need not be safe to repeat, and Diesel keeps the client that it
//! would need.

use std::collections::{HashMap, VecDeque};

use bytes::Buf;

use super::frames::{Frame, Frames, NOTHING, START, WHOLE, strings};
use super::sql::{Ddl, Lexer, Sql, temporary_name};
use super::statements::Name;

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

#[derive(Default)]
pub(crate) struct Recording {
    sent: Frames,
    received: Frames,
    requests: Requests,
}

/// Why a set-up cannot be replayed.
type Obstacle = &'static str;

#[derive(Default)]
struct Requests {
    unfinished: Request,
    unanswered: VecDeque<Request>,
    /// The body of each Parse, by the statement's name.
    prepared: HashMap<Name, Box<[u8]>>,
    bytes: usize,
    temporary_names: Vec<Name>,
    has_left_out: bool,
    replay: Vec<Query>,
    obstacle: Option<Obstacle>,
}

/// The bodies of its frames.
#[derive(Default)]
struct Request {
    query: Box<[u8]>,
    parse: Option<Box<[u8]>>,
    bind: Option<Box<[u8]>>,
    has_failed: bool,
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
    pub fn sent(&mut self, bytes: &[u8]) {
        self.requests.bytes = self.requests.bytes.saturating_add(bytes.len());
        if self.requests.bytes > MOST_BYTES {
            self.requests.obstacle = Some("it sent over 1 MiB");
            return;
        }
        (self.sent).feed(bytes, |_| WHOLE, |frame| self.requests.sent(&frame));
    }

    pub fn received(&mut self, bytes: &[u8]) {
        let keep = |tag| if tag == b'Z' { START } else { NOTHING };
        (self.received).feed(bytes, keep, |frame| self.requests.received(&frame));
    }

    /// Whether a statement is missing that may have set something on the side, as a write can.
    pub fn has_left_out(&self) -> bool {
        self.requests.has_left_out
    }

    /// The session has this many. A write to one that a function has made was left out.
    pub fn expect_temporary_tables(&mut self, count: usize) {
        if count > self.requests.temporary_names.len() {
            self.requests.obstacle = Some("it may write to a temporary table that a function made");
        }
    }

    /// The queries for the requests that have been answered since the last call.
    pub fn take(&mut self) -> Result<Vec<Query>, Obstacle> {
        let replay = std::mem::take(&mut self.requests.replay);
        self.requests.obstacle.map_or(Ok(replay), Err)
    }
}

impl Requests {
    fn sent(&mut self, frame: &Frame<'_>) {
        let request = &mut self.unfinished;
        match frame.tag {
            b'P' => request.parse = Some(frame.body.into()),
            b'B' => request.bind = Some(frame.body.into()),
            b'Q' => request.query = field(frame.body, 0).into(),
            _ => {}
        }
        if matches!(frame.tag, b'Q' | b'S') {
            self.unanswered.push_back(std::mem::take(request));
        }
    }

    fn received(&mut self, frame: &Frame<'_>) {
        let Some(request) = self.unanswered.front_mut() else {
            return;
        };
        match (frame.tag, frame.body) {
            (b'E', _) => request.has_failed = true,
            (b'G', _) => self.obstacle = Some("it ran COPY FROM"),
            (b'Z', b"E") => self.obstacle = Some("a statement failed in its transaction"),
            (b'Z', _) => {
                let request = self.unanswered.pop_front().unwrap_or_default();
                self.obstacle = self.obstacle.or(self.record(request).err());
            }
            _ => {}
        }
    }

    fn record(&mut self, request: Request) -> Result<(), Obstacle> {
        if request.has_failed {
            return match Sql::read(&request.query).may_end_transaction() {
                true => Err("a batch failed after a part of it was committed"),
                false => Ok(()),
            };
        }
        if let Some(parse) = request.parse {
            self.prepared.insert(field(&parse, 0).into(), parse);
        }
        let (text, parameters) = match &request.bind {
            Some(bind) => {
                let parse = self.prepared.get(field(bind, 1));
                let parse = parse.ok_or("it ran an unknown statement")?;
                (field(parse, 1).into(), parameters(parse, bind))
            }
            None => (request.query, Some(Vec::new())),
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
        if text.is_bookkeeping || sql.starts_with(&["prepare", "deallocate", "discard", "vacuum"]) {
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

fn field(body: &[u8], index: usize) -> &[u8] {
    strings(body).nth(index).unwrap_or_default()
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
