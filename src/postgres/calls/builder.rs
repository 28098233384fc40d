//! Transactions on the pool itself, whose closures get deadpool's own type.

use deadpool_postgres::Transaction;
use tokio_postgres::IsolationLevel;

use super::terms::Terms;
use crate::error::Error;
use crate::pool::Idempotent;
use crate::postgres::backend::{PgPool, Postgres};

impl PgPool {
    /// Runs `work` in a transaction: commits on `Ok`, rolls back on `Err`.
    ///
    /// It is run again after a failover before COMMIT, a serialization failure, a deadlock or a
    /// stale statement, so it should do nothing outside the database that must happen only once.
    /// Each run gets a clone of the closure: to count or collect across runs, borrow an atomic or
    /// a mutex.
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
    /// COMMIT failed or rolled back, the connection was lost before it, or the closure failed after
    /// a commit of its own; [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if the reply to
    /// COMMIT was lost.
    #[track_caller]
    pub fn transaction<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Transaction<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        self.build_transaction().run(work)
    }

    /// Starts on a [`transaction`](Self::transaction) with options.
    pub fn build_transaction(&self) -> TransactionBuilder<'_> {
        TransactionBuilder(Terms::of(self))
    }
}

impl<'a> Idempotent<'a, Postgres> {
    /// Like [`PgPool::transaction`], also in what cancelling it does.
    #[track_caller]
    pub fn transaction<T, E, F>(self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Transaction<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        self.build_transaction().run(work)
    }

    /// Like [`PgPool::build_transaction`].
    pub fn build_transaction(self) -> TransactionBuilder<'a> {
        TransactionBuilder(Terms::of_idempotent(self))
    }
}

/// The options of a transaction. See [`PgPool::build_transaction`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TransactionBuilder<'a>(Terms<'a>);

impl TransactionBuilder<'_> {
    /// Sets the isolation level. Default: the server's.
    pub fn isolation_level(mut self, level: IsolationLevel) -> Self {
        self.0.options.isolation_level = Some(level);
        self
    }

    /// Makes the transaction `READ ONLY`. `false` leaves the server's default in force, since that
    /// may be what fences off a former primary.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.0.options.read_only = read_only;
        self
    }

    /// Runs the transaction, like [`PgPool::transaction`], also in what cancelling it does.
    #[track_caller]
    pub fn run<T, E, F>(mut self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Transaction<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        self.0.options.lenient = true;
        self.0.transaction(async move |tx| work(tx).await)
    }
}
