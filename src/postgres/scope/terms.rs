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
    /// A [`Scope`] with no options yet.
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

/// A pool plus options for its calls, such as a tenant's settings or a timeout. It holds no
/// connection, and is cheap to make for each request. Like a clone of the pool, it keeps the pool
/// open.
///
/// ```no_run
/// # async fn example(pool: mendpool::PgPool, tenant: i64, item: &str) -> Result<(), mendpool::Error> {
/// use std::time::Duration;
///
/// let db = pool.scope().exactly_once().timeout(Duration::from_secs(60));
/// let db = db.set("app.tenant", tenant);
/// db.execute("INSERT INTO orders (item) VALUES ($1)", &[&item]).await?;
/// # Ok(()) }
/// ```
///
/// With [`exactly_once`](Self::exactly_once), [`set`](Self::set), [`read_only`](Self::read_only) or
/// [`isolation_level`](Self::isolation_level), each statement gets a transaction of its own. Run
/// `VACUUM`, `CREATE INDEX CONCURRENTLY` and procedures that commit without those options.
///
/// In such a statement, and in any [`transaction`](Self::transaction), SQL that begins or ends a
/// transaction is refused with 0A000 before it is sent. A scope guards against mistakes. It is no
/// sandbox for hostile SQL, which could `RESET` a setting.
///
/// | A call whose statements are cached | Round trips, also behind a pooler |
/// |---|--:|
/// | a statement or a batch, with any settings | 1 |
/// | a write with parameters that has not run for a second, whose types are checked first | 2 |
/// | a write, exactly once | 2 |
/// | a transaction of n statements, with any options | n + 1 |
/// | each savepoint | 2 more |
/// | a transaction whose server is checked, as on a replica | 1 more |
/// | on a borrowed connection | as without a scope, but 2 for a lone statement under `exactly_once` |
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
    /// When the reply to a commit is lost, looks up whether it was stored, and then returns the
    /// result or runs the work again. It needs the [commit table](Pool::create_commit_table), in
    /// which each commit also updates one small row.
    ///
    /// The outcome stays unknown if time runs out first, or if the pool reaches a server that lacks
    /// that row. A statement that returns the wrong number of rows is rolled back.
    ///
    /// Even a transaction that only reads then writes, and so does the scope's own `query`. Use
    /// [`read_only`](Self::read_only) for reads, which needs none of this.
    pub fn exactly_once(mut self) -> Self {
        self.exactly_once = true;
        self
    }

    /// Limits each call as a whole: the wait for a connection, every attempt, and the look-up of a
    /// lost commit. It takes the place of `acquire_timeout`. To ride out a failover, allow more
    /// time than that takes, which is over half a minute with Patroni's defaults.
    ///
    /// When it runs out, the work is dropped and its statement cancelled, and the call fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut). A call that gets no connection while others are
    /// being served fails with [`Busy`](crate::ErrorKind::Busy) instead.
    ///
    /// | The time ran out | [`outcome`](crate::Error::outcome) |
    /// |---|---|
    /// | before any work, or between attempts that took no effect | `NotApplied` |
    /// | in a transaction or an exactly-once statement, before `COMMIT` was sent | `NotApplied` |
    /// | in a read-only call | `NotApplied` |
    /// | in any other single statement, or after `COMMIT` was sent | `Unknown` |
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
    /// Settings are made in the order given, and a name that comes again gets the later value. If
    /// the server refuses one, the call fails with its name and the server's reason, which may
    /// quote the value.
    ///
    /// - Once a connection has seen a custom setting such as `app.tenant`, other calls read it as
    ///   `''`, not as NULL. A policy should match no row for either.
    /// - The role `none` would mean the login's own, so it fails with
    ///   [`Config`](crate::ErrorKind::Config).
    /// - A cached statement is parsed again when the settings differ from those of its last run.
    ///   Each `search_path` and role has cached statements of its own, told apart by a comment at
    ///   the end of their text. With many schemas, raise `statement_cache_size`.
    /// - Values travel as parameters, but a parameter takes the transaction's snapshot. So they go
    ///   as quoted text, which the server may log, if the work begins with `SET TRANSACTION` or
    ///   `LOCK`. From `RepeatableRead` up, they also do if it begins with `SET` or a savepoint.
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

    /// Sets the isolation level of each call, and refuses a `SET TRANSACTION` below it. Default:
    /// the server's.
    pub fn isolation_level(mut self, level: IsolationLevel) -> Self {
        self.terms.isolation_level = Some(level);
        self
    }

    /// Runs each call in a `READ ONLY` transaction, and repeats one whose reply is lost. `NOTIFY`,
    /// `pg_notify` and `READ WRITE` are refused.
    ///
    /// The call ends in a rollback, so whatever else the server allows is undone without an error:
    /// `set_config(…, false)`, a write to a temporary table, or a `NOTIFY` inside a function. At
    /// `Serializable`, where a read holds only once it commits, it rolls back to a savepoint and
    /// commits. On a borrowed connection all of that is committed, as it is without a scope.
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
    /// If even the primary lacks the position, as when a failover has lost it, the primary serves
    /// the read.
    pub fn after(mut self, position: Position) -> Self {
        let after = &mut self.reads.bounds.after;
        *after = Some(after.unwrap_or(position).later_of(position));
        self.read_only()
    }

    /// Reads only from a replica that has all that the primary had committed `lag` ago, and makes
    /// the scope [`read_only`](Self::read_only). Given twice, the second limit holds.
    ///
    /// While such reads flow, the pool asks the primary for its position four times in each `lag`,
    /// and holds a replica to the oldest answer within `lag`. So one that is more than half of
    /// `lag` behind may be passed over, and these reads wait for a primary that has been down for
    /// `lag`.
    pub fn max_lag(mut self, lag: Duration) -> Self {
        self.reads.bounds.max_lag = Some(lag);
        self.read_only()
    }

    /// Pipelines a query behind other shared ones when every connection is in use, instead of
    /// having it wait for one, and makes the scope [`read_only`](Self::read_only). Each query still
    /// has its own transaction, snapshot, settings and result.
    ///
    /// Use it for short queries, where the network takes longer than the server, which still runs a
    /// connection's queries one at a time.
    ///
    /// - Only what begins with `SELECT`, `TABLE`, `VALUES`, `SHOW`, a bracket, or a `WITH` that
    ///   names no write is shared. Transactions and `SERIALIZABLE` calls are not, nor is anything
    ///   behind a pooler in transaction mode.
    /// - A connection takes up to 16 reads at a time, and fewer if they are slow. After 20 to 40 ms
    ///   it takes no more and goes back to the pool, so that other callers have their turn.
    /// - A read that is held up runs again alone, with the place in the queue that it would have
    ///   had. It first waits twice the usual time, and at least 40 ms. It then leaves when a
    ///   connection is free, when no read ahead of it has ended for 0.1 to 0.8 s, or after a
    ///   quarter of its timeout. The server may still run its first copy.
    /// - A read is also repeated alone after a lost connection or a stale statement. One whose
    ///   caller has gone is cancelled once its neighbours have left.
    /// - The metrics of checkouts count a shared connection once, and `mendpool_call_seconds`
    ///   counts each read.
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
