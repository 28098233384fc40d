//! Servers that refuse the pool's own questions, as hosted ones do.

use std::time::Duration;

use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, PgPool, Pool, Postgres};
use testkit::{Cluster, Mode, Proxy, Rules, Shutdown, StandIn};

use crate::support::{
    INSERT, as_app, cluster, config, count_numbers, drop_at, ends, pool, waiting_in, warm,
};

const WAL: &str = "FUNCTION pg_current_wal_lsn, pg_walfile_name";
const CONTROL: &str = "FUNCTION pg_control_system";
const RECOVERY: &str = "FUNCTION pg_is_in_recovery";
const SETTINGS: &str = "pg_settings";
const ACTIVITY: &str = "pg_stat_activity";
const THE_REST: &str = "FUNCTION pg_backend_pid, pg_postmaster_start_time, current_setting(text)";

async fn withholding(objects: &[&str]) -> Cluster {
    let cluster = cluster().await;
    cluster
        .sql("CREATE USER app; GRANT ALL ON numbers TO app")
        .await;
    for object in objects {
        cluster
            .sql(&format!("REVOKE ALL ON {object} FROM PUBLIC"))
            .await;
    }
    cluster
}

fn refusals(cluster: &Cluster) -> usize {
    cluster.log().matches("permission denied").count()
}

async fn write_in_own_read_only(pool: &PgPool) {
    let transaction = pool.scope().read_only();
    let write =
        transaction.transaction(async |tx| Ok::<_, Error>(tx.execute(INSERT, &[&0_i64]).await?));
    let error = write.await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::READ_ONLY_SQL_TRANSACTION));
}

#[tokio::test]
async fn any_question_may_be_refused_and_is_then_not_asked_again() {
    let all = [WAL, CONTROL, RECOVERY, SETTINGS, THE_REST];
    for objects in all.chunks(1).chain([&all[..]]) {
        let cluster = withholding(objects).await;
        let lossy = StandIn::start(cluster.addr(), Rules::OldSupavisor).await;
        for url in [cluster.url(), lossy.url()] {
            let url = as_app(url) + "?target_session_attrs=read-write";
            let postgres = Postgres::new(&url).unwrap();
            let postgres = postgres.on_connect(|_| Box::pin(async { Ok(()) }));
            let pool = Pool::with_backend(postgres, config("withheld")).unwrap();
            let round = async || {
                ends(pool.execute(INSERT, &[&1_i64])).await.unwrap();
                write_in_own_read_only(&pool).await;
                let locking = pool.query("SELECT count(*) FROM numbers FOR UPDATE", &[]);
                let error = locking.await.unwrap_err();
                assert_eq!(error.code(), Some(&SqlState::FEATURE_NOT_SUPPORTED));
            };
            let before = refusals(&cluster);
            round().await;
            let after_one = refusals(&cluster);
            warm(&pool, 4).await;
            round().await;
            assert!(
                before < after_one && after_one == refusals(&cluster),
                "{objects:?}"
            );
            let status = pool.status();
            assert_eq!(
                (status.retries, status.closed, status.connect_errors),
                (0, 0, 0)
            );
        }
        assert_eq!((count_numbers(&cluster).await, lossy.losses()), (4, 0));
    }
}

#[tokio::test]
async fn a_passing_error_is_not_taken_for_a_refusal() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("passing"));
    proxy.replace_reply_to(b"pg_backend_pid", "XX000");
    let first = pool.get().await.unwrap();
    first.check_connection().await.unwrap();
    let before = proxy.packets_to_server();
    let _second = pool.get().await.unwrap();
    // The request for TLS, the startup message, all the questions at once, and one that nobody awaits.
    assert!(proxy.packets_to_server() - before <= 4);
}

#[tokio::test]
async fn a_fenced_primary_is_left_without_pg_settings() {
    for clean in [false, true] {
        let (old, new) = tokio::join!(withholding(&[SETTINGS]), withholding(&[SETTINGS]));
        let proxy = Proxy::start(old.addr()).await;
        let postgres = Postgres::new(&as_app(proxy.url()))
            .unwrap()
            .clean_on_return(clean);
        let postgres = postgres.on_connect(|_| Box::pin(async { Ok(()) }));
        let pool = Pool::with_backend(postgres, config("fenced_unseen")).unwrap();
        warm(&pool, 4).await;
        old.set("default_transaction_read_only", "on").await;
        proxy.point_to(new.addr());
        for n in 0..8_i64 {
            pool.execute(INSERT, &[&n]).await.unwrap();
        }
        assert_eq!(count_numbers(&new).await, 8);
    }
}

#[tokio::test]
async fn a_standby_is_known_without_the_recovery_functions() {
    let primary = withholding(&[RECOVERY]).await;
    let standby = primary.standby().await;
    for (target, port) in [("primary", primary.port()), ("standby", standby.port())] {
        let hosts = format!("{},{}", standby.addr(), primary.addr());
        let url = format!("postgres://app@{hosts}/postgres?target_session_attrs={target}");
        let pool = pool(&url, config("no_recovery"));
        let row = pool.query_one("SELECT inet_server_port()", &[]).await;
        assert_eq!(row.unwrap().get::<_, i32>(0), i32::from(port));
    }
}

#[tokio::test]
async fn a_dropped_write_is_cancelled_without_a_look_at_it() {
    for object in [ACTIVITY, RECOVERY] {
        let cluster = withholding(&[object]).await;
        let pool = pool(&as_app(cluster.url()), config("unseen_cancel"));
        let mut counts = Vec::new();
        for _ in 0..2 {
            let write = pool.execute("INSERT INTO numbers SELECT 1 FROM pg_sleep(600)", &[]);
            drop_at(write, waiting_in(&cluster, "PgSleep", 1)).await;
            waiting_in(&cluster, "PgSleep", 0).await;
            counts.push(refusals(&cluster));
        }
        assert_eq!(counts[0], counts[1]);
    }
}

/// `behind` runs while the connection is cut off.
async fn assert_silence_is_ended(
    objects: &[&str],
    behind: impl AsyncFnOnce(&Cluster, &Proxy) -> Option<Cluster>,
) {
    let primary = withholding(objects).await;
    let proxy = Proxy::start(primary.addr()).await;
    let config = config("no_timeline").check_after_silence(Duration::from_millis(300));
    let pool = pool(&as_app(proxy.url()), config);
    let client = pool.get().await.unwrap();
    proxy.on_connect(Mode::Refuse);
    proxy.black_hole();
    let _new_primary = behind(&primary, &proxy).await;
    proxy.on_connect(Mode::Forward);
    let error = ends(client.batch_execute("SELECT 1")).await.unwrap_err();
    assert!(format!("{error:?}").contains("no longer has"), "{error:?}");
}

#[tokio::test]
async fn a_restart_is_evidence_without_the_timeline_or_the_clusters_id() {
    assert_silence_is_ended(&[WAL, CONTROL], async |primary, _| {
        primary.restart(Shutdown::Fast).await;
        None
    })
    .await;
}

#[tokio::test]
async fn another_primary_of_the_cluster_is_evidence_without_the_timeline() {
    assert_silence_is_ended(&[WAL], async |primary, proxy| {
        let standby = primary.standby().await;
        standby.promote().await;
        proxy.point_to(standby.addr());
        Some(standby)
    })
    .await;
}

#[tokio::test]
async fn a_standby_or_an_unknown_server_is_no_evidence() {
    let slow_query_survives = async |ours: &Cluster, other: &Cluster| {
        let proxy = Proxy::start(ours.addr()).await;
        let config = config("no_evidence").check_after_silence(Duration::from_millis(300));
        let pool = pool(&as_app(proxy.url()), config);
        let client = pool.get().await.unwrap();
        proxy.point_to(other.addr());
        client.batch_execute("SELECT pg_sleep(4)").await.unwrap();
        assert!(proxy.attempts() > 2);
    };
    let (known, nameless) = tokio::join!(withholding(&[WAL]), withholding(&[WAL, CONTROL]));
    let (standby, other) = tokio::join!(known.standby(), withholding(&[WAL, CONTROL]));
    tokio::join!(
        slow_query_survives(&known, &standby),
        slow_query_survives(&nameless, &other)
    );
}
