//! Where the primary was at times past, by which `max_lag` becomes a position.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::position::{Bounds, Position};
use super::progress::timed_position;
use super::single_flight::SingleFlight;
use crate::error::ErrorKind;
use crate::pool::{Call, Limits, Pool, patiently};
use crate::postgres::backend::PgBackend;
use crate::shield::warn;

/// For a sample. Also for a replica's connection and its reply to `BEGIN`, which comes at once
/// however slow the read is.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
/// So a replica may be held to a quarter less than its limit.
const SAMPLES_PER_LAG: u32 = 4;
/// Each refusal puts an error in the server's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Samples {
    /// The oldest comes first.
    taken: Mutex<Vec<(Instant, Position)>>,
    sampling: SingleFlight,
}

/// The positions that a replica must have. `None` if the primary does not tell in time.
pub(super) async fn wanted<B: PgBackend>(
    primary: &Pool<B>,
    bounds: Bounds,
    limit: Duration,
) -> Option<[Option<Position>; 2]> {
    let recent = match bounds.max_lag {
        Some(lag) => Some(patiently(limit, as_of(primary, lag)).await??),
        None => None,
    };
    Some([bounds.after, recent])
}

/// A position that covers all that the primary had committed `lag` ago.
async fn as_of<B: PgBackend>(primary: &Pool<B>, lag: Duration) -> Option<Position> {
    let (samples, now) = (
        primary.backend().postgres().extensions.get::<Samples>(),
        Instant::now(),
    );
    let oldest_within = |age| {
        let taken = samples.taken.lock();
        let sample = taken.iter().find(|(at, _)| now - *at <= age);
        sample.map(|&(_, position)| position)
    };
    let sample = || (samples.sampling).start(|| take(primary.clone(), samples.clone()));
    if oldest_within(lag / SAMPLES_PER_LAG).is_none() {
        drop(sample());
    }
    // A sample that was already under way may be too old, so a second is waited for.
    for _ in 0..2 {
        if let Some(position) = oldest_within(lag) {
            return Some(position);
        }
        sample().await;
    }
    oldest_within(lag)
}

async fn take<B: PgBackend>(primary: Pool<B>, samples: Arc<Samples>) -> Duration {
    let call = Call::new("position", Limits::default()).in_background();
    match timed_position(&primary, call).await {
        Ok(sample) => add(&mut samples.taken.lock(), sample),
        Err(error) if error.kind() == ErrorKind::Statement => {
            let pool = &primary.config().name;
            warn!(pool, %error, "cannot measure the lag: reading from the primary");
            return PAUSE_AFTER_REFUSAL;
        }
        Err(_) => {}
    }
    Duration::ZERO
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
