//! How many dials may be in flight, and when.

use std::time::Duration;

use tokio::time::Instant;

use super::backoff;
use crate::backend::ConnectError;
use crate::config::PoolConfig;

/// A burst that the open connections will soon absorb costs no more than this many new ones.
const FIRST_WINDOW: usize = 4;
/// Each dial that succeeds with callers still waiting allows this many more, so the window triples.
const GROWTH: usize = 2;
/// How long a failure keeps the pool from being ready, if no dial follows it.
const FAILURE_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Pacer {
    pub(super) in_flight: usize,
    /// Dials that succeeded since the last time that nobody was short of a connection.
    streak: usize,
    outage: Option<Outage>,
}

struct Outage {
    began: Instant,
    rounds: usize,
    retry_at: Instant,
    last_error: ConnectError,
}

impl Pacer {
    /// Starts as many dials as are `wanted` beyond those in flight and allowed now.
    pub(super) fn start(&mut self, wanted: usize, now: Instant) -> usize {
        if wanted == 0 {
            self.streak = 0;
        }
        let window = match &self.outage {
            Some(outage) => usize::from(now >= outage.retry_at),
            None => FIRST_WINDOW + GROWTH * self.streak,
        };
        let started = wanted.min(window).saturating_sub(self.in_flight);
        self.in_flight += started;
        started
    }

    /// Dials begun in the same round share one step of the back-off.
    pub(super) fn round(&self) -> usize {
        self.outage.as_ref().map_or(0, |outage| outage.rounds)
    }

    /// Returns the length of the outage that this ends, if any.
    pub(super) fn succeeded(&mut self, now: Instant) -> Option<Duration> {
        self.streak += 1;
        self.outage.take().map(|outage| now - outage.began)
    }

    /// Returns when to try again.
    pub(super) fn failed(
        &mut self,
        round: usize,
        error: &ConnectError,
        config: &PoolConfig,
        now: Instant,
    ) -> Instant {
        self.streak = 0;
        let outage = self.outage.get_or_insert_with(|| Outage {
            began: now,
            rounds: 0,
            retry_at: now,
            last_error: error.clone(),
        });
        outage.last_error = error.clone();
        if round >= outage.rounds {
            outage.retry_at = now + backoff::delay(config, outage.rounds);
            outage.rounds += 1;
        }
        outage.retry_at
    }

    pub(super) fn last_error(&self) -> Option<&ConnectError> {
        self.outage.as_ref().map(|outage| &outage.last_error)
    }

    /// Old failures do not count: a service that is taken out of rotation gets no callers, so it
    /// dials no more, and would never be ready again.
    pub(super) fn is_failing(&self, now: Instant) -> bool {
        let recent = |outage: &Outage| self.in_flight > 0 || now < outage.retry_at + FAILURE_MEMORY;
        self.outage.as_ref().is_some_and(recent)
    }
}
