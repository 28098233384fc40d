//! A pool plus the terms of its calls.

use std::fmt;
use std::time::Duration;

use tokio_postgres::IsolationLevel;

use crate::pool::{Limits, Pool};
use crate::postgres::backend::{PgBackend, Postgres};
use crate::postgres::call::Context;
use crate::postgres::protocol::Terms;
use crate::postgres::replicas::{Position, Reads};

/// The values of `synchronous_commit` under which a commit is flushed before it is acknowledged.
const FLUSHING: [&str; 4] = ["on", "local", "remote_write", "remote_apply"];

impl<B: PgBackend> Pool<B> {
    /// A [`Scope`] with no terms yet.
    pub fn scope(&self) -> Scope<B> {
        Scope {
            pool: self.clone(),
            limits: Limits::default(),
            terms: Terms::NONE,
            exactly_once: false,
            shared: false,
            reads: Reads {
                replicas: None,
                bounds: Default::default(),
            },
        }
    }
}

/// A pool plus the terms of its calls. It holds no connection, and is cheap to make per request.
/// Like a clone of the pool, it keeps the pool open.
///
/// ```no_run
/// # async fn example(pool: mendpool::PgPool, tenant: i64, item: &str) -> Result<(), mendpool::Error> {
/// use std::time::Duration;
///
/// let db = pool.scope().exactly_once().timeout(Duration::from_secs(40));
/// let db = db.set("app.tenant", tenant);
/// db.execute("INSERT INTO orders (item) VALUES ($1)", &[&item]).await?;
/// # Ok(()) }
/// ```
///
/// Under [`exactly_once`](Self::exactly_once), [`set`](Self::set), [`read_only`](Self::read_only)
/// or [`isolation_level`](Self::isolation_level), each statement runs in a transaction of its own.
#[must_use]
pub struct Scope<B: PgBackend = Postgres> {
    pub(super) pool: Pool<B>,
    pub(super) limits: Limits,
    pub(super) terms: Terms,
    pub(super) exactly_once: bool,
    pub(super) shared: bool,
    pub(super) reads: Reads<B>,
}

impl<B: PgBackend> Clone for Scope<B> {
    fn clone(&self) -> Self {
        Self {
            pool: self.pool.clone(),
            terms: self.terms.clone(),
            reads: Reads {
                replicas: self.reads.replicas.clone(),
                ..self.reads
            },
            ..*self
        }
    }
}

impl<B: PgBackend> fmt::Debug for Scope<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("pool", &self.pool)
            .field("limits", &self.limits)
            .field("terms", &self.terms)
            .field("exactly_once", &self.exactly_once)
            .field("shared", &self.shared)
            .field("replicas", &self.reads.replicas)
            .field("bounds", &self.reads.bounds)
            .finish()
    }
}

impl<B: PgBackend> Scope<B> {
    /// When the reply to a commit is lost, finds out what happened, and then returns the result or
    /// runs the work again. It needs the [commit table](Pool::create_commit_table).
    ///
    /// The outcome stays unknown if time runs out first, or if the pool reaches a server that is no
    /// heir of the one that ran the work. A statement takes two round trips, and a transaction no
    /// more than without it. A statement with the wrong number of rows is rolled back.
    pub fn exactly_once(mut self) -> Self {
        self.exactly_once = true;
        self
    }

    /// Limits each call as a whole: waiting for a connection, attempts and settling. It takes the
    /// place of `acquire_timeout`.
    ///
    /// When it runs out, the work is dropped and its statement cancelled. The call fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut), and [`outcome`](crate::Error::outcome) is `NotApplied` unless
    /// something that commits had been sent.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = Some(timeout);
        self
    }

    /// Runs a call's work at most this many times. With 0, each call fails with
    /// [`Config`](crate::ErrorKind::Config). Default: as often as there is time for.
    pub fn max_attempts(mut self, attempts: usize) -> Self {
        self.limits.max_attempts = Some(attempts);
        self
    }

    /// Gives a server setting a value for this scope's calls only, as `SET LOCAL` would. That
    /// includes `role` and `search_path`, and holds behind a pooler.
    ///
    /// Settings are made in the order given, and a name that comes again gets the later value. The
    /// value is sent as a parameter, or as quoted text in front of `SET TRANSACTION` or `LOCK`. If the
    /// server refuses it, the call fails and names the setting.
    /// The role `none`, which means the login's own, fails with [`Config`](crate::ErrorKind::Config).
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        let (name, value) = (name.into(), value.to_string());
        if name.eq_ignore_ascii_case("synchronous_commit") && !FLUSHING.contains(&&*value) {
            self.pool
                .backend()
                .postgres()
                .watchdog()
                .dialer
                .note_async_commits();
        }
        self.terms.settings.set(&name, &value);
        self
    }

    /// Declares that the work does no harm if it takes effect twice. It is then repeated even when
    /// its outcome is unknown.
    pub fn idempotent(mut self) -> Self {
        self.limits.idempotent = true;
        self
    }

    /// Sets the isolation level of each call. Default: the server's.
    pub fn isolation_level(mut self, level: IsolationLevel) -> Self {
        self.terms.isolation_level = Some(level);
        self
    }

    /// Runs each call in a `READ ONLY` transaction, and undoes whatever that did to the session. A
    /// call whose reply is lost is repeated. `NOTIFY` and `READ WRITE` are refused.
    pub fn read_only(mut self) -> Self {
        self.terms.read_only = true;
        self
    }

    /// Reads from `replicas`, a pool of this one's standbys, and makes the scope
    /// [`read_only`](Self::read_only). Without [`max_lag`](Self::max_lag), a replica is passed over
    /// once it is known to be 10 s behind, unless the primary is down.
    ///
    /// The primary takes a call if the replica is behind or writable, does not answer within half a
    /// second, or fails during the call. It takes every `SERIALIZABLE` one.
    pub fn replicas(mut self, replicas: &Pool<B>) -> Self {
        let replicas = Some(replicas).filter(|replicas| !replicas.is_same_as(&self.pool));
        self.reads.replicas = replicas.inspect(|it| it.expect_no_writes()).cloned();
        self.read_only()
    }

    /// Reads only where all that was committed before `position` can be seen, and makes the scope
    /// [`read_only`](Self::read_only). Given twice, the later position holds.
    ///
    /// If even the primary lacks the position, and no promoted server can be found, it is made up
    /// or was lost in a failover. The primary then serves the read.
    pub fn after(mut self, position: Position) -> Self {
        let after = &mut self.reads.bounds.after;
        *after = Some(after.unwrap_or(position).later_of(position));
        self.read_only()
    }

    /// Reads only from a replica that has all that the primary had committed `lag` ago, and makes the
    /// scope [`read_only`](Self::read_only).
    ///
    /// While such reads flow, the pool asks the primary for its position four times in each `lag`.
    /// So they need the primary to be up.
    pub fn max_lag(mut self, lag: Duration) -> Self {
        self.reads.bounds.max_lag = Some(lag);
        self.read_only()
    }

    /// Lets a query go out behind other shared ones when every connection is in use, instead of
    /// waiting for one, and makes the scope [`read_only`](Self::read_only).
    ///
    /// It is for short queries, since each waits for those ahead of it. Transactions share nothing,
    /// nor does anything behind a pooler in transaction mode.
    pub fn shared(mut self) -> Self {
        self.shared = true;
        self.read_only()
    }

    pub(super) fn context(&self) -> Context<'_, B> {
        Context {
            terms: &self.terms,
            ..Context::new(&self.pool, self.limits)
        }
    }
}
