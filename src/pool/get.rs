//! Waiting for a connection.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::futures::Notified;
use tokio::time::{Instant, sleep_until};

use super::handle::Pooled;
use super::link::Caller;
use super::shared::Shared;
use super::state::{Arrival, Entrance};
use crate::backend::Backend;
use crate::config::MAX_DURATION;
use crate::error::Error;
use crate::telemetry::{Count, Timing};

impl<B: Backend> Shared<B> {
    pub(super) fn get(
        self: &Arc<Self>,
        limit: Duration,
        caller: Caller,
    ) -> impl Future<Output = Result<Pooled<B>, Error>> + Send {
        self.enter(limit, caller, Entrance::First)
    }

    pub(super) async fn enter(
        self: &Arc<Self>,
        limit: Duration,
        caller: Caller,
        entrance: Entrance,
    ) -> Result<Pooled<B>, Error> {
        // A caller who never has to wait must still let the pool's tasks run.
        tokio::task::coop::consume_budget().await;
        let arrived = Instant::now();
        let woken = self.woken.notified();
        let refusals = match self.update(|state| state.arrive(caller, entrance, arrived)) {
            Arrival::Served(entry) => {
                self.telemetry.time(Timing::Acquire, Duration::ZERO);
                return Ok(Pooled::new(self.clone(), entry, caller, arrived));
            }
            Arrival::TurnedAway(error) => {
                self.telemetry.count(Count::AcquireRejection);
                return Err(error);
            }
            Arrival::Closed => return Err(Error::closed()),
            Arrival::Queued { refusals } => refusals,
        };
        let mut waiter = Waiter {
            shared: self,
            caller,
            refusals,
            arrived,
            served_at: None,
        };
        waiter.wait(limit.min(MAX_DURATION), woken).await
    }
}

/// Counts as waiting until it is served or dropped.
struct Waiter<'a, B: Backend> {
    shared: &'a Arc<Shared<B>>,
    caller: Caller,
    refusals: u64,
    arrived: Instant,
    served_at: Option<Instant>,
}

impl<'a, B: Backend> Waiter<'a, B> {
    async fn wait(&mut self, limit: Duration, woken: Notified<'a>) -> Result<Pooled<B>, Error> {
        if Handle::try_current().is_err() {
            return Err(Error::no_runtime());
        }
        let shared = self.shared;
        let mut turn = pin!(shared.queue.remove());
        let mut woken = pin!(woken);
        let mut deadline = pin!(sleep_until(self.arrived + limit));
        loop {
            tokio::select! {
                biased;
                entry = &mut turn => {
                    let entry = entry.map_err(|_| Error::closed())?;
                    let now = Instant::now();
                    if let Some(entry) = shared.update(|state| state.claim(entry, self.caller, now)) {
                        self.served_at = Some(now);
                        return Ok(Pooled::new(shared.clone(), entry, self.caller, now));
                    }
                    turn.set(shared.queue.remove());
                }
                () = &mut woken => {
                    woken.set(shared.woken.notified());
                    shared.update(|state| state.keep_waiting(self.refusals, Instant::now()))?;
                }
                () = &mut deadline => {
                    shared.telemetry.count(Count::AcquireTimeout);
                    return Err(shared.state.lock().timeout_error(limit));
                }
            }
        }
    }
}

impl<B: Backend> Drop for Waiter<'_, B> {
    fn drop(&mut self) {
        let until = self.served_at.unwrap_or_else(|| {
            let now = Instant::now();
            self.shared.update(|state| state.leave(now));
            now
        });
        self.shared
            .telemetry
            .time(Timing::Acquire, until - self.arrived);
    }
}
