//! Transactions.

use deadpool_postgres::{Client, Transaction};
use tokio_postgres::IsolationLevel;

use super::failure::failure;
use crate::error::{Error, Outcome};
use crate::pool::{Call, Failure, Idempotent, Pooled};
use crate::postgres::backend::Postgres;
use crate::postgres::meaning::Work;
use crate::postgres::pool::PgPool;
use crate::postgres::session::Session;
use crate::postgres::wire::Fate;
use crate::verdict::Effect;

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
        TransactionBuilder {
            pool: self,
            isolation_level: None,
            read_only: false,
            idempotent: false,
        }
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
        TransactionBuilder {
            idempotent: true,
            ..self.0.build_transaction()
        }
    }
}

/// The options of a transaction. See [`PgPool::build_transaction`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TransactionBuilder<'a> {
    pool: &'a PgPool,
    isolation_level: Option<IsolationLevel>,
    read_only: bool,
    idempotent: bool,
}

impl TransactionBuilder<'_> {
    /// Sets the isolation level. Default: the server's.
    pub fn isolation_level(mut self, level: IsolationLevel) -> Self {
        self.isolation_level = Some(level);
        self
    }

    /// Makes the transaction `READ ONLY`. `false` leaves the server's default in force, since that
    /// may be what fences off a former primary.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// Runs the transaction, like [`PgPool::transaction`], also in what cancelling it does.
    #[track_caller]
    pub fn run<T, E, F>(self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Transaction<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        let call = Call::new("transaction", self.idempotent);
        self.pool.retry(call, async move |connection| {
            self.attempt(connection, work).await
        })
    }

    async fn attempt<T, E: From<Error>>(
        self,
        connection: &mut Pooled<Postgres>,
        work: impl AsyncFnOnce(&Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, Failure<E>> {
        let member = connection.member().clone();
        let session = &*member.session;
        let transaction = match self.begin(connection).await {
            Ok(transaction) => transaction,
            Err(error) => {
                return Err(fail(session, "cannot begin a transaction", Some(error)).await);
            }
        };
        let output = match work(&transaction).await {
            Ok(output) => output,
            Err(own) => {
                let failure = fail(session, "transaction failed", None).await;
                // The closure's error could not tell of a commit, nor why its connection ended.
                let tells_all = failure.error.outcome() == Outcome::NotApplied
                    && failure.verdict.effect != Effect::NotRun;
                let own = Some(own).filter(|_| tells_all);
                return Err(Failure { own, ..failure });
            }
        };
        // What a replaced primary commits is lost. A pooler may have left it since the login.
        let server = session.server();
        if !server.shares_backend() && member.watchdog.dialer.is_superseded(server) {
            session.abort("another server has been promoted");
        }
        let mut cause = None;
        if session.may_commit().await {
            // The wire decides. The driver takes a COMMIT that is answered with ROLLBACK for a
            // success, and one that is acknowledged just before a FATAL for a failure.
            cause = transaction.commit().await.err();
            if session.has_committed_all() {
                return Ok(output);
            }
        }
        let context = if cause.is_some() {
            "cannot commit"
        } else {
            "the transaction was rolled back"
        };
        Err(fail(session, context, cause).await)
    }

    async fn begin(self, client: &mut Client) -> Result<Transaction<'_>, tokio_postgres::Error> {
        let mut builder = client.build_transaction();
        if let Some(level) = self.isolation_level {
            builder = builder.isolation_level(level);
        }
        if self.read_only {
            builder = builder.read_only(true);
        }
        builder.start().await
    }
}

/// `context` is for a transaction that the closure has left to the pool to commit.
async fn fail<E>(
    session: &Session,
    context: &str,
    cause: Option<tokio_postgres::Error>,
) -> Failure<E> {
    let account = Box::pin(session.account(Work::Several)).await;
    let context = match account.fates.first_commit_or_rollback {
        _ if account.decision.outcome == Outcome::NotApplied => context,
        Some(Fate::Committed) => "the closure committed a part of its work, and the rest failed",
        Some(_) => "the transaction was rolled back, but what ran after that may be committed",
        None if cause.is_some() => context,
        None => "the transaction failed, and may have committed a part of its work",
    };
    failure(account, context, cause)
}
