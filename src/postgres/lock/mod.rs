//! An advisory lock that says when it is lost.

mod claim;
mod lease;
mod waiters;

use std::fmt;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use crate::error::Error;
use crate::pool::patiently;
use crate::postgres::backend::PgPool;
use lease::Lease;
use waiters::{Waiters, Won};

/// A session-level advisory lock, held until it is dropped, released or [lost](Self::lost). See
/// [`PgPool::advisory_lock`](crate::Pool::advisory_lock).
///
/// The holder sends a request every 2 s, and gives up 12 s after sending the last one that was
/// answered. The server frees the lock once the session has sent nothing for 20 s, and the holder's
/// pool may free it a moment after `lost()`. So stop leading at once.
///
/// The server's limit is `idle_session_timeout`. PostgreSQL 13 has none, so there holders and
/// waiters rest in an empty transaction, with no snapshot, under
/// `idle_in_transaction_session_timeout`. The session also sets `tcp_keepalives_idle` and
/// `tcp_user_timeout` to 20 s, so that the server's values cannot end it sooner.
///
/// # Two holders can overlap
///
/// **It elects a leader, and does not guard writes.** A statement that the former leader has sent
/// may commit after `lost()`, and another may hold the lock before this one has heard.
///
/// | Event | The overlap lasts |
/// |---|---|
/// | The holder's backend is terminated, or a proxy closes the server's side | until the holder hears of it: at once, or within 12 s on a silent link |
/// | A promotion or a restart, since locks are neither replicated nor stored | the same. If the old server stays writable, until the pool has logged in to the new one, which it tries every 10 to 12 s |
/// | The holder's process is frozen for 20 s, or its task does not yield | until it next polls `lost()` |
/// | The address is pointed at another cluster, and the old one stays writable | up to 40 s, or until the pool is reset |
///
/// To guard writes, call `pg_advisory_xact_lock` first in their transaction, at READ COMMITTED.
/// That lock ends with the writes, and works behind any pooler. Both kinds share one space of keys,
/// so give it another key than the leader's.
#[must_use = "the lock is released when this is dropped"]
pub struct AdvisoryLock {
    key: i64,
    lease: Arc<Lease>,
    /// Renews the lease, and unlocks when that is over.
    keeper: JoinHandle<Result<(), Error>>,
    /// Keeps a pool open that was built only for this.
    pool: PgPool,
}

impl PgPool {
    /// Waits until it holds the lock `key`, the one that `pg_advisory_lock(key)` takes. Once it has
    /// reached the server it waits without a limit, through outages too.
    ///
    /// ```no_run
    /// # async fn lead() {}
    /// # async fn example(pool: mendpool::PgPool) -> Result<(), mendpool::Error> {
    /// loop {
    ///     let lock = pool.advisory_lock(7).await?;
    ///     tokio::select! {
    ///         biased;
    ///         () = lock.lost() => println!("no longer the leader"),
    ///         () = lead() => return lock.release().await,
    ///     }
    /// }
    /// # }
    /// ```
    ///
    /// Each holder has [a connection of its own](crate::postgres::Listener#its-connection) to the
    /// writable server. The pool's waiters take turns on one more, so locks that are asked for
    /// together are won one after another. They poll at least twice a second, and pools are served
    /// in no order, since a backend that blocked would hold back vacuum.
    ///
    /// Cancelling it leaves nothing held.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) behind a pooler in transaction mode;
    /// [`Statement`](crate::ErrorKind::Statement) if the server refuses; and those of
    /// [`get`](Self::get).
    pub async fn advisory_lock(&self, key: i64) -> Result<AdvisoryLock, Error> {
        let (pool, waiters) = (self.clone(), Waiters::of(self));
        self.contend(async move { Ok(pool.keep(waiters.win(&pool, key).await?)) })
            .await
    }

    /// Like [`advisory_lock`](Self::advisory_lock), also in its errors and what cancelling it does,
    /// but `None` if the lock has a holder. It opens a connection, unless the pool has waiters.
    pub async fn try_advisory_lock(&self, key: i64) -> Result<Option<AdvisoryLock>, Error> {
        let (pool, waiters) = (self.clone(), Waiters::of(self));
        let attempt =
            async move { Ok((waiters.try_once(&pool, key).await?).map(|won| pool.keep(won))) };
        self.contend(attempt).await
    }

    /// In a task, so that a caller who stops polling does not hold up the other waiters.
    async fn contend<T: Send + 'static>(
        &self,
        attempt: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::config("lock must be started inside a tokio runtime"))?;
        let task = self.until_closed(AbortOnDropHandle::new(runtime.spawn(attempt)));
        (task.await.ok_or_else(Error::closed)?).map_err(|_| Error::no_runtime())?
    }

    fn keep(&self, (dedicated, claim): Won) -> AdvisoryLock {
        AdvisoryLock {
            key: claim.key,
            lease: claim.lease.clone(),
            keeper: tokio::spawn(claim.keep(dedicated)),
            pool: self.clone(),
        }
    }
}

impl AdvisoryLock {
    /// Resolves once the lock is no longer held, or may not be: its session has ended, its server
    /// has turned read-only or another has taken its place, the server has not answered for
    /// 12 s, or the pool is closed. The lock is never taken again, so from then on this resolves
    /// at once. A reset of the pool leaves it held, unless new connections reach another server.
    ///
    /// When the pool is closed, the server frees the lock only after the pool's borrowers have
    /// ended, or on [`release`](Self::release).
    ///
    /// Cancelling it does nothing. The lock is kept up whether or not anyone waits here.
    pub async fn lost(&self) {
        self.lease.ended().await;
    }

    /// Releases the lock, and waits for the server to say so. Dropping it releases without waiting,
    /// and so does cancelling this.
    ///
    /// # Errors
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if the server has not said so within
    /// `check_timeout`, as when the lock was lost with its connection. If the server still has the
    /// lock, it frees it within 20 s.
    pub async fn release(mut self) -> Result<(), Error> {
        self.lease.give_up();
        self.lease.released.cancel();
        Handle::try_current().map_err(|_| Error::no_runtime())?;
        let unlocked = patiently(self.pool.config().check_timeout, &mut self.keeper).await;
        (unlocked.and_then(Result::ok)).unwrap_or_else(|| Err(claim::unconfirmed()))
    }
}

impl Drop for AdvisoryLock {
    fn drop(&mut self) {
        if self.pool.is_closed() {
            self.lease.end_with_pool();
        }
        self.lease.give_up();
    }
}

impl fmt::Debug for AdvisoryLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdvisoryLock")
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}
