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
use super::progress::Sample;
use crate::config::PoolConfig;
use crate::error::{Error, ErrorKind};
use crate::pool::{Dedicated, Needs, Pool, backoff};
use crate::postgres::backend::PgBackend;
use crate::postgres::queries::POSITION;
use crate::shield::warn;

/// For a sample. Also for a replica's connection and its reply to `BEGIN`, which comes at once
/// however slow the read is.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
pub(super) const DEFAULT_LAG: Duration = Duration::from_secs(10);
/// So a replica may be held to a quarter less than its limit.
const SAMPLES_PER_LAG: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Samples {
    state: Mutex<State>,
    /// A read needs one sooner than the next is due.
    needed: Notify,
    ended: Notify,
}

#[derive(Default)]
struct State {
    /// By when each was asked for, the oldest first. It covers all that was committed before then.
    taken: Vec<(Instant, Answer)>,
    /// When the one that is being taken was begun.
    under_way: Option<Instant>,
    /// In a row.
    failures: usize,
    /// A read with `max_lag` has lacked one since the last was taken or refused.
    is_missed: bool,
    last_read: Option<Instant>,
    task: Option<JoinHandle<()>>,
}

struct Answer {
    sample: Sample,
    /// It covers nothing that was committed after this.
    came_at: Instant,
}

impl State {
    fn is_down(&self) -> bool {
        self.failures > 0 || self.under_way.is_some_and(|at| at.elapsed() > PATIENCE * 2)
    }
}

impl Samples {
    /// They are taken from now until no read has come for `idle_timeout`.
    pub fn kept_up<B: PgBackend>(primary: &Pool<B>) -> Arc<Self> {
        let samples = primary.backend().postgres().extensions.get::<Self>();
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
                    return Some(oldest.sample.position);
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
        let old = (state.taken.iter().rev()).filter(|(_, answer)| answer.came_at.elapsed() >= lag);
        let flushed = old.filter_map(|(_, answer)| answer.sample.flushed).next();
        // A failover may have lost the end of an earlier timeline.
        flushed.filter(|old| old.lineage == latest.sample.position.lineage)
    }

    async fn keep_up<B: PgBackend>(self: Arc<Self>, own: Dedicated<B>) {
        let sampling = async {
            while self.is_in_use(own.config().idle_timeout) {
                self.state.lock().under_way = Some(Instant::now());
                let pause = self.note(take(&own).await, own.config());
                self.ended.notify_waiters();
                match pause {
                    Some(pause) => sleep(pause).await,
                    None => {
                        _ = timeout(DEFAULT_LAG / SAMPLES_PER_LAG, self.needed.notified()).await
                    }
                }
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

    /// After a failure, returns how long to pause.
    fn note(
        &self,
        taken: Result<(Instant, Sample), Error>,
        config: &PoolConfig,
    ) -> Option<Duration> {
        let mut state = self.state.lock();
        let (earlier, is_missed) = (state.failures, std::mem::take(&mut state.is_missed));
        state.under_way = None;
        let error = match taken {
            Ok((asked_at, sample)) => {
                let came_at = Instant::now();
                add(&mut state.taken, (asked_at, Answer { sample, came_at }));
                state.failures = 0;
                return None;
            }
            Err(error) => error,
        };
        state.failures += 1;
        drop(state);
        if error.kind() != ErrorKind::Statement {
            return Some(backoff::delay(config, earlier));
        }
        if is_missed {
            warn!(pool = config.name, %error, "cannot measure the lag: reading from the primary");
        }
        Some(backoff::doubling(PATIENCE, LONGEST_PAUSE, earlier))
    }
}

/// With when it was asked for. An error is `Statement` if it is the server's refusal.
async fn take<B: PgBackend>(own: &Dedicated<B>) -> Result<(Instant, Sample), Error> {
    let limit = own.config().connect_timeout;
    let connection = own.get_or_borrow(PATIENCE / 2, limit).await?;
    let (session, asked_at) = (&connection.pg().session, Instant::now());
    session.begin_attempt(false);
    let Ok(Ok(rows)) = timeout(limit, session.ask(POSITION)).await else {
        return Err(Error::new(
            ErrorKind::Unreachable,
            "the primary does not answer",
        ));
    };
    session.end_attempt();
    let row = rows.map(|mut rows| rows.pop().unwrap_or_default());
    // It leads to a standby, and a new connection may not.
    if row.as_ref().is_some_and(|row| row.is_missing()) {
        connection.discard();
    }
    Ok((
        asked_at,
        Sample::read(own.backend().postgres(), row.as_ref())?,
    ))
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
