//! The SQL that programs are made of, for `schema.sql`.

use std::error::Error;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::{IsNull, ToSql, Type, accepts, to_sql_checked};

use crate::program::Style;

/// One statement. A write has `{n}`, which is a number of its own that it stores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sql(pub String);

pub const PLAIN_WRITE: &str = "INSERT INTO plain VALUES ({n})";

pub const WRITES: &[&str] = &[
    "INSERT INTO plain VALUES ({n}) RETURNING *",
    "WITH w AS (INSERT INTO plain VALUES ({n}) RETURNING n) SELECT n FROM w, generate_series(1, 3)",
    "SELECT store({n})",
    "SELECT store({n}), pg_sleep(0.01)::text",
    "INSERT INTO transfers VALUES ({n})",
    "INSERT INTO times (n, at) VALUES ({n}, {time})",
    "INSERT INTO amounts (n, amount) VALUES ({n}, {number})",
    "CALL store_and_commit({n}, false)",
    "DO $$ BEGIN PERFORM store({n}); END $$",
    "NOTIFY writes, '{n}'",
    "SELECT pg_notify('writes', {n}::int8::text)::text",
];

pub const FAILURES: &[&str] = &[
    "INSERT INTO amounts (n, amount) VALUES ({n}, -1)",
    "INSERT INTO orphans (n, line) VALUES ({n}, 1)",
    "INSERT INTO guarded VALUES ({n})",
    "CALL store_and_commit({n}, true)",
    "DO $$ BEGIN PERFORM store({n}); COMMIT; PERFORM 1 / 0; END $$",
    "SELECT 1 / (300 - i) FROM generate_series(1, 300) i",
    "SELECT 1 / 0",
    "SELECT FROM nowhere",
    "SELECT fail_with('08006')",
    "SELECT fail_with('57P01')",
    "SELECT fail_with('25006')",
    "SELECT fail_with('0A000')",
];

pub const READS: &[&str] = &[
    "SELECT who()",
    "SELECT session_state()",
    "TABLE documents",
    "TABLE letters",
    "TABLE people",
    "SELECT age FROM people WHERE name = {name}",
    "SELECT pair, mood FROM people",
    "SELECT timestamptz '2024-01-01 00:00'",
    "SELECT 1 WHERE false",
    "SELECT repeat('x', 500) FROM generate_series(1, 200)",
    r#"SELECT '; COMMIT; ', $x$; SET a = 1; $$ $x$, E'\'; BEGIN; ' AS "; END""#,
];

/// Each pair goes around other statements, or each half comes alone.
pub const TRANSACTION_CONTROL: &[(&str, &str)] = &[
    ("BEGIN", "COMMIT"),
    ("BEGIN", "ROLLBACK"),
    ("BEGIN READ WRITE", "END"),
    ("COMMIT", "BEGIN"),
    ("ROLLBACK", "START TRANSACTION"),
    ("COMMIT AND CHAIN", "ROLLBACK AND CHAIN"),
    ("SAVEPOINT s", "ROLLBACK TO s"),
    ("SAVEPOINT s", "RELEASE s"),
];

/// These change what the rest of the transaction does.
pub const TRANSACTION_STATE: &[&str] = &[
    "SET LOCAL app.tenant = '2'",
    "SET LOCAL TIME ZONE 'Asia/Tokyo'",
    "SET LOCAL ROLE tenant",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET TRANSACTION READ ONLY",
];

pub const SESSION_STATE: &[&str] = &[
    "SET TIME ZONE 'Asia/Tokyo'",
    "SET ROLE tenant",
    "SET app.tenant = '2'",
    "SET search_path = annex, shop",
    "SET default_transaction_read_only = on",
    "SET standard_conforming_strings = off",
    TIGHT_TIMEOUT,
    "SELECT set_config('app.tenant', '1', false)",
    "SELECT pg_advisory_lock_shared(1)::text",
    HIDDEN_STATE,
    "CREATE TEMP TABLE scratch ()",
    "LISTEN others",
    "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
    "PREPARE mine AS SELECT 1",
    "RESET ALL",
    "DEALLOCATE ALL",
    "DISCARD ALL",
];

pub const TIGHT_TIMEOUT: &str = "SET statement_timeout = 1";
/// Behind a pooler, no client can clean up after this.
pub const HIDDEN_STATE: &str = "SELECT leak()";

pub const COPY_TABLES: &[&str] = &["copies", "copies", "copies", "short_copies", "orphans"];

/// A pooler keeps the first for each client, and refuses the others.
pub const HOOKS: &[&str] = &[
    "SET TIME ZONE 'Europe/Paris'",
    "SET ROLE tenant",
    "SET app.tenant = '1'",
];

pub const SETTINGS: &[(&str, [&str; 2])] = &[
    ("app.tenant", ["1", "2"]),
    ("role", ["tenant", "app"]),
    ("TimeZone", ["Asia/Tokyo", "UTC"]),
    ("search_path", ["annex, shop", "shop"]),
];

/// Each with the table whose statements it bears on.
pub const MIGRATIONS: &[(&str, &str)] = &[
    ("plain", "ALTER TABLE plain ADD note text"),
    ("times", "ALTER TABLE times ALTER at TYPE timestamptz"),
    ("amounts", "ALTER TABLE amounts ALTER amount TYPE float8"),
    ("people", "ALTER TABLE people ALTER name TYPE citext"),
    ("people", "ALTER TABLE people ALTER age TYPE int8"),
    ("people", "ALTER TABLE people ADD height int"),
    ("people", "ALTER TYPE pair ADD ATTRIBUTE c int"),
    ("people", "ALTER TYPE mood ADD VALUE 'glad'"),
];

/// A statement as the driver takes it.
pub struct Bound {
    pub text: String,
    params: Vec<(Box<dyn ToSql + Sync>, Type)>,
}

impl Bound {
    pub fn params(&self) -> Vec<&(dyn ToSql + Sync)> {
        self.params.iter().map(|(value, _)| &**value).collect()
    }

    pub fn typed_params(&self) -> Vec<(&(dyn ToSql + Sync), Type)> {
        let typed = self.params.iter();
        typed.map(|(value, ty)| (&**value, ty.clone())).collect()
    }
}

impl Sql {
    /// With parameters, if the statement takes any.
    pub fn bound(&self, n: i64, style: Style) -> Bound {
        let mut params = Vec::new();
        let mut text = self.0.clone();
        for (name, literal, param) in values(n) {
            if self.starts_with(&["DO", "NOTIFY"]) {
                text = text.replace(name, &literal);
            } else if text.contains(name) {
                params.push(param);
                text = text.replace(name, &format!("${}", params.len()));
            }
        }
        let text = style.apply(&text);
        Bound { text, params }
    }

    /// With literals in place of parameters.
    pub fn inlined(&self, n: i64, style: Style) -> String {
        let fill = |text: String, (name, literal, _): Value| text.replace(name, &literal);
        style.apply(&values(n).into_iter().fold(self.0.clone(), fill))
    }

    pub fn is_write(&self) -> bool {
        self.0.contains("{n}")
    }

    pub fn is_transaction_control(&self) -> bool {
        let mut pairs = TRANSACTION_CONTROL.iter();
        pairs.any(|(first, last)| [*first, *last].contains(&&*self.0))
    }

    /// Whether it begins or ends a transaction, as savepoints do not.
    pub fn is_transaction_boundary(&self) -> bool {
        self.is_transaction_control() && !self.is_savepoint_control()
    }

    pub fn is_savepoint_control(&self) -> bool {
        self.starts_with(&["SAVEPOINT", "ROLLBACK TO", "RELEASE"])
    }

    /// Outside a transaction, a procedure may commit and then fail.
    pub fn is_procedure(&self) -> bool {
        self.starts_with(&["CALL", "DO"])
    }

    /// A standby refuses these, though a read-only transaction does not.
    pub fn needs_primary(&self) -> bool {
        self.starts_with(&["LISTEN", "NOTIFY", "SELECT pg_notify"])
    }

    pub fn is_session_state(&self) -> bool {
        SESSION_STATE.contains(&&*self.0)
    }

    /// For the session, and among those that a scope may have.
    pub fn changes_settings(&self) -> bool {
        self.is_session_state()
            && self.starts_with(&["SET", "SELECT set_config", "RESET", "DISCARD"])
    }

    /// Whether it changes what later statements do.
    pub fn is_state(&self) -> bool {
        self.is_session_state() || TRANSACTION_STATE.contains(&&*self.0)
    }

    pub fn starts_with(&self, starts: &[&str]) -> bool {
        starts.iter().any(|start| self.0.starts_with(start))
    }
}

impl From<&str> for Sql {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Style {
    fn apply(self, sql: &str) -> String {
        match self {
            Self::Plain => sql.into(),
            Self::Lowercase => sql.to_lowercase(),
            Self::Commented => format!("-- it's; BEGIN\n/* /* */ ; COMMIT; SET a = 1; */{sql}"),
            Self::Long => " ".repeat(5000) + sql,
        }
    }
}

/// A placeholder, its literal, and its parameter.
type Value = (&'static str, String, (Box<dyn ToSql + Sync>, Type));

fn values(n: i64) -> [Value; 4] {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(86_400);
    let time_literal = "'1970-01-02 00:00+00'".into();
    [
        ("{n}", n.to_string(), (Box::new(n), Type::INT8)),
        ("{time}", time_literal, (Box::new(time), Type::TIMESTAMPTZ)),
        ("{number}", "1.5".into(), (Box::new(Number), Type::FLOAT8)),
        ("{name}", "'ann'".into(), (Box::new("ann"), Type::TEXT)),
    ]
}

/// 1.5, from an app that works before and after its column is retyped.
#[derive(Debug)]
struct Number;

impl ToSql for Number {
    fn to_sql(
        &self,
        ty: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        match *ty {
            Type::INT8 => 2_i64.to_sql(ty, out),
            _ => 1.5_f64.to_sql(ty, out),
        }
    }

    accepts!(INT8, FLOAT8);
    to_sql_checked!();
}
