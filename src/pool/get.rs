//! Waiting for a connection.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either::{self, Left, Right};
use tokio::runtime::Handle;
use tokio::sync::futures::Notified;
use tokio::time::{Instant, sleep_until};

use super::checkout::Checkout;
use super::handle::Pooled;
use super::link::Caller;
use super::shared::Shared;
use super::state::{Arrival, Waiter};
use crate::backend::Backend;
use crate::config::MAX_DURATION;
use crate::error::Error;
use crate::telemetry::{Count, Timing};

impl<B: Backend> Shared<B> {
    pub(super) async fn get(
        self: &Arc<Self>,
        limit: Duration,
        caller: Caller,
    ) -> Result<Pooled<B>, Error> {
        let never = pending::<Infallible>();
        let Left(connection) = self.enter(Checkout::new(caller), limit, never).await?;
        Ok(connection)
    }

    /// Waits for `limit`, or for the checkout's timeout if it has one. The caller leaves the queue if
    /// it is served `elsewhere` first.
    pub(super) async fn enter<T>(
        self: &Arc<Self>,
        checkout: Checkout,
        limit: Duration,
        elsewhere: impl Future<Output = T>,
    ) -> Result<Either<Pooled<B>, T>, Error> {
        // A caller who never has to wait must still let the pool's tasks run.
        tokio::task::coop::consume_budget().await;
        let arrived = Instant::now();
        let woken = self.woken.notified();
        let (waiter, refusals) = match self.update(|state| state.arrive(checkout, arrived)) {
            Arrival::Served(entry) => {
                self.telemetry.time(Timing::Acquire, Duration::ZERO);
                let caller = checkout.caller;
                return Ok(Left(Pooled::new(self.clone(), entry, caller, arrived)));
            }
            Arrival::TurnedAway(error) => return Err(self.turned_away(error)),
            Arrival::Closed => return Err(Error::closed()),
            Arrival::Queued { waiter, refusals } => (waiter, refusals),
        };
        let mut wait = Wait {
            shared: self,
            waiter,
            refusals,
            arrived,
            served_at: None,
            has_given_up: true,
        };
        let result = tokio::select! {
            biased;
            result = wait.until_served(limit.min(MAX_DURATION), woken) => result.map(Left),
            output = elsewhere => Ok(Right(output)),
        };
        // A limit on the wait alone leaves the work all the time that it needs.
        wait.has_given_up = result.is_err() && checkout.timeout.is_some();
        result
    }

    fn turned_away(&self, error: Error) -> Error {
        self.telemetry.count(Count::AcquireRejection);
        error
    }
}

/// Counts as waiting until it is served or dropped.
struct Wait<'a, B: Backend> {
    shared: &'a Arc<Shared<B>>,
    waiter: Waiter,
    refusals: u64,
    arrived: Instant,
    served_at: Option<Instant>,
    /// If it is dropped now, the time of its whole call has run out, or it was cancelled.
    has_given_up: bool,
}

impl<'a, B: Backend> Wait<'a, B> {
    async fn until_served(
        &mut self,
        limit: Duration,
        woken: Notified<'a>,
    ) -> Result<Pooled<B>, Error> {
        if Handle::try_current().is_err() {
            return Err(Error::no_runtime());
        }
        let (shared, waiter, checkout) = (self.shared, &self.waiter, &self.waiter.checkout);
        let (start, limit) =
            (checkout.timeout).map_or((self.arrived, limit), |all| (checkout.since, all));
        let (mut woken, mut deadline) = (pin!(woken), pin!(sleep_until(start + limit)));
        loop {
            tokio::select! {
                biased;
                () = waiter.bell.notified() => {
                    let now = Instant::now();
                    let claimed = shared.update(|state| state.claim(waiter, now));
                    if let Some(entry) = claimed.map_err(|error| shared.turned_away(error))? {
                        self.served_at = Some(now);
                        return Ok(Pooled::new(shared.clone(), entry, checkout.caller, now));
                    }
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

impl<B: Backend> Drop for Wait<'_, B> {
    fn drop(&mut self) {
        let until = self.served_at.unwrap_or_else(|| {
            let now = Instant::now();
            (self.shared).update(|state| state.leave(&self.waiter, self.has_given_up, now));
            now
        });
        self.shared
            .telemetry
            .time(Timing::Acquire, until - self.arrived);
    }
}
