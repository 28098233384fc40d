//! Random operations in any order: the counts add up, and nothing is lost or lent twice.

use std::collections::BTreeSet;
use std::io;

use fastrand::Rng;
use futures_util::FutureExt;
use mendpool::PoolConfig;
use mendpool::metrics::{NoopRecorder, set_default_local_recorder};
use tokio::time::sleep;

use super::fake::{Step, borrow, fake_pool, millis, secs, settle};

const STEPS: [Step; 9] = {
    use Step::*;
    [
        Succeeds, Succeeds, Succeeds, Succeeds, Succeeds, Fails, IsRefused, Hangs, Panics,
    ]
};

#[tokio::test(start_paused = true)]
async fn the_counts_always_add_up() {
    // Publishing the metrics of each simulated second would take most of the time.
    let _quiet = set_default_local_recorder(&NoopRecorder);
    for seed in 0..150 {
        run(seed).await;
    }
}

async fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    // The pool's jitter draws from this thread's generator.
    fastrand::seed(seed);
    let max_size = rng.usize(1..=6);
    let min_idle = rng.usize(..=max_size.min(2));
    let config = PoolConfig::default().max_size(max_size).min_idle(min_idle);
    let (pool, fake) = fake_pool(config.max_age(secs(120)).exercise_on_return(rng.bool()));
    let mut waiters = Vec::new();
    let mut held = Vec::new();
    let mut oldest_allowed = 0;

    for _ in 0..300 {
        match rng.u8(..16) {
            0..=4 => waiters.push(Box::pin(pool.get())),
            5 if !waiters.is_empty() => drop(waiters.remove(rng.usize(..waiters.len()))),
            6..=9 if !held.is_empty() => {
                let connection: mendpool::Pooled<super::fake::Fake> =
                    held.remove(rng.usize(..held.len()));
                match rng.u8(..10) {
                    0 => connection.discard(),
                    1 => drop(connection.detach()),
                    2 => connection.report(&io::ErrorKind::ConnectionReset.into()),
                    3 => connection.report(&io::ErrorKind::BrokenPipe.into()),
                    _ => drop(connection),
                }
            }
            10 => {
                let mut server = fake.server();
                (server.connect, server.exercise) = (STEPS[rng.usize(..9)], STEPS[rng.usize(..9)]);
                (server.connect_takes, server.exercise_takes) =
                    (millis(rng.u64(..50)), millis(rng.u64(..5)));
            }
            11 if rng.bool() => {
                pool.reset();
                oldest_allowed = fake.server().opened;
            }
            11 => pool.resize(rng.usize(min_idle.max(1)..=max_size)).unwrap(),
            _ => sleep(millis([1, 1, 30, 300, 3_000, 30_000][rng.usize(..6)])).await,
        }
        // Sometimes not, so that connections go bad or are left on their way to a waiter.
        let polled = rng.bool();
        if polled {
            tokio::task::yield_now().await;
            waiters.retain_mut(|waiter| {
                let Some(outcome) = tokio::task::unconstrained(waiter).now_or_never() else {
                    return true;
                };
                if let Ok(connection) = outcome {
                    assert!(
                        connection.id >= oldest_allowed,
                        "seed {seed}: lent from before a reset"
                    );
                    held.push(connection);
                }
                false
            });
        }

        let status = pool.status();
        let context = format!("seed {seed}: {status:?}");
        assert_eq!(
            status.size as u64,
            status.opened - status.closed,
            "{context}"
        );
        assert!(status.available + held.len() <= status.size, "{context}");
        assert!(status.size <= fake.server().live, "{context}");
        assert!(fake.server().most_live <= max_size, "{context}");
        assert!(!polled || status.waiting == waiters.len(), "{context}");
        let distinct: BTreeSet<_> = held.iter().map(|connection| connection.id).collect();
        assert_eq!(distinct.len(), held.len(), "{context}");
    }

    drop((waiters, held));
    pool.resize(max_size).unwrap();
    fake.server().connect = Step::Succeeds;
    fake.server().exercise = Step::Succeeds;
    sleep(secs(15)).await;
    drop(borrow(&pool, max_size).await);
    sleep(millis(10)).await;
    pool.close().await;
    settle().await;
    let status = pool.status();
    assert_eq!(
        (status.size, status.waiting, fake.server().live),
        (0, 0, 0),
        "seed {seed}"
    );
}
