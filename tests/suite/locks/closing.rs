//! When a pool closes, its holders hear first, and its locks go last.

use std::time::Duration;

use testkit::{Cluster, Level, Logs, eventually};
use tokio::time::sleep;

use crate::support::{cluster, config, count_numbers, ends, has_locks, pool};

const NEVER: Duration = Duration::from_secs(3600);
const BEGIN_JOB: &str = "BEGIN; INSERT INTO numbers VALUES (1)";

#[tokio::test]
async fn it_is_held_until_the_last_borrower_is_done_even_if_dropped() {
    let cluster = cluster().await;
    let closing = pool(&cluster.url(), config("lock_close").close_timeout(NEVER));
    let other = pool(&cluster.url(), config("lock_close"));
    let lock = closing.advisory_lock(7).await.unwrap();
    let job = closing.get().await.unwrap();
    job.batch_execute(BEGIN_JOB).await.unwrap();
    let leader = async {
        lock.lost().await;
        drop(lock);
        // Longer than the server keeps a silent holder's session.
        sleep(Duration::from_secs(22)).await;
        job.batch_execute("COMMIT").await.unwrap();
        drop(job);
    };
    let successor = async {
        let _lock = other.advisory_lock(7).await.unwrap();
        assert_eq!(count_numbers(&cluster).await, 1);
    };
    ends(async { tokio::join!(closing.close(), leader, successor) }).await;
}

#[tokio::test]
async fn it_is_held_though_dropped_before_its_keeper_has_heard_of_the_close() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("lock_dropped").close_timeout(NEVER));
    let lock = pool.advisory_lock(7).await.unwrap();
    let job = pool.get().await.unwrap();
    let leader = async {
        drop(lock);
        sleep(Duration::from_secs(1)).await;
        assert!(has_locks(&cluster, 1).await);
        drop(job);
    };
    ends(async { tokio::join!(biased; pool.close(), leader) }).await;
    eventually("it is freed", || has_locks(&cluster, 0)).await;
}

#[tokio::test]
async fn it_goes_after_a_borrower_that_has_to_be_cut_off() {
    let cluster = cluster().await;
    let logs = [Logs::of("lock_evict"), Logs::of("lock_evict/lock")];
    let config = config("lock_evict").close_timeout(Duration::from_secs(1));
    let closing = pool(&cluster.url(), config);
    let _lock = closing.advisory_lock(7).await.unwrap();
    let job = closing.get().await.unwrap();
    job.batch_execute(BEGIN_JOB).await.unwrap();
    let successor = async {
        eventually("it is freed", || has_locks(&cluster, 0)).await;
        assert!(job.batch_execute("COMMIT").await.is_err());
    };
    ends(async { tokio::join!(closing.close(), successor) }).await;
    assert_eq!(count_numbers(&cluster).await, 0);
    assert_eq!(logs.map(|logs| logs.at(Level::WARN).len()), [1, 0]);
}

#[tokio::test]
async fn a_release_does_not_wait_for_other_borrowers() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("lock_release").close_timeout(NEVER));
    let lock = pool.advisory_lock(7).await.unwrap();
    let borrower = pool.get().await.unwrap();
    let leader = async {
        lock.lost().await;
        lock.release().await.unwrap();
        assert!(has_locks(&cluster, 0).await);
        drop(borrower);
    };
    ends(async { tokio::join!(pool.close(), leader) }).await;
}

#[tokio::test]
async fn dropping_it_frees_it_though_it_was_the_last_to_keep_its_pool_open() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("lock_last"));
    let lock = pool.advisory_lock(7).await.unwrap();
    let _borrower = pool.get().await.unwrap();
    drop((pool, lock));
    eventually("it is freed", || has_locks(&cluster, 0)).await;
}
