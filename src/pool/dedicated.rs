//! A connection beyond `max_size`, for a job that must not compete with the app.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::link::Needs;
use super::shared::Shared;
use super::{Pool, Pooled};
use crate::backend::Backend;
use crate::config::PoolConfig;
use crate::error::Error;
use crate::telemetry::Telemetry;

/// A pool of one that shares the app's backend, and so its credentials, hook and watchdog. It is
/// reset and closed with the app's pool. It neither resets that pool nor keeps it open.
pub(crate) struct Dedicated<B: Backend> {
    own: Pool<B>,
    parent: Arc<Shared<B>>,
}

impl<B: Backend> Dedicated<B> {
    /// Opens no connection yet. `job` is for the logs.
    pub(crate) fn new(pool: &Pool<B>, job: &str, needs: Needs) -> Result<Self, Error> {
        Handle::try_current().map_err(|_| {
            Error::config(format_args!("{job} must be started inside a tokio runtime"))
        })?;
        let parent = pool.shared();
        let config = PoolConfig {
            name: format!("{}/{job}", parent.config.name),
            max_size: 1,
            min_idle: 0,
            max_waiters: None,
            warn_held_after: None,
            ..PoolConfig::clone(&parent.config)
        };
        let (backend, era) = (parent.backend.clone(), parent.era.clone());
        let own = Shared::new(backend, config, Telemetry::default(), era, needs);
        let mut all = parent.dedicated.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&own));
        drop(all);
        // Asked after joining the list, so that a later close finds this connection there.
        if pool.is_closed() {
            return Err(Error::closed());
        }
        // The parent's reaper publishes the gauge.
        parent.update(|state| state.ensure_reaper());
        Ok(Self {
            own: Pool::owning(own),
            parent: parent.clone(),
        })
    }

    /// Runs `work` until the handle is dropped, or the app's pool is closed or dropped.
    pub(crate) fn spawn<F>(self, work: impl FnOnce(Self) -> F) -> AbortOnDropHandle<()>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (own, work) = (self.own.clone(), work(self));
        AbortOnDropHandle::new(tokio::spawn(async move {
            own.until_closed(work).await;
        }))
    }

    /// Runs `future`, unless the app's pool is closed first.
    pub(crate) async fn until_closed<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.own.until_closed(future).await
    }

    /// Resolves once the app's pool is closed, and its borrowers have returned or been cut off.
    pub(crate) async fn until_borrowers_end(&self) {
        self.parent.until_borrowers_end().await;
    }

    pub(crate) async fn get(&self, timeout: Duration) -> Result<Pooled<B>, Error> {
        self.own.get_timeout(timeout).await
    }

    /// The same, but after `patience` it also takes one of the app's: the server may have no room for
    /// another.
    pub(crate) async fn get_or_borrow(
        &self,
        patience: Duration,
        timeout: Duration,
    ) -> Result<Pooled<B>, Error> {
        let borrow = async {
            sleep(patience).await;
            self.parent.get(Duration::MAX, Location::caller()).await
        };
        tokio::select! {
            biased;
            own = self.get(timeout) => own,
            Ok(borrowed) = borrow => Ok(borrowed),
        }
    }

    /// Waits until a reset has ended `generation`, and returns the current one.
    pub(crate) async fn generation_after(&self, generation: u64) -> u64 {
        let own = self.own.shared();
        own.wait_until(|state| state.generation() != generation)
            .await;
        own.state.lock().generation()
    }

    /// That of the app's pool.
    pub(crate) fn last_reset(&self) -> Option<Instant> {
        self.parent.state.lock().last_reset
    }

    pub(crate) fn backend(&self) -> &B {
        self.own.backend()
    }

    /// The settings of the app's pool.
    pub(crate) fn config(&self) -> &PoolConfig {
        &self.parent.config
    }
}

impl<B: Backend> Clone for Dedicated<B> {
    fn clone(&self) -> Self {
        Self {
            own: self.own.clone(),
            parent: self.parent.clone(),
        }
    }
}
