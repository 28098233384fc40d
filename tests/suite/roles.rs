//! Writable and read-only servers behind one address, with no `target_session_attrs`.

use std::time::Duration;

use mendpool::PgPool;
use mendpool::tokio_postgres::error::SqlState;
use testkit::{Level, Logs, Proxy, Shutdown, eventually};

use crate::support::{INSERT, Writers, cluster, config, on_standby, pool, scrape};

async fn assert_reads_only(pool: &PgPool) {
    pool.query("TABLE numbers", &[]).await.unwrap();
    let retries = pool.status().retries;
    let error = pool.execute(INSERT, &[&1_i64]).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::READ_ONLY_SQL_TRANSACTION));
    assert_eq!(pool.status().retries, retries, "it fails at once");
}

async fn assert_writes_resume(pool: &PgPool) {
    let write = || async { pool.execute(INSERT, &[&1_i64]).await.is_ok() };
    eventually("writes resume", write).await;
}

async fn assert_read_only_gauge(name: &str, expected: f64) {
    eventually(&format!("the gauge is {expected}"), || async {
        scrape(name).value("mendpool_read_only", &[("pool", name)]) == Some(expected)
    })
    .await;
}

#[tokio::test]
async fn stale_dns_lends_no_standby() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let address = Proxy::start(primary.addr()).await;
    let pool = pool(&address.url(), config("stale_dns"));
    let writers = Writers::start(&pool).await;
    address.point_to(standby.addr());
    primary.stop(Shutdown::Immediate).await;
    eventually("dials fail", || async { pool.status().connect_errors >= 8 }).await;
    standby.promote().await;
    writers.progress().await;
    let errors = writers.finish().await.errors;
    assert!(errors.len() <= 8, "{errors:#?}");
    assert!(!format!("{errors:?}").contains("read-only"), "{errors:#?}");
}

#[tokio::test]
async fn a_server_that_stays_read_only_serves_reads_until_it_is_writable_again() {
    let (logs, cluster) = (Logs::of("degraded"), cluster().await);
    let config = config("degraded").writable_timeout(Duration::from_millis(500));
    let pool = pool(&cluster.url(), config);
    assert_writes_resume(&pool).await;

    cluster.set("default_transaction_read_only", "on").await;
    pool.execute(INSERT, &[&1_i64]).await.unwrap_err();
    assert_reads_only(&pool).await;
    let warnings = logs.at(Level::WARN).join("\n");
    assert_eq!(
        warnings.matches("serving read-only").count(),
        1,
        "{warnings}"
    );
    assert_read_only_gauge("degraded", 1.0).await;

    // PostgreSQL 13 does not report the change. The search that follows a refusal finds it.
    assert_reads_only(&pool).await;
    cluster.set("default_transaction_read_only", "off").await;
    assert_writes_resume(&pool).await;
    assert_read_only_gauge("degraded", 0.0).await;
}

#[tokio::test]
async fn a_writer_that_starts_on_a_standby_counts_as_read_only_and_no_reader_does() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let on_standby = |name, options| {
        let config = config(name).writable_timeout(Duration::ZERO);
        pool(&format!("{}{options}", standby.url()), config)
    };
    let writer = on_standby("read_only_writer", "");
    let stray = on_standby("stray_write", "");
    let declared = on_standby("declared_reader", "?target_session_attrs=standby");
    let replicas = on_standby("replicas_reader", "");
    let reads = (pool(&primary.url(), config("their_primary")).scope()).replicas(&replicas);
    reads.query("TABLE numbers", &[]).await.unwrap();
    for pool in [
        &stray, &writer, &writer, &declared, &declared, &replicas, &replicas,
    ] {
        assert_reads_only(pool).await;
    }
    let read_only = [&writer, &stray, &declared, &replicas].map(|pool| pool.status().read_only);
    assert_eq!(read_only, [true, false, false, false]);
    assert_read_only_gauge("read_only_writer", 1.0).await;

    writer.reset();
    assert!(writer.status().read_only, "it outlasts the connections");
    standby.promote().await;
    assert_writes_resume(&writer).await;
    assert_read_only_gauge("read_only_writer", 0.0).await;
}

#[tokio::test]
async fn a_pool_that_starts_on_a_standby_reads_and_moves_only_for_writes() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let address = Proxy::start(standby.addr()).await;
    let moved = pool(&address.url(), config("starts_on_standby"));
    let in_place = pool(&standby.url(), config("aimed_at_replica"));
    for pool in [&moved, &in_place] {
        assert!(on_standby(pool).await);
        assert_reads_only(pool).await;
        assert_eq!((pool.status().connect_errors, pool.status().resets), (0, 0));
    }
    address.point_to(primary.addr());
    assert_writes_resume(&moved).await;
    standby.promote().await;
    assert_writes_resume(&in_place).await;
}

#[tokio::test]
async fn a_hook_may_turn_off_a_read_only_default() {
    let cluster = crate::support::cluster().await;
    cluster.set("default_transaction_read_only", "on").await;
    for clean in [false, true] {
        let postgres = mendpool::Postgres::new(&cluster.url()).unwrap();
        let postgres = postgres.clean_on_return(clean).on_connect(|client| {
            let writable = "SET default_transaction_read_only = off";
            Box::pin(async { Ok(client.batch_execute(writable).await?) })
        });
        let config = config("hook_writes").acquire_timeout(Duration::from_secs(10));
        let pool = mendpool::Pool::with_backend(postgres, config.max_size(1)).unwrap();
        for n in 0..3_i64 {
            pool.execute(INSERT, &[&n]).await.unwrap();
        }
        assert_eq!(pool.status().opened, 1);
    }
}
