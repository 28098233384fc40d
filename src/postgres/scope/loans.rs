//! Lending a connection under a scope's terms.

use futures_util::future::Either;

use super::terms::Scope;
use crate::error::Error;
use crate::pool::{Call, Failure, Limits, Pooled};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::{self, Context};
use crate::postgres::exactly_once;

impl<B: PgBackend> Scope<B> {
    /// Borrows a connection on which this scope's options hold, for whatever runs on it: lone
    /// statements, pipelines, transactions, savepoints, portals, streams and COPY. Nothing on it is
    /// ever run again.
    ///
    /// ```no_run
    /// # async fn example(pool: mendpool::PgPool, tenant: i64) -> Result<(), mendpool::Error> {
    /// let mut client = pool.scope().set("app.tenant", tenant).exactly_once().get().await?;
    /// let tx = client.transaction().await?;
    /// tx.execute("INSERT INTO orders DEFAULT VALUES", &[]).await?;
    /// tx.commit().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// [`timeout`](Self::timeout) limits the wait for the connection and each look-up of a lost
    /// commit, not the time for which it is kept. [`shared`](Self::shared) only makes it read-only,
    /// and [`idempotent`](Self::idempotent) and [`max_attempts`](Self::max_attempts) do not apply.
    ///
    /// Cancelling it gives up the place in the queue, or returns the connection that was being set
    /// up.
    ///
    /// # A lost connection, under [`exactly_once`](Self::exactly_once)
    ///
    /// | It is lost | The borrower gets |
    /// |---|---|
    /// | with the reply to a lone write or a `COMMIT` that was stored | `Ok`, with its rows |
    /// | with one that was not stored, or before any `COMMIT` | 40001, which `?` makes `NotApplied` |
    /// | and the outcome cannot be found | 08007, which `?` makes `Unknown` |
    ///
    /// The borrower can still roll back. Its later statements fail as closed, and nothing of them
    /// is sent: borrow again, or let [`run`](Self::run) do that.
    ///
    /// Nothing is written to the commit table for a transaction that began as `READ ONLY` or has
    /// failed. Nor is it for a lone, prepared query that takes no transaction id and calls only the
    /// commonest functions, such as `count`. Any other statement has its rows held back until its
    /// commit, up to 1 MiB.
    ///
    /// # What differs from the pool's own `get`
    ///
    /// These hold if the scope has `exactly_once`, `set`, `read_only` or `isolation_level`.
    ///
    /// | This | On a scope's connection |
    /// |---|---|
    /// | a statement outside a transaction | gets one of its own, so `VACUUM` fails and `LOCK` does not |
    /// | a batch that begins or ends a transaction, or `AND CHAIN` | is refused with 0A000. Send `BEGIN` and `COMMIT` by themselves |
    /// | two-phase commit | is refused under `exactly_once` and `read_only` |
    /// | `BEGIN` with an isolation level | runs at the stricter of that and the scope's |
    /// | a `SET` of one of the scope's settings | ends with its transaction |
    /// | a setting that the server refuses | fails each request, and not `get()` |
    /// | another `search_path` or role than the last borrower's | starts the statement cache afresh |
    /// | a pipeline of lone statements, under `exactly_once` | runs one after the other |
    ///
    /// # Errors
    /// Those of [`Pool::get`](crate::Pool::get), [`TimedOut`](crate::ErrorKind::TimedOut), or
    /// [`Statement`](crate::ErrorKind::Statement) if the commit table or a grant on it is missing.
    #[track_caller]
    pub fn get(&self) -> impl Future<Output = Result<Pooled<B>, Error>> + Send + use<B> {
        let limits = Limits {
            timeout: self.limits.timeout,
            ..Limits::default()
        };
        let (scope, call) = (self.clone(), Call::new("get", limits));
        async move {
            let context = scope.context();
            scope.lend(context.describe(call, None), call::get).await
        }
    }

    /// Lends `work` a connection as [`get`](Self::get) does, and runs it again after a failover, a
    /// serialization failure, a deadlock or a stale statement, as long as nothing of it was
    /// committed. So it should do nothing outside the database that must happen only once. Each run
    /// gets a clone of the closure, and `timeout` and `max_attempts` cover all of them.
    ///
    /// ```no_run
    /// # use mendpool::{PgConnection, deadpool_postgres::Client, tokio_postgres};
    /// # async fn place_order(_: &mut Client) -> Result<(), tokio_postgres::Error> { Ok(()) }
    /// # async fn example(db: mendpool::postgres::Scope) -> Result<(), Box<dyn std::error::Error>> {
    /// db.run(async |client: &mut PgConnection| Ok::<_, mendpool::Error>(place_order(client).await?))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// The last request that failed decides whether to run it again. It is not run again once a
    /// COPY has begun. With [`idempotent`](Self::idempotent), a lost connection is also repeated
    /// after a COPY or a commit.
    ///
    /// A transaction can count as a commit even if it has only read. A lone query counts if it
    /// takes a transaction id, or is sent with `batch_execute` or `simple_query`. A function's
    /// `NOTIFY` or write to a foreign table takes no id, so put such a call in a transaction.
    ///
    /// If the future is dropped, the running statement is cancelled and an open transaction rolled
    /// back. What has been sent may still commit.
    ///
    /// # Errors
    /// The closure's own error. If that is an [`Error`], its outcome speaks of the whole closure.
    ///
    /// Or an [`Error`] converted to its type: those of [`get`](Self::get), one from a step of the
    /// pool's such as a setting, or one for a transaction that was left open. If the closure would
    /// have been run again but had committed a part, the error says so, and its outcome is
    /// `Unknown`.
    #[track_caller]
    pub fn run<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&mut Pooled<B>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        self.lend(
            self.context().call("run", None),
            async move |context: &Context<'_, B>, connection: &mut Pooled<B>| {
                call::run(context, connection, work).await
            },
        )
    }

    fn lend<T, E, A>(&self, call: Call<'_>, attempt: A) -> impl Future<Output = Result<T, E>>
    where
        A: AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
        E: From<Error>,
    {
        let is_exactly_once = self.exactly_once;
        self.alone(
            call,
            async move |context: &Context<'_, B>, connection: &mut Pooled<B>| {
                if is_exactly_once {
                    exactly_once::begin(context, &connection.pg().session).await?;
                }
                attempt(context, connection).await
            },
        )
    }

    /// Makes a call whose attempts each have a connection to themselves.
    pub(super) fn alone<T, E, A>(
        &self,
        call: Call<'_>,
        attempt: A,
    ) -> impl Future<Output = Result<T, E>>
    where
        A: AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
        E: From<Error>,
    {
        let context = self.context();
        if self.reads.is_plain() {
            let attempt = async move |connection: &mut _| attempt(&context, connection).await;
            return Either::Left(self.pool.retry(call, attempt));
        }
        let unshared = async |_: &Context<'_, B>, _| Ok(None);
        Either::Right(Box::pin(self.reads.run(context, call, attempt, unshared)))
    }
}
