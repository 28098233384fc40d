use std::error::Error as _;
use std::io;

use mendpool::{ErrorKind, PoolConfig};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::fake::{Step, borrow, fake_pool, millis, secs, settle};

#[tokio::test(start_paused = true)]
async fn a_dial_outlives_the_caller_who_gave_up() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    fake.server().connect_takes = secs(1);
    assert!(timeout(millis(10), pool.get()).await.is_err());
    sleep(secs(1)).await;
    assert_eq!((pool.status().available, fake.server().dials.len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_takes_a_returned_connection_before_a_slow_dial() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    let first = pool.get().await.unwrap();
    fake.server().connect_takes = secs(5);
    let (second, ()) = tokio::join!(pool.get(), async {
        sleep(millis(10)).await;
        drop(first);
    });
    assert_eq!(second.unwrap().id, 0);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_stays_down_is_unreachable_and_then_left_alone() {
    for step in [Step::Fails, Step::Hangs, Step::Panics] {
        let (pool, fake) = fake_pool(PoolConfig::default());
        fake.server().connect = step;
        let started = Instant::now();
        let error = pool.get().await.unwrap_err();
        assert_eq!(
            (error.kind(), started.elapsed()),
            (ErrorKind::Unreachable, secs(75))
        );
        assert!(step == Step::Panics || error.source().unwrap().is::<io::Error>());
        assert!(!pool.is_ready());

        let dials = fake.server().dials.len();
        sleep(secs(600)).await;
        assert_eq!(fake.server().dials.len(), dials);
        assert!(pool.is_ready());
        fake.server().connect = Step::Succeeds;
        assert!(pool.get_timeout(millis(1)).await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn an_explicit_backoff_is_followed_exactly() {
    let (pool, fake) = fake_pool(PoolConfig::default().backoff([1, 2, 4, 8].map(secs)));
    fake.server().connect = Step::Fails;
    pool.get_timeout(secs(30)).await.unwrap_err();
    let gaps: Vec<_> = fake
        .server()
        .dials
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .collect();
    assert_eq!(gaps, [1, 2, 4, 8, 8].map(secs));
}

#[tokio::test(start_paused = true)]
async fn a_refused_login_fails_at_once_only_without_a_working_connection() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    let held = pool.get().await.unwrap();
    fake.server().connect = Step::IsRefused;
    assert_eq!(
        pool.get_timeout(secs(5)).await.unwrap_err().kind(),
        ErrorKind::Busy
    );

    held.discard();
    let started = Instant::now();
    assert_eq!(
        pool.get().await.unwrap_err().kind(),
        ErrorKind::LoginRefused
    );
    assert!(started.elapsed() < secs(1));
    fake.server().connect = Step::Succeeds;
    assert!(pool.get().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_short_burst_opens_few_connections_and_lasting_load_fills_the_pool() {
    let (pool, fake) = fake_pool(PoolConfig::default().max_size(50));
    drop(borrow(&pool, 5).await);
    settle().await;
    fake.server().connect_takes = millis(150);
    let mut burst = JoinSet::new();
    for _ in 0..50 {
        let pool = pool.clone();
        burst.spawn(async move {
            let _connection = pool.get().await.unwrap();
            sleep(millis(2)).await;
        });
    }
    burst.join_all().await;
    sleep(secs(1)).await;
    assert!(pool.status().opened <= 10, "{:?}", pool.status());

    pool.reset();
    let started = Instant::now();
    let _all = borrow(&pool, 50).await;
    assert!(
        started.elapsed() <= millis(4 * 150),
        "{:?}",
        started.elapsed()
    );
}
