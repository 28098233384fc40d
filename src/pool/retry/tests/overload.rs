//! More calls than the pool can serve, on the paused clock.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{AlwaysUp, SECOND};
use crate::config::PoolConfig;
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::call::{Call, Failure, Limits};
use crate::pool::{Pool, Pooled};

const CONNECTIONS: usize = 8;
const WORK: Duration = Duration::from_millis(100);
const CAPACITY: f64 = 80.0;
const SECONDS: u32 = 30;

/// What limits a call's time.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Limit {
    Own,
    AcquireTimeout,
    Outside,
    OutsideOfALoan,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Completed,
    Busy,
    /// Also if the caller has dropped the call.
    Unknown,
}

fn pool(limit: Limit) -> Pool<AlwaysUp> {
    let mut config = PoolConfig::default().max_size(CONNECTIONS);
    if limit == Limit::AcquireTimeout {
        config = config.acquire_timeout(SECOND);
    }
    Pool::with_backend(AlwaysUp, config).unwrap()
}

/// All calls come from one line of code, as through a helper, so the pool cannot tell them apart.
async fn call(pool: Pool<AlwaysUp>, limit: Limit, time: Duration, work: Duration) -> End {
    let limits = Limits {
        timeout: (limit == Limit::Own).then_some(time),
        ..Limits::default()
    };
    let run = async {
        if limit == Limit::OutsideOfALoan {
            let _connection = pool.get().await?;
            sleep(work).await;
            return Ok(());
        }
        let attempt = async |_: &mut Pooled<_>| {
            sleep(work).await;
            Ok::<_, Failure<Error>>(())
        };
        pool.retry(Call::new("test", limits), attempt).await
    };
    let outside = match limit {
        Limit::Outside | Limit::OutsideOfALoan => time,
        _ => Duration::MAX,
    };
    match timeout(outside, run).await {
        Ok(Ok(())) => End::Completed,
        Ok(Err(error)) if error.outcome() == Outcome::NotApplied => {
            assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
            End::Busy
        }
        _ => End::Unknown,
    }
}

/// Starts calls at random times. `draw` gives each its limit, its time and its work.
async fn offer(
    pool: &Pool<AlwaysUp>,
    load: f64,
    draw: impl Fn(&mut Rng) -> (Limit, Duration, Duration),
) -> Vec<(Limit, End)> {
    let (mut rng, mut calls, start) = (Rng::with_seed(1), JoinSet::new(), Instant::now());
    let mut next = start;
    while next < start + SECONDS * SECOND {
        let (limit, time, work) = draw(&mut rng);
        let call = call(pool.clone(), limit, time, work);
        calls.spawn(async move { (limit, call.await) });
        next += exponential(&mut rng, SECOND.div_f64(load * CAPACITY));
        tokio::time::sleep_until(next).await;
    }
    calls.join_all().await
}

fn exponential(rng: &mut Rng, mean: Duration) -> Duration {
    mean.mul_f64(-(1.0 - rng.f64()).ln())
}

fn count(ends: &[(Limit, End)], wanted: End) -> f64 {
    ends.iter().filter(|(_, end)| *end == wanted).count() as f64
}

fn share_of_capacity(ends: &[(Limit, End)]) -> f64 {
    count(ends, End::Completed) / (f64::from(SECONDS) * CAPACITY)
}

#[tokio::test(start_paused = true)]
async fn an_overloaded_pool_completes_what_it_can_and_tells_the_rest_that_it_is_busy() {
    use Limit::*;
    for limit in [Own, AcquireTimeout, Outside, OutsideOfALoan] {
        for (load, varies) in [(1.2, false), (2.0, false), (2.0, true), (10.0, true)] {
            let work = |rng: &mut Rng| if varies { exponential(rng, WORK) } else { WORK };
            let ends = offer(&pool(limit), load, |rng| (limit, SECOND, work(rng))).await;
            let completed = share_of_capacity(&ends);
            let unknown = count(&ends, End::Unknown) / ends.len() as f64;
            let figures = format!("{limit:?} at {load}: {completed:.3}, {unknown:.4} unknown");
            assert!(completed > 0.9 && unknown < 0.01, "{figures}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn timeouts_that_differ_do_not_bring_the_collapse_back() {
    for limit in [Limit::Own, Limit::Outside] {
        for load in [2.0, 10.0] {
            let draw = |rng: &mut Rng| (limit, SECOND.mul_f64(0.5 + rng.f64()), WORK);
            let completed = share_of_capacity(&offer(&pool(limit), load, draw).await);
            assert!(completed > 0.8, "{limit:?} at {load}: {completed:.3}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_no_deadline_is_served_among_those_who_give_up() {
    for limit in [Limit::Own, Limit::Outside] {
        let draw = |rng: &mut Rng| {
            (
                [limit, limit, limit, Limit::None][rng.usize(..4)],
                SECOND,
                WORK,
            )
        };
        let mut ends = offer(&pool(limit), 2.0, draw).await;
        let completed = share_of_capacity(&ends);
        assert!(completed > 0.8, "{limit:?}: {completed:.3}");
        ends.retain(|(limit, _)| *limit == Limit::None);
        assert_eq!(count(&ends, End::Completed), ends.len() as f64, "{limit:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_queue_turns_nobody_away_though_some_callers_cancel() {
    let (pool, mut tasks) = (pool(Limit::None), JoinSet::new());
    // An earlier overload is forgotten once its queue has gone.
    offer(&pool, 2.0, |_| (Limit::Outside, SECOND, WORK)).await;
    for seed in 0..200 {
        let (pool, mut rng) = (pool.clone(), Rng::with_seed(seed));
        tasks.spawn(async move {
            for _ in 0..100 {
                let limit = [Limit::None, Limit::Outside][usize::from(rng.u8(..5) == 0)];
                let (began, time) = (Instant::now(), exponential(&mut rng, 2 * SECOND));
                assert_ne!(call(pool.clone(), limit, time, WORK).await, End::Busy);
                assert!(began.elapsed() < 4 * SECOND, "{:?}", began.elapsed());
            }
        });
    }
    tasks.join_all().await;
}

#[tokio::test(start_paused = true)]
async fn callers_who_never_give_up_stay_in_order_however_their_work_varies() {
    let (pool, mut tasks) = (pool(Limit::None), JoinSet::new());
    let last_served = Arc::new(Mutex::new(Instant::now()));
    for seed in 0..100 {
        let (pool, last_served) = (pool.clone(), last_served.clone());
        tasks.spawn(async move {
            let mut rng = Rng::with_seed(seed);
            for _ in 0..300 {
                let came = Instant::now();
                let _connection = pool.get().await.unwrap();
                assert!(std::mem::replace(&mut *last_served.lock(), came) <= came);
                sleep(exponential(&mut rng, WORK)).await;
            }
        });
    }
    tasks.join_all().await;
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_cancelled_costs_those_behind_it_nothing() {
    let pool = pool(Limit::None);
    let calls = |count| join_all((0..count).map(|_| call(pool.clone(), Limit::None, SECOND, WORK)));
    let behind = async {
        sleep(WORK).await;
        calls(1000).await
    };
    let (cancelled, behind) = tokio::join!(timeout(WORK * 7 / 2, calls(60)), behind);
    assert!(cancelled.is_err());
    assert_eq!(behind, [End::Completed; 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_stall_that_is_shorter_than_the_timeout_fails_no_call() {
    let pool = pool(Limit::Own);
    let started = std::cell::Cell::new(0);
    let ends = offer(&pool, 4.0, |_| {
        // Now and then every connection waits for a lock.
        let is_stalled = started.replace(started.get() + 1) % 2_000 < CONNECTIONS;
        (
            Limit::Own,
            SECOND,
            if is_stalled { WORK * 7 } else { WORK / 20 },
        )
    });
    assert!(ends.await.iter().all(|(_, end)| *end == End::Completed));
}
