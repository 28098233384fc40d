//! Lending a connection under a scope's terms.

use futures_util::future::Either;

use super::terms::Scope;
use crate::error::Error;
use crate::pool::{Call, Failure, Limits, Pooled};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::{self, Context};
use crate::postgres::exactly_once;

impl<B: PgBackend> Scope<B> {
    /// Borrows a connection on which this scope's terms hold, for whatever runs on it: lone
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
    /// Under [`exactly_once`](Self::exactly_once), a lone write or a `COMMIT` whose reply is lost
    /// returns `Ok` if it was stored. Otherwise it fails with 40001, as does a statement that is cut
    /// before any `COMMIT`. After either, the client is closed.
    ///
    /// [`timeout`](Self::timeout) limits the wait for the connection, and each settling.
    /// [`shared`](Self::shared) only makes it read-only, and [`idempotent`](Self::idempotent) and
    /// [`max_attempts`](Self::max_attempts) do not apply.
    ///
    /// Cancelling it gives up the place in the queue, or returns the connection that was being set up.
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

    /// Lends `work` a connection as [`get`](Self::get) does, and runs it again whenever it fails for
    /// a passing cause with nothing committed: after a failover, a serialization failure, a deadlock
    /// or a stale statement. So it should do nothing outside the database that must happen only once.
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
    /// If the future is dropped, the running statement is cancelled and an open transaction rolled
    /// back. What has been sent may still commit.
    ///
    /// # Errors
    /// The closure's own error. Or an [`Error`] converted to its type: those of [`get`](Self::get),
    /// or one that says why the work was not run again, such as that it had committed a part. It also
    /// fails if the closure leaves a transaction open.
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
