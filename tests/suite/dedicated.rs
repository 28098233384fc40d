//! What the connections of the listener, the lock, the heartbeat and the slot watch have in common.

use std::time::Duration;

use futures_util::FutureExt;
use mendpool::cdc::{Heartbeat, HeartbeatConfig, SlotWatch, SlotWatchConfig};
use mendpool::postgres::{Credentials, Pooler};
use mendpool::{ErrorKind, PgPool, Pool, Postgres};
use testkit::{Cluster, Mode, PgBouncer, PgPoolII, Proxy, eventually};
use tokio::runtime::Builder;
use tokio::time::sleep;

use crate::listening::{GAP, assert_hears, next};
use crate::locks::is_lost;
use crate::support::{config, ends, has_locks, pool, scrape, told};

fn behind_session_pooler(url: &str) -> PgPool {
    let postgres = Postgres::new(url).unwrap().pooler(Pooler::Session);
    Pool::with_backend(postgres, config("session_pooler")).unwrap()
}

#[tokio::test]
async fn all_four_log_in_as_the_pool_does_beyond_its_limit_and_end_with_it() {
    let rule = "host all all samenet password";
    let cluster = Cluster::builder().hba(rule).start().await;
    cluster
        .sql("CREATE USER app SUPERUSER PASSWORD 'token'")
        .await;
    let address = Proxy::start(cluster.addr()).await;
    let postgres = Postgres::new(&address.url())
        .unwrap()
        .credentials(async || Ok(Credentials::password("token").user("app")))
        .on_connect(|client| {
            Box::pin(async {
                Ok(client
                    .batch_execute("SET application_name = hooked")
                    .await?)
            })
        });
    let pool = Pool::with_backend(postgres, config("dedicated").max_size(1)).unwrap();
    let gauge_becomes = async |count: usize| {
        eventually(&format!("the gauge is {count}"), || async {
            let labels = [("pool", "dedicated")];
            let scraped = scrape("dedicated").value("mendpool_dedicated_connections", &labels);
            scraped == Some(count as f64) && pool.status().dedicated == count
        })
        .await;
    };

    let _heartbeat = Heartbeat::start(&pool, HeartbeatConfig::default()).unwrap();
    let _watch = SlotWatch::start(&pool, SlotWatchConfig::default()).unwrap();
    let mut listener = pool.listen(["a"]).await.unwrap();
    let lock = pool.advisory_lock(7).await.unwrap();
    gauge_becomes(4).await;
    assert_eq!(pool.status().size, 0);
    pool.query("SELECT 1", &[]).await.unwrap();
    let hooked = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'hooked'";
    assert_eq!(cluster.value::<i64>(hooked).await, 5);

    let extra = pool.listen(["b"]).await.unwrap();
    gauge_becomes(5).await;
    drop(extra);
    gauge_becomes(4).await;

    let (waited, ()) = tokio::join!(pool.advisory_lock(7), async {
        gauge_becomes(5).await;
        pool.close().await;
    });
    assert_eq!(told(waited).0, ErrorKind::Closed);
    assert!(is_lost(&lock) && has_locks(&cluster, 0).await);
    assert_eq!(told(listener.recv().await).0, ErrorKind::Closed);
    assert_eq!(pool.status().dedicated, 0);
    gauge_becomes(0).await;
    cluster.wait_for_backends(0).await;
    assert_eq!(told(pool.listen(["a"]).await).0, ErrorKind::Closed);
    assert_eq!(told(pool.try_advisory_lock(7).await).0, ErrorKind::Closed);
}

#[tokio::test]
async fn a_pool_that_was_built_only_for_one_of_them_lasts_as_long() {
    let cluster = Cluster::start().await;
    let direct = || pool(&cluster.url(), config("only_for_this"));
    let mut listener = direct().listen(["a"]).await.unwrap();
    let lock = direct().advisory_lock(7).await.unwrap();
    assert_hears(&mut listener, &cluster, "a").await;
    assert!(!is_lost(&lock));
    drop((listener, lock));
    cluster.wait_for_backends(0).await;
}

#[tokio::test]
async fn both_follow_their_address_to_another_cluster_with_no_reset() {
    let old = Cluster::start().await;
    let new = Cluster::builder().unrelated().start().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("address_moved"));
    let (mut listener, lock) = tokio::try_join!(pool.listen(["a"]), pool.advisory_lock(7)).unwrap();
    address.point_to(new.addr());
    ends(lock.lost()).await;
    assert_eq!(next(&mut listener).await, GAP);
    assert_hears(&mut listener, &new, "a").await;
}

#[tokio::test]
async fn both_say_so_when_their_runtime_has_ended() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("ended_runtime"));
    let started = tokio::task::spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { tokio::try_join!(pool.listen(["a"]), pool.advisory_lock(7)) })
    });
    let (mut listener, lock) = started.await.unwrap().unwrap();
    assert!(is_lost(&lock));
    assert_eq!(told(ends(listener.recv()).await).0, ErrorKind::Closed);
    cluster.wait_for_backends(0).await;
}

#[tokio::test]
async fn neither_panics_on_a_thread_with_no_runtime() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("no_runtime"));
    let (mut listener, lock) = tokio::try_join!(pool.listen(["a"]), pool.advisory_lock(7)).unwrap();
    let thread = std::thread::spawn(move || {
        assert!(!is_lost(&lock) && listener.recv().now_or_never().is_none());
        [
            told(listener.listen(["b"]).now_or_never().unwrap()).0,
            told(lock.release().now_or_never().unwrap()).0,
            told(pool.listen(["b"]).now_or_never().unwrap()).0,
            told(pool.advisory_lock(8).now_or_never().unwrap()).0,
        ]
    });
    assert_eq!(thread.join().unwrap(), [ErrorKind::Config; 4]);
    cluster.wait_for_backends(0).await;
}

#[tokio::test]
async fn close_does_not_wait_for_a_silent_link() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let never = Duration::from_secs(3600);
    let config = config("silent_close").close_timeout(never);
    let pool = pool(&address.url(), config.silence_timeout(never));
    let _both = tokio::try_join!(pool.listen(["a"]), pool.advisory_lock(7)).unwrap();
    address.on_connect(Mode::Hold);
    address.black_hole();
    let sent = address.bytes_to_server();
    eventually("a probe is out", || async {
        address.bytes_to_server() > sent
    })
    .await;
    ends(pool.close()).await;
    assert_eq!(pool.status().dedicated, 0);
}

#[tokio::test]
async fn transaction_mode_is_refused_with_the_cure() {
    let cluster = Cluster::start().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let nowhere = Proxy::start(cluster.addr()).await;
    nowhere.on_connect(Mode::Hold);
    for url in [bouncer.url(), nowhere.url() + "?pgbouncer=true"] {
        let pool = pool(&url, config("transaction_mode"));
        let errors = [
            pool.listen(["a"]).await.unwrap_err(),
            pool.advisory_lock(7).await.unwrap_err(),
            pool.try_advisory_lock(7).await.unwrap_err(),
        ];
        for error in errors {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Config, "{text}");
            assert!(text.contains("direct pool") && text.contains("Pooler::Session"));
        }
    }
    assert_eq!(nowhere.attempts(), 0);
    assert!(has_locks(&cluster, 0).await);
}

#[tokio::test]
async fn both_work_behind_pgbouncer_in_session_mode() {
    let cluster = Cluster::start().await;
    let bouncer = PgBouncer::start(&cluster, "pool_mode = session").await;
    let address = Proxy::start(bouncer.addr()).await;
    let pool = behind_session_pooler(&address.url());
    let mut listener = pool.listen(["a"]).await.unwrap();
    assert_hears(&mut listener, &cluster, "a").await;
    let lock = pool.advisory_lock(7).await.unwrap();
    assert!(pool.try_advisory_lock(7).await.unwrap().is_none());
    drop(lock);
    // The drop must free the lock. If the lease did, the server would log a timeout.
    eventually("it is freed", || has_locks(&cluster, 0)).await;
    assert!(!cluster.log().contains("timeout"));

    let lock = pool.advisory_lock(7).await.unwrap();
    address.black_hole();
    ends(lock.lost()).await;
    assert_eq!(next(&mut listener).await, GAP);
    assert_hears(&mut listener, &cluster, "a").await;
    eventually("it is freed", || has_locks(&cluster, 0)).await;
}

#[tokio::test]
async fn both_stay_on_the_primary_behind_pgpool() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let pgpool = PgPoolII::start(&[(&standby, 1), (&primary, 0)]).await;
    let pool = behind_session_pooler(&pgpool.url());
    let mut listener = pool.listen(["a"]).await.unwrap();
    let lock = pool.advisory_lock(7).await.unwrap();
    // Longer than the lease, whose timeout must not end the pooler's session on the standby.
    sleep(Duration::from_secs(23)).await;
    assert_hears(&mut listener, &primary, "a").await;
    assert!(!is_lost(&lock) && has_locks(&primary, 1).await && has_locks(&standby, 0).await);
    lock.release().await.unwrap();
}
