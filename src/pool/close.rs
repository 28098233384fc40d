//! Closing a pool.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::shared::Shared;
use super::state::State;
use crate::backend::Backend;
use crate::shield::warn;

impl<B: Backend> Shared<B> {
    pub(super) fn begin_close(self: &Arc<Self>) {
        self.update(|state| state.close(Instant::now()));
        self.telemetry.leave();
        for dedicated in self.dedicated() {
            dedicated.begin_close();
        }
    }

    pub(super) async fn close(self: &Arc<Self>) {
        self.begin_close();
        let dedicated = self.dedicated();
        let deadline = Instant::now() + self.config.close_timeout;
        self.drain(deadline).await;
        // A lock is held until now, and still needs time to unlock.
        let deadline = deadline.max(Instant::now() + self.config.check_timeout * 2);
        join_all(dedicated.iter().map(|own| own.drain(deadline))).await;
    }

    /// Resolves once the pool is closed, and no borrower can send anything more.
    pub(super) async fn until_borrowers_end(&self) {
        let drained = self.wait_until(State::is_drained);
        self.evicted.run_until_cancelled(drained).await;
    }

    /// Runs `future`, unless the pool is closed first.
    pub(super) async fn until_closed<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.wait_until(State::is_closed) => None,
            output = future => Some(output),
        }
    }

    async fn drain(&self, deadline: Instant) {
        let drained = self.wait_until(State::is_drained);
        if timeout_at(deadline, drained).await.is_ok() {
            return;
        }
        let (pool, borrowed) = (self.config.name.as_str(), self.status().size);
        if borrowed > 0 {
            warn!(pool, borrowed, "closing with connections still borrowed");
        }
        let observers = self.state.lock().observers();
        let evictions = join_all(observers.iter().map(|observer| observer.evict()));
        let _ = timeout(self.config.check_timeout * 2, evictions).await;
        self.evicted.cancel();
    }

    pub(super) async fn wait_until(&self, condition: impl Fn(&State<B::Connection>) -> bool) {
        loop {
            let woken = self.woken.notified();
            if condition(&self.state.lock()) {
                return;
            }
            woken.await;
        }
    }
}
