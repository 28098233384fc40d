//! The statement methods and `transaction`, on each type that has them.

use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use super::terms::Scope;
use crate::error::Error;
use crate::pool::{Idempotent, Limits};
use crate::postgres::backend::{PgPool, Postgres};
use crate::postgres::call::{Context, Tx};

macro_rules! statements {
    ($($(#[$doc:meta])* $method:ident -> $output:ty;)*) => {
        impl PgPool {$(
            $(#[$doc])*
            ///
            /// The statement is cached, and repeated whenever it provably took no effect.
            /// If the future is dropped, the statement is cancelled, and may still take effect.
            ///
            /// # Errors
            /// Those of [`get`](Self::get); [`Statement`](crate::ErrorKind::Statement), with the
            /// driver's error as its source; [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown)
            /// if the reply was lost. [`Error::outcome`] says what became of the statement.
            #[track_caller]
            pub fn $method<'a>(
                &'a self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                Context::new(self, Limits::default()).statement(stringify!($method), sql, params)
            }
        )*}

        impl<'a> Idempotent<'a, Postgres> {$(
            #[doc = concat!("Like [`PgPool::", stringify!($method), "`], also in what cancelling it does.")]
            #[track_caller]
            pub fn $method(
                self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                Context::new(self.0, Limits::idempotent()).statement(stringify!($method), sql, params)
            }
        )*}

        impl Scope {$(
            #[doc = concat!("Like [`PgPool::", stringify!($method), "`], also in what cancelling it does, with this scope's options.")]
            #[track_caller]
            pub fn $method<'a>(
                &'a self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                self.statement(stringify!($method), sql, params)
            }
        )*}

        impl Tx<'_> {$(
            $(#[$doc])*
            ///
            /// The statement is cached. If the future is dropped, a statement that has been sent
            /// runs on, as a part of the transaction.
            ///
            /// # Errors
            /// [`Statement`](crate::ErrorKind::Statement), with the driver's error as its source.
            pub fn $method<'a>(
                &'a self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                self.traced(stringify!($method), sql, params)
            }
        )*}
    };
}

statements! {
    /// Runs a statement, and returns its rows.
    query -> Vec<Row>;
    /// Runs a statement that returns exactly one row. With any other count it fails, though it
    /// has run.
    query_one -> Row;
    /// Runs a statement that returns one row or none. With more it fails, though it has run.
    query_opt -> Option<Row>;
    /// Runs a statement, and returns the number of rows that it changed.
    execute -> u64;
}

impl PgPool {
    /// Runs `work` in a transaction: commits on `Ok`, rolls back on `Err`.
    ///
    /// It is run again after a failover before COMMIT, a serialization failure, a deadlock or a
    /// stale statement, so it should do nothing outside the database that must happen only once.
    /// Each run gets a clone of the closure: to count or collect across runs, borrow an atomic or
    /// a mutex.
    ///
    /// A closure that ignores a statement's error does not get `Ok`, and SQL that would end the
    /// transaction or begin another is refused. For both, use [`Tx::savepoint`].
    ///
    /// Dropping the future rolls the transaction back, unless COMMIT was already sent.
    ///
    /// ```no_run
    /// # async fn example(pool: mendpool::PgPool, from: i64, to: i64) -> Result<(), mendpool::Error> {
    /// pool.transaction(async |tx| {
    ///     tx.execute("UPDATE accounts SET balance = balance - 10 WHERE id = $1", &[&from]).await?;
    ///     tx.execute("UPDATE accounts SET balance = balance + 10 WHERE id = $1", &[&to]).await?;
    ///     Ok::<_, mendpool::Error>(())
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The closure's own error, after which nothing has been committed. Or an [`Error`] converted
    /// to its type: those of [`get`](Self::get); [`Statement`](crate::ErrorKind::Statement) if
    /// COMMIT failed or rolled back, or the connection was lost before it; [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if the reply to
    /// COMMIT was lost.
    #[track_caller]
    pub fn transaction<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        Context::new(self, Limits::default()).transaction(work)
    }
}

impl Idempotent<'_, Postgres> {
    /// Like [`PgPool::transaction`], also in what cancelling it does.
    #[track_caller]
    pub fn transaction<T, E, F>(self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        Context::new(self.0, Limits::idempotent()).transaction(work)
    }
}

impl Scope {
    /// Runs statements that are separated by semicolons, as one transaction. They are not cached.
    ///
    /// If the future is dropped, the batch is cancelled, and may still take effect.
    ///
    /// # Errors
    /// As for [`execute`](Self::execute). A batch also fails if it leaves a transaction open. Where
    /// the scope opens one, a batch that begins or ends a transaction is refused.
    #[track_caller]
    pub fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        self.statement("batch_execute", sql, &[])
    }
}

impl Tx<'_> {
    /// Runs statements that are separated by semicolons, and not cached. Its errors, and what
    /// cancelling it does, are as for [`execute`](Self::execute).
    pub fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        self.traced("batch_execute", sql, &[])
    }
}
