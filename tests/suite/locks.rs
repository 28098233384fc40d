//! An advisory lock on a healthy server.

mod closing;
mod faults;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use mendpool::ErrorKind;
use mendpool::postgres::AdvisoryLock;
use testkit::{Cluster, Level, Logs, Proxy, eventually};
use tokio::time::{sleep, timeout};

use crate::support::{config, ends, has_locks, pool, told, version, within_polls};

pub fn is_lost(lock: &AdvisoryLock) -> bool {
    tokio::task::unconstrained(lock.lost())
        .now_or_never()
        .is_some()
}

#[tokio::test]
async fn there_is_one_holder_even_within_one_pool() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("one_holder").max_size(1));
    let holders = AtomicUsize::new(0);
    let contend = async |by_drop| {
        for _ in 0..3 {
            let lock = pool.advisory_lock(7).await.unwrap();
            assert_eq!(holders.fetch_add(1, SeqCst), 0);
            assert!(pool.try_advisory_lock(7).await.unwrap().is_none());
            assert!(!is_lost(&lock));
            holders.fetch_sub(1, SeqCst);
            match by_drop {
                true => drop(lock),
                false => lock.release().await.unwrap(),
            }
        }
    };
    ends(join_all([true, false, true, false].map(contend))).await;
    cluster.wait_for_backends(0).await;
}

#[tokio::test]
async fn the_waiters_of_a_pool_share_a_connection_and_each_gets_its_turn() {
    let cluster = Cluster::builder()
        .setting("max_connections", 25)
        .start()
        .await;
    let (address, rival) = (Proxy::start(cluster.addr()).await, cluster.client().await);
    let all = "SELECT pg_advisory_lock(key) FROM generate_series(0, 19) AS key";
    rival.batch_execute(all).await.unwrap();
    let pool = pool(&address.url(), config("many_waiters").max_size(1));
    // One that is never polled again must not keep the others from their turn.
    let mut forgotten = Box::pin(pool.advisory_lock(19));
    assert!(within_polls(1, &mut forgotten).await.is_pending());
    let wait = async |n: i64| {
        let lock = pool.advisory_lock((n - 40).max(0)).await.unwrap();
        pool.execute("SELECT 1", &[]).await.unwrap();
        lock.release().await.unwrap();
    };
    let release = async {
        sleep(Duration::from_secs(2)).await;
        assert_eq!(pool.status().dedicated, 1);
        assert!(address.most_open() <= 2, "{}", address.most_open());
        let most = "SELECT pg_advisory_unlock(key) FROM generate_series(0, 18) AS key";
        rival.batch_execute(most).await.unwrap();
    };
    ends(async { tokio::join!(join_all((0..50).map(wait)), release) }).await;
}

#[tokio::test]
async fn many_free_locks_are_taken_though_together_they_outlast_acquire_timeout() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    address.connect_delay(Duration::from_millis(200));
    let brisk = config("free_locks").acquire_timeout(Duration::from_secs(3));
    let pool = pool(&address.url(), brisk);
    let locks = ends(join_all((0..20).map(|key| pool.try_advisory_lock(key)))).await;
    assert!(
        locks.iter().all(|lock| matches!(lock, Ok(Some(_)))),
        "{locks:?}"
    );
}

#[tokio::test]
async fn each_key_is_the_servers_own_and_is_free_once_released() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    address.latency(Duration::from_millis(20));
    let pool = pool(&address.url(), config("keys"));
    let other = cluster.client().await;
    let is_free = async |key: i64| -> bool {
        let sql = "SELECT pg_try_advisory_xact_lock($1)";
        other.query_one(sql, &[&key]).await.unwrap().get(0)
    };
    let keys = [i64::MIN, -1, 0, i64::MAX];
    let locks = join_all(keys.map(|key| pool.try_advisory_lock(key))).await;
    for (key, lock) in keys.into_iter().zip(locks) {
        assert!(!is_free(key).await);
        lock.unwrap().unwrap().release().await.unwrap();
        assert!(is_free(key).await);
    }
}

#[tokio::test]
async fn a_wait_that_is_cancelled_at_any_step_holds_nothing() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    address.latency(Duration::from_millis(5));
    let pool = pool(&address.url(), config("cancelled_wait"));
    let mut time = Duration::ZERO;
    while timeout(time, pool.advisory_lock(7)).await.is_err() {
        time += Duration::from_millis(4);
        eventually("its session is gone", || async {
            address.open() == 0 && cluster.backends().await == 0
        })
        .await;
    }
    assert!(time > Duration::from_millis(30), "{time:?}");

    let holder = ends(pool.advisory_lock(7)).await.unwrap();
    let wait = timeout(Duration::from_secs(1), pool.advisory_lock(7)).await;
    assert!(wait.is_err());
    holder.release().await.unwrap();
    cluster.wait_for_backends(0).await;
    assert!(has_locks(&cluster, 0).await);
}

#[tokio::test]
async fn an_idle_holder_keeps_it_for_a_minute_and_nobody_holds_back_vacuum() {
    let cluster = Cluster::start().await;
    let is_modern = version(&cluster).await >= 14;
    (cluster.set("default_transaction_isolation", "serializable")).await;
    let logs = [Logs::of("idle_holder"), Logs::of("idle_holder/lock")];
    let second = Duration::from_secs(1);
    let config = config("idle_holder").max_age(second).idle_timeout(second);
    let pool = pool(&cluster.url(), config.acquire_timeout(10 * second));
    let lock = pool.advisory_lock(7).await.unwrap();
    let waiter = pool.clone();
    let waiter = tokio::spawn(async move { waiter.advisory_lock(7).await });
    let rests_as = if is_modern {
        "idle"
    } else {
        "idle in transaction"
    };
    let both_rest = format!(
        "SELECT count(*) = 2 FROM pg_stat_activity WHERE state = '{rests_as}' \
         AND backend_xmin IS NULL AND application_name <> 'testkit'"
    );
    for _ in 0..4 {
        eventually("neither holds a snapshot", || cluster.value(&both_rest)).await;
        pool.reset();
        sleep(15 * second).await;
    }
    assert!(!is_lost(&lock) && !waiter.is_finished() && has_locks(&cluster, 1).await);
    drop(lock);
    assert!(!is_lost(&ends(waiter).await.unwrap().unwrap()));
    for logs in logs {
        assert_eq!(logs.at(Level::WARN), [""; 0]);
    }
    let log = cluster.log();
    assert!(!log.contains("WARNING") && !log.contains("ERROR"), "{log}");
}

#[tokio::test]
async fn a_refusal_of_the_server_reaches_the_caller() {
    let cluster = Cluster::start().await;
    let forbid = "CREATE USER app; REVOKE ALL ON FUNCTION pg_try_advisory_lock(int8) FROM PUBLIC";
    cluster.sql(forbid).await;
    let url = format!("postgres://app@{}/postgres", cluster.addr());
    let denied = pool(&url, config("lock_denied"));
    let error = ends(denied.advisory_lock(7)).await.unwrap_err();
    assert_eq!(error.code().unwrap().code(), "42501");

    let stranger = pool(&url.replace("app@", "nobody@"), config("lock_denied"));
    let refused = ends(stranger.advisory_lock(7)).await;
    assert_eq!(told(refused).0, ErrorKind::LoginRefused);
}
