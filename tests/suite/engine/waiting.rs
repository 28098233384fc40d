use std::sync::{Arc, Mutex};
use std::time::Duration;

use mendpool::{ErrorKind, Pool, PoolConfig};
use tokio::task::JoinSet;

use super::fake::{Fake, fake_pool, millis, secs, settle};

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_whoever_gives_up() {
    let (pool, _) = fake_pool(PoolConfig::default().max_size(1));
    let held = pool.get().await.unwrap();
    let served = Arc::new(Mutex::new(Vec::new()));
    let mut tasks = JoinSet::new();
    for turn in 0..10 {
        let (pool, served) = (pool.clone(), served.clone());
        let task = tasks.spawn(async move {
            let _connection = pool.get().await.unwrap();
            served.lock().unwrap().push(turn);
        });
        settle().await;
        if turn % 3 == 0 {
            task.abort();
        }
    }
    drop(held);
    while tasks.join_next().await.is_some() {}
    assert_eq!(*served.lock().unwrap(), [1, 2, 4, 5, 7, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_connection_handed_to_a_waiter_who_then_leaves_is_not_lost() {
    let (pool, _) = fake_pool(PoolConfig::default().max_size(1).exercise_on_return(false));
    let held = pool.get().await.unwrap();
    let mut waiter = Box::pin(pool.get());
    assert!(futures_util::FutureExt::now_or_never(&mut waiter).is_none());
    drop(held);
    drop(waiter);
    assert_eq!((pool.status().available, pool.status().waiting), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_on_a_full_pool_is_busy_with_the_counts() {
    let (pool, _) = fake_pool(PoolConfig::default().max_size(1));
    let _held = pool.get_timeout(Duration::MAX).await.unwrap();
    for limit in [Duration::ZERO, millis(50)] {
        let error = pool.get_timeout(limit).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Busy);
        assert!(
            error.to_string().contains("1 open of at most 1, 1 waiting"),
            "{error}"
        );
    }
    assert_eq!(
        (pool.status().acquire_timeouts, pool.status().waiting),
        (2, 0)
    );
}

#[test]
fn bad_settings_are_refused_by_name() {
    let default = PoolConfig::default;
    for (config, name) in [
        (default().max_size(0), "max_size"),
        (default().max_size(usize::MAX), "max_size"),
        (default().max_size(2).min_idle(3), "min_idle"),
        (default().reap_interval(Duration::ZERO), "reap_interval"),
        (default().idle_timeout(Duration::MAX), "idle_timeout"),
        (default().max_age(Duration::ZERO), "max_age"),
        (default().acquire_timeout(Duration::MAX), "acquire_timeout"),
        (default().connect_timeout(Duration::ZERO), "connect_timeout"),
        (
            default().check_after_idle(Duration::MAX),
            "check_after_idle",
        ),
        (default().check_timeout(Duration::ZERO), "check_timeout"),
        (default().backoff([]), "backoff"),
        (default().backoff([Duration::ZERO]), "backoff"),
        (default().backoff(std::iter::repeat(secs(1))), "backoff"),
        (default().name(""), "name"),
    ] {
        let error = Pool::with_backend(Fake::default(), config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_waiters_are_served_in_order_across_resets() {
    let (pool, fake) = fake_pool(PoolConfig::default().max_size(8).exercise_on_return(false));
    fake.server().connect_takes = millis(5);
    let served = Arc::new(Mutex::new(Vec::new()));
    let mut tasks = JoinSet::new();
    for turn in 0..1000 {
        let (pool, served) = (pool.clone(), served.clone());
        tasks.spawn(async move {
            let connection = pool.get().await.unwrap();
            served.lock().unwrap().push(turn);
            tokio::time::sleep(millis(50)).await;
            // The connection is then on its way to the next waiter.
            drop(connection);
            if turn % 100 == 0 {
                pool.reset();
            }
        });
        settle().await;
    }
    tasks.join_all().await;
    assert!(served.lock().unwrap().is_sorted());
}
