//! The transaction that a scope's closure gets.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use deadpool_postgres::Transaction;
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::sleep;
use tokio_postgres::Statement;
use tokio_postgres::types::Type;

use super::runner::{Output, Params, Runner};
use crate::error::{Error, ErrorKind, FinalOutcome, Outcome};
use crate::pool::{CallSpan, Conclusion};
use crate::postgres::connection::Session;
use crate::postgres::error::{FINAL_OUTCOME, is_wrong_row_count};
use crate::postgres::protocol::Marker;

/// Markers wait behind a COPY or a long reply, and each poll would add two.
const MOST_MARKERS: usize = 4096;

/// Statements share it until they are sent, and a savepoint has it alone, so that it undoes nothing
/// but its own work.
type Level = Arc<RwLock<()>>;

/// An open transaction. See [`Scope::transaction`](crate::postgres::Scope::transaction).
///
/// Its methods take SQL text, and cache it. A statement that fails is [`Outcome::NotApplied`]. One
/// that returns the wrong number of rows has run, so it is that only once it has been rolled back.
///
/// It derefs to deadpool's [`Transaction`], for COPY, portals and streams. Pass `tx` for a
/// `&Transaction`, and `&**tx` for a `&impl GenericClient`. To run a [`Statement`] of your own, use
/// `tx.client()`.
pub struct Tx<'a> {
    transaction: Transaction<'a>,
    session: &'a Session,
    namespace: Option<u64>,
    /// That of the innermost savepoint whose closure is being polled. Each is made when first used.
    level: Mutex<Option<Level>>,
    unfinished_savepoints: AtomicUsize,
}

impl<'a> Tx<'a> {
    pub(super) fn new(
        transaction: Transaction<'a>,
        session: &'a Session,
        namespace: Option<u64>,
    ) -> Self {
        Self {
            transaction,
            session,
            namespace,
            level: Mutex::default(),
            unfinished_savepoints: AtomicUsize::new(0),
        }
    }

    /// Runs `work` in a savepoint: keeps what it did on `Ok`, and undoes just that on `Err`, after
    /// which the transaction can go on. If it has undone a deadlock or a serialization failure and
    /// the transaction's closure then fails, the whole transaction is run again.
    ///
    /// Savepoints nest. Other savepoints and statements of this `Tx` wait until it has ended, and
    /// fail if that takes `acquire_timeout`. Calls on the underlying [`Transaction`] cannot wait,
    /// so if the savepoint undoes one from outside its closure, the whole transaction fails.
    ///
    /// If the future is dropped, the whole transaction fails when its closure returns.
    ///
    /// # Errors
    /// The closure's own error. Or an [`Error`] converted to its type, if the transaction has
    /// failed, or if the closure ignored a statement's error, in which case its work is undone too.
    pub async fn savepoint<T, E, F>(&self, work: F) -> Result<T, E>
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E>,
        E: From<Error>,
    {
        let _alone = self.wait_for_turn(self.level().write_owned()).await?;
        self.unfinished_savepoints.fetch_add(1, Relaxed);
        self.one_level_down(pin!(self.run_savepoint(work))).await
    }

    async fn run_savepoint<T, E: From<Error>>(
        &self,
        work: impl AsyncFnOnce(&Tx<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let finish = || _ = self.unfinished_savepoints.fetch_sub(1, Relaxed);
        let end = || {
            self.announce(Marker::SavepointEnds);
            finish();
        };
        self.announce(Marker::SavepointBegins);
        let begun = self.send::<()>("SAVEPOINT mendpool", &[], || ()).await;
        begun.inspect_err(|_| end())?;
        let rolled_back = FinalOutcome::default();
        let error = match FINAL_OUTCOME.scope(rolled_back.clone(), work(self)).await {
            Ok(output) => match self.send("RELEASE mendpool", &[], || ()).await {
                Ok(()) => {
                    end();
                    return Ok(output);
                }
                Err(error) => (error.within(ErrorKind::Statement, "the savepoint failed")).into(),
            },
            Err(own) => own,
        };
        let undo = "ROLLBACK TO mendpool; RELEASE mendpool";
        self.announce(Marker::SavepointIsUndone);
        if self.send::<()>(undo, &[], || ()).await.is_ok() {
            finish();
        }
        // Had that failed, the whole transaction would.
        let _ = rolled_back.set(Outcome::NotApplied);
        Err(error)
    }

    /// Like deadpool's, but a scope gets statements of its own for settings such as `search_path`.
    /// Cancelling it caches nothing.
    ///
    /// # Errors
    /// The driver's.
    pub async fn prepare_cached(&self, sql: &str) -> Result<Statement, tokio_postgres::Error> {
        self.prepare_typed_cached(sql, &[]).await
    }

    /// Like [`prepare_cached`](Self::prepare_cached), also in its errors and what cancelling it
    /// does, with the types of the parameters.
    pub async fn prepare_typed_cached(
        &self,
        sql: &str,
        types: &[Type],
    ) -> Result<Statement, tokio_postgres::Error> {
        let sql = self.runner().cache_key(sql);
        self.transaction.prepare_typed_cached(&sql, types).await
    }

    pub(crate) async fn traced<T: Output>(
        &self,
        method: &str,
        sql: &str,
        params: Params<'_>,
    ) -> Result<T, Error> {
        let span = CallSpan::new(self.session.config(), method, Some((self.session, sql)));
        let mut conclusion = span.map(|span| {
            let record = move |conclusion| span.record_end(Some(self.session), &conclusion);
            scopeguard::guard(Conclusion::Cancelled, record)
        });
        let result = self.run(sql, params).await;
        if let Some(conclusion) = conclusion.as_deref_mut() {
            *conclusion =
                (result.as_ref().err().cloned()).map_or(Conclusion::Succeeded, Conclusion::Failed);
        }
        result
    }

    pub(crate) async fn run<T: Output>(&self, sql: &str, params: Params<'_>) -> Result<T, Error> {
        let mut turn = Some(self.wait_for_turn(self.level().read_owned()).await?);
        self.send(sql, params, || drop(turn.take())).await
    }

    pub(super) fn has_dropped_savepoint(&self) -> bool {
        self.unfinished_savepoints.load(Relaxed) > 0
    }

    pub(super) fn into_inner(self) -> Transaction<'a> {
        self.transaction
    }

    /// Whoever has the turn may be a future that nobody polls until this one has ended.
    async fn wait_for_turn<G>(&self, turn: impl Future<Output = G>) -> Result<G, Error> {
        const STUCK: &str = "a savepoint and other work of its transaction waited for each other \
            for longer than acquire_timeout";
        // The timer is made only if there is a wait.
        let limit = async { Box::pin(sleep(self.session.config().acquire_timeout)).await };
        tokio::select! {
            biased;
            turn = turn => Ok(turn),
            () = limit => Err(self.with_outcome(Error::new(ErrorKind::Statement, STUCK))),
        }
    }

    async fn send<T: Output>(
        &self,
        sql: &str,
        params: Params<'_>,
        once_sent: impl FnMut(),
    ) -> Result<T, Error> {
        let result = self.runner().run(sql, params, once_sent).await;
        result.map_err(|error| match is_wrong_row_count(&error) {
            true => error.until(FINAL_OUTCOME.try_with(Clone::clone).ok()),
            false => self.with_outcome(error),
        })
    }

    fn with_outcome(&self, error: Error) -> Error {
        error.with_outcome(
            match self.session.wire_report().outcomes.may_have_committed() {
                true => Outcome::Unknown,
                false => Outcome::NotApplied,
            },
        )
    }

    fn announce(&self, marker: Marker) {
        self.session.announce(self.transaction.client(), marker);
    }

    fn runner(&self) -> Runner<'_> {
        Runner {
            client: self.transaction.client(),
            cache: Some(&self.transaction.statement_cache),
            session: self.session,
            namespace: self.namespace,
        }
    }

    fn level(&self) -> Level {
        self.level.lock().get_or_insert_default().clone()
    }

    /// The level changes for each poll, so a closure may as well use the `Tx` that it captured.
    /// Markers tell the machine which requests come from within, whichever method made them.
    async fn one_level_down<F: Future>(&self, mut work: Pin<&mut F>) -> F::Output {
        let mut other = None;
        poll_fn(|cx| {
            let is_announced = self.session.unanswered_markers() < MOST_MARKERS;
            let mut cross = |marker| {
                std::mem::swap(&mut other, &mut self.level.lock());
                if is_announced {
                    self.announce(marker);
                }
            };
            cross(Marker::Enter);
            let polled = work.as_mut().poll(cx);
            cross(Marker::Leave);
            polled
        })
        .await
    }
}

impl<'a> Deref for Tx<'a> {
    type Target = Transaction<'a>;

    fn deref(&self) -> &Transaction<'a> {
        &self.transaction
    }
}

impl fmt::Debug for Tx<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}
