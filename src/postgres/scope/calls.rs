//! A scope's own statements and transactions.

use futures_util::future::Either;

use super::terms::Scope;
use crate::error::Error;
use crate::pool::Failure;
use crate::postgres::backend::PgConnection;
use crate::postgres::call::{self, Context, Output, Params, Tx};
use crate::postgres::{exactly_once, shared};

impl Scope {
    /// Runs `work` in a transaction: commits on `Ok`, rolls back on `Err`.
    ///
    /// It is run again whenever it provably took no effect, as in [`PgPool::transaction`](crate::PgPool::transaction), so it
    /// should do nothing outside the database that must happen only once.
    ///
    /// Dropping the future rolls the transaction back, unless COMMIT was already sent.
    ///
    /// ```no_run
    /// # async fn example(db: mendpool::postgres::Scope, item: i64) -> Result<(), mendpool::Error> {
    /// db.transaction(async |tx| {
    ///     tx.execute("UPDATE stock SET held = held + 1 WHERE id = $1", &[&item]).await?;
    ///     tx.execute("INSERT INTO holds (item) VALUES ($1)", &[&item]).await
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`PgPool::transaction`](crate::PgPool::transaction), and [`TimedOut`](crate::ErrorKind::TimedOut).
    #[track_caller]
    pub fn transaction<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        let is_marked = self.is_marked();
        let attempt = async move |context: &Context<'_>, connection: &mut PgConnection| {
            if is_marked {
                exactly_once::begin(context, &connection.pg().session).await?;
            }
            call::transaction(context, connection, work).await
        };
        self.alone(self.context().call("transaction", None), attempt)
    }

    #[track_caller]
    pub(super) fn statement<'a, T: Output>(
        &'a self,
        method: &'static str,
        sql: &'a str,
        params: Params<'a>,
    ) -> impl Future<Output = Result<T, Error>> {
        let (context, is_shared) = (self.context(), self.shared);
        let call = context.call(method, Some(sql));
        if self.reads.is_plain() && !is_shared {
            let is_marked = self.is_marked();
            return Either::Left(
                self.pool
                    .retry(call, async move |connection| match is_marked {
                        true => Box::pin(marked_statement(&context, connection, sql, params)).await,
                        false => call::statement(&context, connection, sql, params).await,
                    }),
            );
        }
        Either::Right(Box::pin(self.reads.run(
            context,
            call,
            async move |context, connection| {
                call::statement(context, connection, sql, params).await
            },
            async move |context, checkout| match is_shared {
                true => shared::attempt(context, checkout, sql, params).await,
                false => Ok(None),
            },
        )))
    }

    fn is_marked(&self) -> bool {
        self.exactly_once && !self.terms.read_only
    }
}

/// As a transaction, so that it is rolled back if it returns the wrong number of rows.
async fn marked_statement<T: Output>(
    context: &Context<'_>,
    connection: &mut PgConnection,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Failure<Error>> {
    exactly_once::begin(context, &connection.pg().session).await?;
    call::transaction(context, connection, async |tx| tx.run(sql, params).await).await
}
