//! What the checker draws, runs and prints.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::sql::{Sql, TIGHT_TIMEOUT};

/// The life of one pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Program {
    #[serde(skip_serializing_if = "is_default")]
    pub route: Route,
    /// The pool has one connection more than this.
    #[serde(skip_serializing_if = "is_default")]
    pub extra_connections: usize,
    /// What the on-connect hook runs.
    #[serde(skip_serializing_if = "is_default")]
    pub hook: Option<Sql>,
    #[serde(skip_serializing_if = "is_default")]
    pub style: Style,
    pub rounds: Vec<Round>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Route {
    #[default]
    Direct,
    /// Version 1.18, in transaction mode.
    PgBouncer,
    /// Version 1.24, with `pooler_supports_prepared_statements(true)`.
    PgBouncerWithStatements,
}

/// How all of a program's SQL is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Style {
    #[default]
    Plain,
    Lowercase,
    /// Behind comments that look like statements.
    Commented,
    /// Behind some kilobytes of blanks.
    Long,
}

/// The callers run at the same time, and each makes its calls in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Round {
    /// DDL that another process runs first.
    #[serde(skip_serializing_if = "is_default")]
    pub migration: Option<String>,
    /// With the number of messages, or for a conflict of writes, that pass before it.
    #[serde(skip_serializing_if = "is_default")]
    pub fault: Option<(Fault, usize)>,
    /// Each commit takes long enough for a fault to hit it.
    #[serde(skip_serializing_if = "is_default")]
    pub slow_commits: bool,
    pub callers: Vec<Vec<Call>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    CutRequest,
    CutReply,
    /// A proxy answers with an error of its own, though the server has run the request.
    ProxyError,
    /// `pg_cancel_backend`, from another process.
    Cancel,
    /// DDL from another process, which waits for locks and changes no result.
    Ddl,
    /// A serialization failure.
    Conflict,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Call {
    #[serde(skip_serializing_if = "is_default")]
    pub way: Way,
    #[serde(skip_serializing_if = "is_default")]
    pub terms: Vec<Term>,
    /// The future is dropped if it is still pending after this many polls.
    #[serde(skip_serializing_if = "is_default")]
    pub polls: Option<usize>,
    pub steps: Vec<Step>,
}

/// The way into the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Way {
    /// The one step is a method of the pool, or with any terms of a scope.
    #[default]
    Statement,
    ScopeTransaction,
    PoolTransaction,
    Get,
    Run,
    ScopeGet,
    ScopeRun,
}

impl Way {
    pub fn is_get(self) -> bool {
        matches!(self, Self::Get | Self::ScopeGet)
    }

    pub fn is_run(self) -> bool {
        matches!(self, Self::Run | Self::ScopeRun)
    }
}

/// A method of `Scope`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Term {
    ExactlyOnce,
    Idempotent,
    TimeoutMillis(u64),
    MaxAttempts(usize),
    Set(String, String),
    RepeatableRead,
    Serializable,
    ReadOnly,
    Shared,
    Replicas,
    After,
    MaxLag,
}

/// A step that fails ends its sequence, as with `?`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// A method of the pool, the scope or the `Tx`. Elsewhere it is the driver's.
    Own(Method, Sql),
    /// The same, but always the driver's.
    Driver(Method, Sql),
    Batch(Vec<Sql>),
    /// `COPY FROM STDIN` into this table. The rows come from a channel, so each comes once.
    Copy(String),
    /// A transaction, or inside one a savepoint.
    Atomic(Vec<Step>),
    /// All at once, as with `join!`.
    Join(Vec<Step>),
    /// The caller goes on after the error, if there is one.
    Ignore(Box<Step>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Method {
    Execute,
    Query,
    QueryOne,
    QueryOpt,
    // Only the driver has the rest.
    QueryTyped,
    SimpleQuery,
    PrepareCached,
    Stream,
    /// A stream that is dropped after its first row.
    FirstRow,
    CopyOut,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Program {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.rounds.iter().flat_map(Round::calls)
    }

    pub fn parse(text: &str) -> Self {
        ron::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
    }
}

/// The text that [`Program::parse`] reads.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = ron::ser::PrettyConfig::new().depth_limit(5);
        f.write_str(&ron::ser::to_string_pretty(self, layout).map_err(|_| fmt::Error)?)
    }
}

impl Round {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.callers.iter().flatten()
    }
}

impl Call {
    pub fn has(&self, term: Term) -> bool {
        self.terms.contains(&term)
    }

    pub fn has_term(&self, test: impl Fn(&Term) -> bool) -> bool {
        self.terms.iter().any(test)
    }

    pub fn has_step(&self, test: impl Fn(&Step) -> bool) -> bool {
        self.steps.iter().flat_map(Step::all).any(test)
    }

    pub fn has_sql(&self, test: impl Fn(&Sql) -> bool) -> bool {
        self.has_step(|step| step.sql().iter().any(&test))
    }

    /// After this any statement may fail, on the bare driver too.
    pub fn has_tight_timeout(&self) -> bool {
        self.has_sql(|sql| sql.0 == TIGHT_TIMEOUT)
    }

    pub fn is_read_only(&self) -> bool {
        use Term::{After, MaxLag, ReadOnly, Replicas, Shared};
        self.has_term(|term| matches!(term, ReadOnly | Shared | Replicas | After | MaxLag))
    }

    /// Whether the pool puts a transaction around the steps.
    pub fn is_enclosed(&self) -> bool {
        matches!(self.way, Way::ScopeTransaction | Way::PoolTransaction)
            || self.way == Way::Statement && self.needs_transaction()
    }

    /// Whether it puts one around each request that the borrower makes outside its own.
    pub fn encloses_each(&self) -> bool {
        matches!(self.way, Way::ScopeGet | Way::ScopeRun) && self.needs_transaction()
    }

    fn needs_transaction(&self) -> bool {
        use Term::{Idempotent, MaxAttempts, TimeoutMillis};
        self.has_term(|term| !matches!(term, Idempotent | TimeoutMillis(_) | MaxAttempts(_)))
    }
}

impl Step {
    pub fn is_atomic(&self) -> bool {
        matches!(self, Self::Atomic(_))
    }

    pub fn children(&self) -> &[Step] {
        match self {
            Self::Atomic(steps) | Self::Join(steps) => steps,
            Self::Ignore(step) => std::slice::from_ref(step),
            _ => &[],
        }
    }

    /// This step, and those inside it.
    pub fn all(&self) -> Vec<&Step> {
        let inside = self.children().iter().flat_map(Self::all);
        inside.chain([self]).collect()
    }

    pub fn sql(&self) -> &[Sql] {
        match self {
            Self::Own(_, sql) | Self::Driver(_, sql) => std::slice::from_ref(sql),
            Self::Batch(statements) => statements,
            _ => &[],
        }
    }
}
