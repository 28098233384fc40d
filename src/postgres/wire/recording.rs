//! Records how a session is set up, as SQL that sets it up again after a cleaning.
//!
//! The hook itself runs once. It need not be safe to repeat, and Diesel keeps the client that it
//! would need.

use std::collections::{HashMap, VecDeque};

use bytes::Buf;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::{FromSql, Type};
use uuid::Uuid;

use super::frames::{Frame, Frames, NOTHING, START, WHOLE, strings};
use super::sql::{Ddl, Kind, Lexer, Sql, mentions};
use super::statements::Name;

/// A connection that no pool has adopted would otherwise record for as long as it is used.
const MOST_BYTES: usize = 1 << 20;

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
    prepared: HashMap<Name, Statement>,
    bytes: usize,
    /// From here on a write may be to a temporary table, which cleaning drops.
    has_temporary: bool,
    replay: Vec<String>,
    obstacle: Option<Obstacle>,
}

#[derive(Default)]
struct Request {
    /// What it prepares, or runs as a simple query.
    statement: Statement,
    parses: Option<Name>,
    /// The body of its Bind.
    binds: Option<Box<[u8]>>,
    has_failed: bool,
}

#[derive(Clone, Default)]
struct Statement {
    text: Box<[u8]>,
    /// The body of its ParameterDescription.
    types: Box<[u8]>,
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
        let keep = |tag| match tag {
            b't' | b'Z' => START,
            _ => NOTHING,
        };
        (self.received).feed(bytes, keep, |frame| self.requests.received(&frame));
    }

    /// A simple query for each request that has been answered since the last call, and needs one.
    pub fn take(&mut self) -> Result<Vec<String>, Obstacle> {
        let replay = std::mem::take(&mut self.requests.replay);
        self.requests.obstacle.map_or(Ok(replay), Err)
    }
}

impl Requests {
    fn sent(&mut self, frame: &Frame<'_>) {
        let mut fields = strings(frame.body);
        let mut field = || fields.next().unwrap_or_default().into();
        let request = &mut self.unfinished;
        match frame.tag {
            b'P' => (request.parses, request.statement.text) = (Some(field()), field()),
            b'B' => request.binds = Some(frame.body.into()),
            b'Q' => request.statement.text = field(),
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
            (b't', types) => request.statement.types = types.into(),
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
            return match Sql::read(&request.statement.text).may_end_transaction() {
                true => Err("a batch failed after a part of it was committed"),
                false => Ok(()),
            };
        }
        if let Some(name) = &request.parses {
            (self.prepared).insert(name.clone(), request.statement.clone());
        }
        let (statement, bind) = match (&request.binds, request.parses) {
            (Some(bind), _) => {
                let name = strings(bind).nth(1).unwrap_or_default();
                let statement = self.prepared.get(name).ok_or("it ran an unknown statement");
                (statement?, &bind[..])
            }
            (None, Some(_)) => return Ok(()),
            (None, None) => (&request.statement, &[][..]),
        };
        let mut batch = Vec::new();
        for sql in Lexer::new(&statement.text).statements() {
            self.has_temporary |= mentions(&sql, &["temp", "temporary", "pg_temp"]);
            if may_be_undone_by_cleaning(&sql, self.has_temporary) {
                let literals = literals(bind, &statement.types).unwrap_or_default();
                batch.push(inline(sql, &literals).ok_or(UNKNOWN_TYPE)?);
            }
        }
        if !batch.is_empty() {
            self.replay.push(batch.join(";"));
        }
        Ok(())
    }
}

/// What it has stored in a table is still there, and must not be stored twice.
fn may_be_undone_by_cleaning(sql: &Lexer<'_>, has_temporary: bool) -> bool {
    #[rustfmt::skip]
    const SESSION_VERBS: [&str; 16] = [
        "set", "reset", "listen", "unlisten", "declare", "call", "do", "execute",
        "begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release",
    ];
    let text = Sql::read(sql.rest());
    if text.is_bookkeeping || sql.starts_with(&["prepare", "deallocate", "discard", "vacuum"]) {
        return false;
    }
    // A query with no parenthesis calls no function.
    has_temporary
        || sql.starts_with(&SESSION_VERBS)
        || text.looks_like_read && sql.contains(&["("])
        || text.ddl == Ddl::None && sql.contains(&["set_config"])
}

const UNKNOWN_TYPE: Obstacle = "it has a parameter that is not text, a number, a boolean or a UUID";

/// The statement, with a literal in the place of each parameter.
fn inline(sql: Lexer<'_>, literals: &[Option<String>]) -> Option<String> {
    let mut text = String::new();
    for token in sql {
        text += str::from_utf8(token.gap).ok()?;
        let own = str::from_utf8(token.text).ok()?;
        text += match token.kind {
            Kind::Parameter if !literals.is_empty() => {
                let index = own[1..].parse::<usize>().ok()?.checked_sub(1)?;
                literals.get(index)?.as_ref()?
            }
            _ => own,
        };
    }
    Some(text)
}

/// The values of a Bind, as far as each can be written in SQL.
fn literals(bind: &[u8], mut types: &[u8]) -> Option<Vec<Option<String>>> {
    let mut rest = bind.splitn(3, |&byte| byte == 0).nth(2)?;
    let count = usize::from(rest.try_get_u16().ok()?);
    let (formats, _) = rest.split_off(..2 * count)?.as_chunks::<2>();
    types.try_get_u16().ok()?;
    let values = (0..rest.try_get_u16().ok()?.into()).map(|at: usize| {
        // NULL has the length -1.
        let value = match usize::try_from(rest.try_get_i32().ok()?) {
            Ok(length) => Some(rest.split_off(..length)?),
            Err(_) => None,
        };
        let type_ = Type::from_oid(types.try_get_u32().ok()?)?;
        let text = match value {
            None => "NULL".to_owned(),
            Some(text) if formats.get(at) == Some(&[0, 0]) => {
                escape_literal(str::from_utf8(text).ok()?)
            }
            Some(binary) => escape_literal(&as_text(&type_, binary)?),
        };
        Some(format!("({text}::pg_catalog.\"{}\")", type_.name()))
    });
    Some(values.collect())
}

fn as_text(type_: &Type, binary: &[u8]) -> Option<String> {
    fn decode<'a, T: FromSql<'a> + ToString>(type_: &Type, binary: &'a [u8]) -> Option<String> {
        let value = T::accepts(type_).then(|| T::from_sql(type_, binary))?;
        Some(value.ok()?.to_string())
    }
    let uuid = Uuid::from_slice(binary)
        .ok()
        .filter(|_| *type_ == Type::UUID);
    (uuid.map(|uuid| uuid.to_string()))
        .or_else(|| decode::<&str>(type_, binary))
        .or_else(|| decode::<bool>(type_, binary))
        .or_else(|| decode::<i16>(type_, binary))
        .or_else(|| decode::<i32>(type_, binary))
        .or_else(|| decode::<i64>(type_, binary))
        .or_else(|| decode::<f32>(type_, binary))
        .or_else(|| decode::<f64>(type_, binary))
}
