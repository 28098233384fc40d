//! Where the primary was at times past, by which a limit on lag becomes a position.
//!
//! The samples have a dedicated connection. In the pool's queue they would be late just when the
//! primary is busy, and so send it the replicas' reads as well.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::position::Position;
use super::progress::{Sample, position_sql};
use crate::error::{Error, ErrorKind};
use crate::pool::{Dedicated, Needs, Pool, backoff};
use crate::postgres::backend::PgBackend;
use crate::postgres::connection::TextRow;
use crate::shield::warn;

/// For a sample. Also for a replica's connection and its reply to `BEGIN`, which comes at once
/// however slow the read is.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
pub(super) const DEFAULT_LAG: Duration = Duration::from_secs(10);
/// So a replica may be held to a quarter less than its limit.
const SAMPLES_PER_LAG: u32 = 4;
/// Each refusal puts an error in the server's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Samples {
    state: Mutex<State>,
    /// A read needs one sooner than the next is due.
    needed: Notify,
    ended: Notify,
}

#[derive(Default)]
struct State {
    /// The oldest comes first. Each covers all that was committed before its time.
    taken: Vec<(Instant, Sample)>,
    /// When the one that is being taken was begun.
    under_way: Option<Instant>,
    /// In a row.
    failures: usize,
    /// A read with `max_lag` has lacked one since the last was taken or refused.
    is_missed: bool,
    last_read: Option<Instant>,
    task: Option<JoinHandle<()>>,
}

impl State {
    fn is_down(&self) -> bool {
        self.failures > 0 || self.under_way.is_some_and(|at| at.elapsed() > PATIENCE * 2)
    }
}

impl Samples {
    pub fn of<B: PgBackend>(primary: &Pool<B>) -> Arc<Self> {
        primary.backend().postgres().extensions.get()
    }

    /// They are taken from now until no read has come for `idle_timeout`.
    pub fn kept_up<B: PgBackend>(primary: &Pool<B>) -> Arc<Self> {
        let samples = Self::of(primary);
        let mut state = samples.state.lock();
        state.last_read = Some(Instant::now());
        if state.task.as_ref().is_none_or(JoinHandle::is_finished)
            && let Ok(own) = Dedicated::new(primary, "lag", Needs::PrimaryIfListed)
        {
            (state.under_way, state.failures) = (None, 0);
            state.task = Some(tokio::spawn(samples.clone().keep_up(own)));
        }
        drop(state);
        samples
    }

    /// Whether the primary is failing to give them.
    pub fn is_down(&self) -> bool {
        self.state.lock().is_down()
    }

    pub fn cluster(&self) -> Option<i64> {
        let latest = self.state.lock().taken.last()?.1;
        Some(latest.position.lineage.cluster)
    }

    /// A position that covers all that the primary had committed `lag` ago. The caller sets the deadline.
    pub async fn within(&self, lag: Duration) -> Option<Position> {
        let now = Instant::now();
        loop {
            let ended = self.ended.notified();
            {
                let mut state = self.state.lock();
                let latest = state.under_way.or(state.taken.last().map(|&(at, _)| at));
                if latest.is_none_or(|at| now - at > lag / SAMPLES_PER_LAG) {
                    self.needed.notify_one();
                }
                if let Some((_, oldest)) = state.taken.iter().find(|(at, _)| now - *at <= lag) {
                    return Some(oldest.position);
                }
                state.is_missed = true;
                if state.is_down() {
                    return None;
                }
            }
            ended.await;
        }
    }

    /// A position that the primary had flushed `lag` ago. `None` if that is not known, or if the
    /// primary is down: stale rows are then better than none.
    pub fn older_than(&self, lag: Duration) -> Option<Position> {
        let state = self.state.lock();
        let (_, latest) = state.taken.last().filter(|_| !state.is_down())?;
        let (_, old) = state.taken.iter().rfind(|(at, _)| at.elapsed() >= lag)?;
        // A failover may have lost the end of an earlier timeline.
        Some(old.flushed).filter(|old| old.lineage == latest.flushed.lineage)
    }

    async fn keep_up<B: PgBackend>(self: Arc<Self>, own: Dedicated<B>) {
        let sampling = async {
            while self.is_in_use(own.config().idle_timeout) {
                let began = *self.state.lock().under_way.insert(Instant::now());
                let sample = Sample::read(own.backend().postgres(), ask(&own).await);
                let (pause, interval) = self.note(began, sample, &own);
                self.ended.notify_waiters();
                if !pause.is_zero() {
                    sleep(pause).await;
                }
                let _ = timeout(interval, self.needed.notified()).await;
            }
        };
        own.until_closed(sampling).await;
    }

    fn is_in_use(&self, idle_timeout: Duration) -> bool {
        let mut state = self.state.lock();
        let is_in_use = state
            .last_read
            .is_some_and(|at| at.elapsed() < idle_timeout.max(PATIENCE));
        if !is_in_use {
            state.task = None;
        }
        is_in_use
    }

    /// Returns the time in which no sample is taken, and how long after that one is due.
    fn note<B: PgBackend>(
        &self,
        began: Instant,
        sample: Result<Sample, Error>,
        own: &Dedicated<B>,
    ) -> (Duration, Duration) {
        let mut state = self.state.lock();
        state.under_way = None;
        let error = match sample {
            Ok(sample) => {
                add(&mut state.taken, (began, sample));
                (state.failures, state.is_missed) = (0, false);
                return (Duration::ZERO, DEFAULT_LAG / SAMPLES_PER_LAG);
            }
            Err(error) => error,
        };
        state.failures += 1;
        if error.kind() != ErrorKind::Statement {
            return (
                backoff::delay(own.config(), state.failures - 1),
                Duration::ZERO,
            );
        }
        let is_missed = std::mem::take(&mut state.is_missed);
        drop(state);
        if is_missed {
            let pool = &own.config().name;
            warn!(pool, %error, "cannot measure the lag: reading from the primary");
        }
        (PAUSE_AFTER_REFUSAL, own.config().idle_timeout)
    }
}

/// An error is `Statement` if it is the server's refusal.
async fn ask<B: PgBackend>(own: &Dedicated<B>) -> Result<TextRow, Error> {
    let limit = own.config().connect_timeout;
    let connection = own.get(limit).await?;
    let session = &connection.pg().session;
    session.begin_attempt(false);
    let reply = timeout(limit, session.query_row(&position_sql())).await;
    let lost = || Error::new(ErrorKind::Unreachable, "the primary does not answer");
    match reply.map_err(|_| lost())? {
        // It leads to a standby, and a new connection may not.
        Ok(row) if row.is_missing() => {
            connection.discard();
            Ok(row)
        }
        Ok(row) => {
            session.end_attempt();
            Ok(row)
        }
        Err(_) if session.link().close_reason().is_some() => Err(lost()),
        Err(refusal) => Err(Error::caused(
            ErrorKind::Statement,
            "statement failed",
            refusal,
        )),
    }
}

/// Old samples are kept further apart than new ones, so a few hundred serve any mix of limits.
fn add<T>(taken: &mut Vec<(Instant, T)>, sample: (Instant, T)) {
    let now = sample.0;
    taken.push(sample);
    for at in (2..taken.len()).rev() {
        let (before, after) = (taken[at - 2].0, taken[at].0);
        if after - before <= (now - after) / SAMPLES_PER_LAG {
            taken.remove(at - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_samples_are_kept_and_one_is_near_each_age() {
        let (start, step) = (Instant::now(), Duration::from_millis(1));
        let (mut taken, count) = (Vec::new(), 100_000);
        (0..count).for_each(|n| add(&mut taken, (start + step * n, ())));
        assert!(taken.len() < 100, "{}", taken.len());
        let now = start + step * (count - 1);
        for lag in (4..count).map(|n| step * n) {
            let oldest = (taken.iter().map(|(at, ())| now - *at)).find(|&age| age <= lag);
            assert!(oldest >= Some(lag * 3 / 4), "{oldest:?} for {lag:?}");
        }
    }
}
