//! The engine. It knows no protocol.

pub(crate) mod backoff;
mod call;
mod check;
mod checkout;
mod close;
mod context;
mod dedicated;
mod dial;
mod disconnect;
mod entry;
mod get;
mod handle;
mod link;
mod observer;
mod pacer;
mod patience;
mod ready;
mod reaper;
mod retry;
mod run;
mod shared;
#[cfg(feature = "postgres")]
mod single_flight;
mod state;
mod trace;
mod writes;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::Either;
use scopeguard::ScopeGuard;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::backend::Backend;
use crate::config::PoolConfig;
use crate::error::Error;
use crate::status::Status;
use crate::telemetry::{Count, Telemetry};
use crate::verdict::reason;
pub(crate) use dedicated::Dedicated;
pub use handle::Pooled;
pub(crate) use link::Needs;
use link::Sink;
pub use run::Idempotent;
use shared::Shared;
#[cfg(feature = "postgres")]
pub(crate) use {
    call::{Call, Failure, Limits},
    checkout::Checkout,
    context::Dial,
    link::{Caller, Link},
    observer::{AttemptReport, Condition, Observer},
    patience::patiently,
    retry::Underway,
    single_flight::SingleFlight,
    state::Supply,
    trace::{CallSpan, Conclusion, Database, Trace},
    writes::Writes,
};

/// A pool of connections to one server. Clones share the same connections.
///
/// When the last clone is dropped, the pool's tasks end and its connections close: idle ones at
/// once, borrowed ones on return.
pub struct Pool<B: Backend>(Arc<Owner<B>>);

/// Handles and tasks share the state, but only clones of the pool keep it open.
type Owner<B> = ScopeGuard<Arc<Shared<B>>, fn(Arc<Shared<B>>)>;

impl<B: Backend> Pool<B> {
    /// Builds a pool. It does not wait for the server, and needs no runtime until it is used.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if a setting is out of range.
    pub fn with_backend(backend: B, config: PoolConfig) -> Result<Self, Error> {
        config.validate()?;
        let telemetry = Telemetry::labelled(&config, &backend.endpoint());
        let (backend, era) = (Arc::new(backend), Arc::default());
        let shared = Shared::new(backend, config, telemetry, era, Needs::Nothing);
        if Handle::try_current().is_ok() {
            shared.update(|state| state.ensure_reaper());
        }
        Ok(Self::owning(shared))
    }

    fn owning(shared: Arc<Shared<B>>) -> Self {
        let owner: Owner<B> = scopeguard::guard(shared, |shared| shared.begin_close());
        Self(Arc::new(owner))
    }

    /// Borrows a connection, waiting in turn for up to `acquire_timeout`.
    ///
    /// Cancelling it gives up the place in the queue and nothing else: a connection that is being
    /// opened or checked for it goes to the next caller.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) or [`Unreachable`](crate::ErrorKind::Unreachable) at the
    /// deadline; [`LoginRefused`](crate::ErrorKind::LoginRefused) or
    /// [`Closed`](crate::ErrorKind::Closed) at once, and so is `Busy` past `max_waiters`.
    /// In overload, `Busy` also comes shortly before a timeout that the app has put round the call.
    #[track_caller]
    pub fn get(&self) -> impl Future<Output = Result<Pooled<B>, Error>> + Send {
        self.get_timeout(self.config().acquire_timeout)
    }

    /// Like [`get`](Self::get), also in its errors and what cancelling it does, with a deadline
    /// of its own.
    #[track_caller]
    pub fn get_timeout(
        &self,
        timeout: Duration,
    ) -> impl Future<Output = Result<Pooled<B>, Error>> + Send {
        self.shared().get(timeout, Location::caller())
    }

    /// Waits until the pool has a working connection, and `min_idle` of them, for up to
    /// `acquire_timeout`. It opens what is missing. Borrowed connections count.
    ///
    /// It borrows nothing and does not queue, so `max_waiters` does not apply. Cancelling it gives
    /// up the wait and nothing else: connections are still opened and checked.
    ///
    /// ```no_run
    /// # async fn start(pool: mendpool::Pool<impl mendpool::Backend>) -> Result<(), mendpool::Error> {
    /// pool.wait_until_ready().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub async fn wait_until_ready(&self) -> Result<(), Error> {
        self.shared().wait_until_ready().await
    }

    /// The pool's figures, as they are right now.
    pub fn status(&self) -> Status {
        self.shared().status()
    }

    /// An answer for a readiness check, the same as [`Status::up`]. It sends nothing, so it does
    /// not wake a paused database. For the same reason a pool that has not connected yet is ready,
    /// and so is one whose last failed attempt is about 10 s old. To check the connection string at
    /// start-up, call [`wait_until_ready`](Self::wait_until_ready).
    pub fn is_ready(&self) -> bool {
        self.shared().state.lock().is_up(Instant::now())
    }

    /// Replaces every connection: idle ones now, and borrowed ones when they are returned. A
    /// listener or a lock keeps its own, unless new ones reach another server.
    ///
    /// On PostgreSQL the pool also forgets the promotions and refusals that it has seen, and asks
    /// every host again. Call it after a restore from a backup.
    pub fn reset(&self) {
        self.shared().era.fetch_add(1, Relaxed);
        self.shared()
            .update(|state| state.reset(reason::MANUAL, Instant::now()));
    }

    /// Changes `max_size`. Surplus connections are closed now if idle, else on return.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the size is out of range, or below
    /// `min_idle`.
    pub fn resize(&self, max_size: usize) -> Result<(), Error> {
        self.config().validate_size(max_size)?;
        self.shared()
            .update(|state| state.resize(max_size, Instant::now()));
        Ok(())
    }

    /// Closes the pool, for every clone. Waiters fail at once, and borrowers get `close_timeout` to
    /// finish.
    ///
    /// On PostgreSQL their statements are then cancelled and their connections cut, which takes at
    /// most twice `check_timeout`. A commit that waits for a synchronous standby is left to wait,
    /// and its outcome is unknown. Listeners end, and advisory locks are freed last.
    ///
    /// If it is cancelled the pool stays closed, and borrowed connections close on return.
    pub async fn close(&self) {
        self.shared().close().await;
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.shared().state.lock().is_closed()
    }

    /// Runs `future`, unless the pool is closed first.
    pub(crate) async fn until_closed<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.shared().until_closed(future).await
    }

    /// Borrows a connection for a call's shortcut, unless the call is served `elsewhere` first.
    pub(crate) async fn get_unless<T>(
        &self,
        checkout: checkout::Checkout,
        limit: Duration,
        elsewhere: impl Future<Output = T>,
    ) -> Result<Either<Pooled<B>, T>, Error> {
        self.shared().enter(checkout, limit, elsewhere).await
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Notes that this is a pool of replicas, which is not expected to take writes.
    pub(crate) fn expect_no_writes(&self) {
        self.shared().note(writes::Writes::NotExpected);
    }

    pub(crate) fn supply(&self, checkout: &checkout::Checkout) -> state::Supply {
        self.shared().state.lock().supply(checkout)
    }

    pub(crate) fn count(&self, count: Count) {
        self.shared().telemetry.count(count);
    }

    pub(crate) fn backend(&self) -> &B {
        &self.shared().backend
    }

    pub(crate) fn config(&self) -> &PoolConfig {
        &self.shared().config
    }

    fn shared(&self) -> &Arc<Shared<B>> {
        &self.0
    }
}

impl<B: Backend> Clone for Pool<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Backend> fmt::Debug for Pool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.config().name)
            .field("endpoint", &self.backend().endpoint())
            .field("status", &self.status())
            .finish()
    }
}
