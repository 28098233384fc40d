use futures_util::FutureExt;
use futures_util::future::try_join_all;
use mendpool::{ErrorKind, PoolConfig};
use tokio::time::{Instant, sleep, timeout};

use super::fake::{Step, borrow, fake_pool, millis, secs, settle};

#[tokio::test(start_paused = true)]
async fn many_callers_wait_for_min_idle_or_one_connection_and_open_no_more() {
    for (min_idle, size) in [(0, 1), (3, 3), (10, 10)] {
        let (pool, fake) = fake_pool(PoolConfig::default().min_idle(min_idle).max_waiters(0));
        fake.server().connect_takes = millis(100);
        try_join_all((0..30).map(|_| pool.wait_until_ready()))
            .await
            .unwrap();
        assert_eq!(pool.status().available, size);
        assert_eq!(fake.server().dials.len(), size);
    }
}

#[tokio::test(start_paused = true)]
async fn borrowers_do_not_keep_a_pool_from_being_ready() {
    let config = PoolConfig::default().max_size(3).min_idle(3).max_waiters(0);
    let (pool, _) = fake_pool(config);
    let (ready, mut held) = tokio::join!(pool.wait_until_ready(), borrow(&pool, 3));
    ready.unwrap();
    pool.wait_until_ready().now_or_never().unwrap().unwrap();

    // Connections from before a reset prove nothing, but one new one is all that there is room for.
    pool.reset();
    assert_eq!(
        pool.wait_until_ready().await.unwrap_err().kind(),
        ErrorKind::Busy
    );
    held.pop();
    pool.wait_until_ready().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn it_waits_for_a_server_that_comes_up_late() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    fake.server().connect = Step::Fails;
    let (ready, ()) = tokio::join!(pool.wait_until_ready(), async {
        sleep(secs(30)).await;
        fake.server().connect = Step::Succeeds;
    });
    ready.unwrap();
    assert_eq!(pool.status().available, 1);
}

#[tokio::test(start_paused = true)]
async fn it_fails_as_get_does() {
    for (step, kind, seconds) in [
        (Step::Fails, ErrorKind::Unreachable, 75),
        (Step::Hangs, ErrorKind::Unreachable, 75),
        (Step::IsRefused, ErrorKind::LoginRefused, 0),
    ] {
        let (pool, fake) = fake_pool(PoolConfig::default());
        fake.server().connect = step;
        let started = Instant::now();
        let error = pool.wait_until_ready().await.unwrap_err();
        assert_eq!((error.kind(), started.elapsed().as_secs()), (kind, seconds));
    }

    let (pool, fake) = fake_pool(PoolConfig::default());
    fake.server().connect = Step::Hangs;
    let (during, ()) = tokio::join!(pool.wait_until_ready(), pool.close());
    for result in [during, pool.wait_until_ready().await] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Closed);
    }
}

#[test]
fn it_is_an_error_outside_a_runtime() {
    let (pool, _) = fake_pool(PoolConfig::default());
    let result = pool.wait_until_ready().now_or_never().unwrap();
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_connection_counts_only_once_it_has_passed_a_probe() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    pool.wait_until_ready().await.unwrap();
    sleep(secs(5)).await;
    pool.wait_until_ready().await.unwrap();
    assert_eq!((pool.status().opened, fake.server().exercises), (1, 1));

    sleep(secs(5)).await;
    fake.server().exercise = Step::Hangs;
    fake.server().connect = Step::Fails;
    let error = pool.wait_until_ready().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
}

#[tokio::test(start_paused = true)]
async fn once_it_is_cancelled_the_server_is_left_alone() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    fake.server().connect = Step::Fails;
    assert!(timeout(secs(3), pool.wait_until_ready()).await.is_err());
    settle().await;
    let dials = fake.server().dials.len();
    sleep(secs(60)).await;
    assert_eq!(fake.server().dials.len(), dials);
}
