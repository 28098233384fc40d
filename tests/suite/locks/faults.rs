//! A holder hears of every loss, and the server frees what a silent one held.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use mendpool::postgres::AdvisoryLock;
use mendpool::{ErrorKind, Outcome, Pool, Postgres};
use testkit::{Cluster, Level, Logs, Mode, Namespace, Proxy, Shutdown, eventually};
use tokio::runtime::Builder;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep};

use super::is_lost;
use crate::support::{config, drop_at, ends, has_locks, pool, told};

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test]
async fn a_terminated_holder_hears_of_it_and_does_not_take_it_again() {
    let cluster = Cluster::start().await;
    let logs = Logs::of("terminated_holder");
    let pool = pool(&cluster.url(), config("terminated_holder"));
    let lock = pool.advisory_lock(7).await.unwrap();
    cluster.terminate_backends().await;
    ends(lock.lost()).await;
    sleep(3 * SECOND).await;
    assert!(is_lost(&lock) && has_locks(&cluster, 0).await);
    let warning = "lost an advisory lock pool=terminated_holder key=7 reason=shutdown";
    assert_eq!(logs.at(Level::WARN), [warning]);

    let successor = pool.try_advisory_lock(7).await.unwrap().unwrap();
    let unconfirmed = (ErrorKind::Unreachable, Outcome::Unknown);
    assert_eq!(told(lock.release().await), unconfirmed);
    assert!(!is_lost(&successor) && has_locks(&cluster, 1).await);
}

#[tokio::test]
async fn a_read_only_server_takes_it_away_and_gives_none() {
    let cluster = Cluster::start().await;
    let standby = cluster.standby().await;
    let config = config("lock_read_only").acquire_timeout(3 * SECOND);
    // A session that the app has made read-only says nothing of its server.
    let postgres = Postgres::new(&cluster.url()).unwrap().on_connect(|client| {
        Box::pin(async {
            Ok(client
                .batch_execute("SET default_transaction_read_only = on")
                .await?)
        })
    });
    let hooked = Pool::with_backend(postgres, config.clone()).unwrap();
    let plain = pool(&cluster.url(), config.clone());
    let locks = [hooked.advisory_lock(1).await, plain.advisory_lock(2).await].map(Result::unwrap);
    sleep(3 * SECOND).await;
    assert!(!locks.iter().any(is_lost));

    cluster.set("default_transaction_read_only", "on").await;
    for lock in &locks {
        ends(lock.lost()).await;
    }
    eventually("they are freed", || has_locks(&cluster, 0)).await;
    for server in [&cluster, &standby] {
        let pool = pool(&server.url(), config.clone());
        let error = pool.try_advisory_lock(3).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("read-only"), "{error}");
    }
}

#[tokio::test]
async fn a_later_timeline_takes_it_away_also_after_a_reset() {
    let old = Cluster::start().await;
    let new = old.standby().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("lock_superseded"));
    let lock = pool.advisory_lock(7).await.unwrap();
    pool.reset();
    // A brief session after the reset must not stop the watchdog from looking for a promotion.
    assert!(pool.try_advisory_lock(7).await.unwrap().is_none());
    eventually("it has closed", || async { address.terminates() >= 1 }).await;
    new.promote().await;
    address.point_to(new.addr());
    ends(lock.lost()).await;
    let _again = pool.try_advisory_lock(7).await.unwrap().unwrap();
    assert!(has_locks(&new, 1).await);
    eventually("the old one is freed", || has_locks(&old, 0)).await;
}

#[tokio::test]
async fn a_pool_that_is_reset_to_another_cluster_still_has_one_holder() {
    move_to_another_cluster(async |lock| ends(lock.lost()).await).await;
}

#[tokio::test]
async fn a_waiter_does_not_win_on_a_server_that_its_pool_has_left() {
    move_to_another_cluster(async |lock| drop(lock)).await;
}

async fn move_to_another_cluster(holder_goes: impl AsyncFnOnce(AdvisoryLock)) {
    let old = Cluster::start().await;
    let new = Cluster::builder().unrelated().start().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("lock_moved"));
    let lock = pool.advisory_lock(7).await.unwrap();
    // The reset then comes between the waiter's login and its first try.
    address.latency(Duration::from_millis(100));
    let (next, ()) = tokio::join!(ends(pool.advisory_lock(7)), async {
        eventually("it waits", || async { pool.status().dedicated == 2 }).await;
        address.point_to(new.addr());
        address.connect_delay(Duration::from_secs(1));
        pool.reset();
        holder_goes(lock).await;
    });
    let next = next.unwrap();
    assert!(has_locks(&new, 1).await);
    eventually("the old one is freed", || has_locks(&old, 0)).await;
    assert!(!is_lost(&next));
}

/// With `Hold` the holder's pool cannot reach the server at all, and only the lease frees the lock.
async fn black_hole(new_connections: Mode, server_says: &str) {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let cut_off = pool(&address.url(), config("lock_black_hole"));
    let lock = cut_off.advisory_lock(7).await.unwrap();
    address.on_connect(new_connections);
    address.black_hole();
    let other = pool(&cluster.url(), config("lock_black_hole"));
    let _successor = ends(other.advisory_lock(7)).await.unwrap();
    assert!(is_lost(&lock));
    assert!(cluster.log().contains(server_says), "{}", cluster.log());
}

#[tokio::test]
async fn a_black_holed_holder_gives_up_before_its_pool_frees_the_lock() {
    black_hole(Mode::Forward, "administrator command").await;
}

#[tokio::test]
async fn a_holder_that_is_cut_off_gives_up_before_the_server_frees_the_lock() {
    black_hole(Mode::Hold, "timeout").await;
}

/// The server's own TCP settings would end the holder's session within 6 s.
async fn lose_packets(settings: &[(&str, u32)], on_connect: &'static str) {
    let namespace = Namespace::new().await;
    let mut builder = Cluster::builder().namespace(&namespace);
    for (name, value) in settings {
        builder = builder.setting(name, value);
    }
    let cluster = builder.start().await;
    let postgres = Postgres::new(&cluster.url())
        .unwrap()
        .on_connect(move |client| {
            Box::pin(async move { Ok(client.batch_execute(on_connect).await?) })
        });
    let cut_off = Pool::with_backend(postgres, config("lock_packet_loss")).unwrap();
    let (socket, port) = (cluster.socket_dir().display(), cluster.port());
    let local = format!("host={socket} port={port} user=postgres");
    let other = pool(&local, config("lock_packet_loss"));
    let lock = cut_off.advisory_lock(7).await.unwrap();
    namespace.drop_packets().await;
    let began = Instant::now();
    other.execute("NOTIFY unacknowledged", &[]).await.unwrap();
    let lost = async {
        lock.lost().await;
        began.elapsed()
    };
    let taken = async {
        let _successor = other.advisory_lock(7).await.unwrap();
        began.elapsed()
    };
    let (lost, taken) = ends(async { tokio::join!(lost, taken) }).await;
    println!("lost after {lost:?}, and taken after {taken:?}");
    assert!(lost < taken);
}

#[tokio::test]
#[ignore = "needs root: a network namespace"]
async fn the_servers_keepalives_do_not_free_it_before_its_holder_gives_up() {
    let keepalives = [
        ("tcp_keepalives_idle", 3),
        ("tcp_keepalives_interval", 1),
        ("tcp_keepalives_count", 3),
    ];
    lose_packets(&keepalives, "SELECT").await;
}

#[tokio::test]
#[ignore = "needs root: a network namespace"]
async fn the_servers_tcp_user_timeout_does_not_free_it_before_its_holder_gives_up() {
    // The notification stands for a reply that is lost on its way.
    lose_packets(&[("tcp_user_timeout", 2000)], "LISTEN unacknowledged").await;
}

#[tokio::test]
async fn a_lock_whose_winner_never_hears_of_it_is_freed() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let pool = pool(&address.url(), config("unheard_win"));
    address.hold_reply_to(b"pg_try_advisory_lock");
    drop_at(pool.advisory_lock(7), async {
        eventually("it is taken", || has_locks(&cluster, 1)).await;
        address.on_connect(Mode::Hold);
        address.black_hole();
    })
    .await;
    eventually("it is freed", || has_locks(&cluster, 0)).await;
}

#[tokio::test]
async fn a_holder_whose_runtime_stands_still_gives_up_in_time() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("stalled_runtime"));
    let taken = spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        (runtime.block_on(pool.advisory_lock(7)).unwrap(), runtime)
    });
    let (lock, runtime) = taken.await.unwrap();
    ends(lock.lost()).await;
    let was_still_held = has_locks(&cluster, 1).await;
    eventually("it is freed", || has_locks(&cluster, 0)).await;
    runtime.shutdown_background();
    assert!(was_still_held);
}

#[tokio::test]
async fn a_short_stall_of_the_server_leaves_it_held() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("short_stall"));
    let lock = pool.advisory_lock(7).await.unwrap();
    let began = Instant::now();
    cluster.freeze();
    sleep(6 * SECOND).await;
    cluster.thaw();
    tokio::time::sleep_until(began + 14 * SECOND).await;
    assert!(!is_lost(&lock) && has_locks(&cluster, 1).await);
}

#[tokio::test]
async fn three_contenders_have_one_leader_after_a_failover() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let address = Proxy::start(primary.addr()).await;
    let (leaders, terms) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let mut contenders = JoinSet::new();
    for _ in 0..3 {
        let config = config("contender").writable_timeout(Duration::ZERO);
        let pool = pool(&address.url(), config.acquire_timeout(2 * SECOND));
        let (leaders, terms) = (leaders.clone(), terms.clone());
        contenders.spawn(async move {
            let mut has_led = false;
            loop {
                let lock = match pool.advisory_lock(7).await {
                    Ok(lock) => lock,
                    Err(_) if has_led => continue,
                    Err(error) => panic!("a waiter gave up: {error}"),
                };
                assert_eq!(leaders.fetch_add(1, SeqCst), 0);
                terms.fetch_add(1, SeqCst);
                lock.lost().await;
                leaders.fetch_sub(1, SeqCst);
                has_led = true;
            }
        });
    }
    let all_contend = "SELECT count(*) = 3 FROM pg_stat_activity WHERE query LIKE '/*NO%' \
        AND now() - backend_start > '1 s'";
    eventually("all contend", || primary.value(all_contend)).await;

    address.point_to(standby.addr());
    primary.stop(Shutdown::Immediate).await;
    eventually("nobody leads", || async { leaders.load(SeqCst) == 0 }).await;
    sleep(4 * SECOND).await;
    assert_eq!(terms.load(SeqCst), 1, "a standby's lock counts for nothing");
    standby.promote().await;
    eventually("all contend again", || standby.value(all_contend)).await;
    assert_eq!((leaders.load(SeqCst), terms.load(SeqCst)), (1, 2));
    assert!(has_locks(&standby, 1).await && contenders.try_join_next().is_none());
}
