use std::cell::Cell;
use std::io;

use futures_util::FutureExt;
use futures_util::future::join_all;
use mendpool::{ErrorKind, Outcome, Pool, PoolConfig};
use tokio::time::sleep;

use super::fake::{Fake, Step, borrow, fake_pool, millis, secs, settle};
use crate::support::told;

fn limited(max_size: usize, max_waiters: usize) -> (Pool<Fake>, Fake) {
    fake_pool(
        PoolConfig::default()
            .max_size(max_size)
            .max_waiters(max_waiters),
    )
}

/// How many of the callers, who all come at once and hold on for a second, are served.
async fn served_of(pool: &Pool<Fake>, callers: usize) -> usize {
    let call = async |_| {
        let connection = pool.get().await;
        sleep(secs(1)).await;
        usize::from(connection.is_ok())
    };
    join_all((0..callers).map(call)).await.iter().sum()
}

#[tokio::test(start_paused = true)]
async fn a_caller_past_max_waiters_is_busy_at_once_until_a_waiter_leaves() {
    let (pool, _) = limited(2, 1);
    let _held = borrow(&pool, 2).await;
    let mut waiter = Box::pin(pool.get());
    assert!((&mut waiter).now_or_never().is_none());

    let busy = (ErrorKind::Busy, Outcome::NotApplied);
    assert_eq!(told(pool.get().now_or_never().unwrap()), busy);
    let call = pool.run("test", async |_| Ok(()));
    assert_eq!(told(call.now_or_never().unwrap()), busy);
    let status = pool.status();
    assert_eq!(
        (
            status.acquire_rejections,
            status.acquire_timeouts,
            status.waiting
        ),
        (2, 0, 1)
    );

    drop(waiter);
    assert!(pool.get().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_cold_a_stale_and_a_reset_pool_take_as_many_callers_as_a_warm_one() {
    for max_waiters in [0, 3] {
        let (pool, fake) = limited(10, max_waiters);
        fake.server().connect_takes = millis(100);
        fake.server().exercise_takes = millis(5);
        assert_eq!(served_of(&pool, 20).await, 10 + max_waiters, "cold");
        assert_eq!(
            served_of(&pool, 20).await,
            10 + max_waiters,
            "just returned"
        );
        sleep(secs(5)).await;
        assert_eq!(served_of(&pool, 20).await, 10 + max_waiters, "stale");
        pool.reset();
        assert_eq!(served_of(&pool, 20).await, 10 + max_waiters, "reset");
    }
    assert_eq!(served_of(&limited(1, usize::MAX).0, 20).await, 20);
}

#[tokio::test(start_paused = true)]
async fn the_limit_follows_resizing_detaching_and_discarding() {
    let (pool, _) = limited(2, 0);
    let mut held = borrow(&pool, 2).await;
    pool.resize(1).unwrap();
    drop(held.pop().unwrap().detach());
    assert_eq!(served_of(&pool, 5).await, 0);
    held.pop().unwrap().discard();
    assert_eq!(served_of(&pool, 5).await, 1);
    pool.resize(4).unwrap();
    assert_eq!(served_of(&pool, 5).await, 4);
}

#[tokio::test(start_paused = true)]
async fn a_caller_turned_away_in_an_outage_is_told_the_cause() {
    let (pool, fake) = limited(1, 0);
    fake.server().connect = Step::Fails;
    let mut waiter = Box::pin(pool.get());
    assert!((&mut waiter).now_or_never().is_none());
    settle().await;
    let error = pool.get().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert!(error.to_string().contains("connection refused"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_not_turned_away() {
    let (pool, _) = limited(1, 0);
    let attempts = Cell::new(0);
    let call = pool.run("test", async |_| {
        match attempts.replace(attempts.get() + 1) {
            0 => Err(io::ErrorKind::BrokenPipe.into()),
            _ => Ok(()),
        }
    });
    let rival = async {
        sleep(millis(10)).await;
        served_of(&pool, 1).await
    };
    let (result, served) = tokio::join!(call, rival);
    result.unwrap();
    assert_eq!((served, attempts.get()), (1, 2));
}
