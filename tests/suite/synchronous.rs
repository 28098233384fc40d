//! Commits that wait for an absent synchronous standby. A signal would make them visible without
//! their copy.

use std::time::Duration;

use futures_util::future::join_all;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, ErrorKind, PgPool};
use testkit::{Cluster, PgBouncer, Proxy, Shutdown, eventually};
use tokio::time::{sleep, timeout};

use crate::sessions::{SLEEP, sleeps};
use crate::support::{
    INSERT, cluster, config, count_numbers, drop_at, ends, pool, waiting_in, warm,
};

const UPSERT: &str = "INSERT INTO numbers VALUES ($1) ON CONFLICT DO NOTHING";

/// The server's warning about a cancelled wait is turned off, so that the pool cannot rely on it.
async fn primary() -> Cluster {
    let primary = cluster().await;
    primary.sql("ALTER TABLE numbers ADD PRIMARY KEY (n)").await;
    primary.set("client_min_messages", "error").await;
    primary
}

async fn absent_standby(primary: &Cluster) -> Cluster {
    let standby = primary.sync_standby().await;
    standby.stop(Shutdown::Fast).await;
    standby
}

async fn in_transaction(pool: &PgPool, n: i64) -> Result<u64, Error> {
    pool.transaction(async |tx| Ok(tx.execute(UPSERT, &[&n]).await?))
        .await
}

async fn assert_no_ok_until_the_standby_is_back(
    primary: &Cluster,
    standby: &Cluster,
    pool: &PgPool,
) {
    for _ in 0..3 {
        let statement = timeout(Duration::from_secs(1), pool.execute(UPSERT, &[&1_i64]));
        let transaction = timeout(Duration::from_secs(1), in_transaction(pool, 2));
        let (statement, transaction) = tokio::join!(statement, transaction);
        assert!(
            statement.is_err() && transaction.is_err(),
            "{statement:?} {transaction:?}"
        );
    }
    waiting_in(primary, "SyncRep", 2).await;
    assert_eq!(count_numbers(primary).await, 0);
    assert!(pool.status().size >= 2, "the two keep their slots");

    standby.start_again().await;
    ends(pool.execute(UPSERT, &[&1_i64])).await.unwrap();
    ends(in_transaction(pool, 2)).await.unwrap();
    eventually("every slot is back", || async {
        pool.status().size == pool.status().available
    })
    .await;
    assert_eq!(count_numbers(primary).await, 2);
}

#[tokio::test]
async fn a_write_that_times_out_and_is_repeated_gets_no_ok_without_its_standby() {
    let primary = primary().await;
    let pool = pool(&primary.url(), config("sync_timeouts"));
    // These connections are older than the standby, so their login saw none.
    warm(&pool, 8).await;
    let standby = absent_standby(&primary).await;
    assert_no_ok_until_the_standby_is_back(&primary, &standby, &pool).await;
}

#[tokio::test]
async fn behind_a_pooler_only_reads_are_cancelled() {
    let primary = primary().await;
    let standby = absent_standby(&primary).await;
    let bouncer = PgBouncer::start(&primary, "").await;
    let pool = pool(&bouncer.url(), config("sync_pooler"));
    drop_at(pool.execute(SLEEP, &[]), sleeps(&primary, 1)).await;
    sleeps(&primary, 0).await;
    assert_no_ok_until_the_standby_is_back(&primary, &standby, &pool).await;
}

#[tokio::test]
async fn a_write_that_is_still_running_is_cancelled() {
    let primary = primary().await;
    let _standby = absent_standby(&primary).await;
    let pool = pool(&primary.url(), config("sync_running").max_size(1));
    let slow = "INSERT INTO numbers SELECT 1 FROM pg_sleep(600)";
    drop_at(pool.execute(slow, &[]), sleeps(&primary, 1)).await;
    sleeps(&primary, 0).await;
    pool.query("SELECT 1", &[]).await.unwrap();
}

#[tokio::test]
async fn a_commit_outlasts_every_limit_of_the_pools_and_ends_in_ok() {
    let primary = primary().await;
    let standby = absent_standby(&primary).await;
    let proxy = Proxy::start(primary.addr()).await;
    let limit = Duration::from_millis(300);
    let pool = pool(
        &proxy.url(),
        config("sync_patient")
            .check_after_silence(limit)
            .silence_timeout(limit),
    );
    let (statement, transaction, ()) = tokio::join!(
        pool.execute(INSERT, &[&1_i64]),
        in_transaction(&pool, 2),
        async {
            eventually("the watchdog has asked four times", || async {
                proxy.attempts() >= 6
            })
            .await;
            standby.start_again().await;
        }
    );
    assert_eq!((statement.unwrap(), transaction.unwrap()), (1, 1));
}

#[tokio::test]
async fn close_leaves_waiting_commits_alone_and_calls_them_unknown() {
    let primary = primary().await;
    let _standby = absent_standby(&primary).await;
    let pool = pool(
        &primary.url(),
        config("sync_close").close_timeout(Duration::ZERO),
    );
    let borrowed = async { Ok(pool.get().await?.execute(INSERT, &[&3_i64]).await?) };
    let (statement, transaction, borrowed, ()) = tokio::join!(
        pool.execute(INSERT, &[&1_i64]),
        in_transaction(&pool, 2),
        borrowed,
        async {
            waiting_in(&primary, "SyncRep", 3).await;
            pool.close().await;
        }
    );
    for result in [statement, transaction, borrowed] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    }
    // Time for the watchdog to come by for the backends that it gave up on.
    sleep(Duration::from_secs(1)).await;
    waiting_in(&primary, "SyncRep", 3).await;
    assert_eq!(count_numbers(&primary).await, 0);
}

#[tokio::test]
async fn a_cancel_handle_spares_a_waiting_commit() {
    let primary = primary().await;
    let standby = absent_standby(&primary).await;
    let pool = pool(&primary.url(), config("sync_handle"));
    let client = pool.get().await.unwrap();
    let (written, ()) = tokio::join!(client.execute(INSERT, &[&1_i64]), async {
        waiting_in(&primary, "SyncRep", 1).await;
        client.cancel_handle().cancel().await.unwrap();
        sleep(Duration::from_millis(300)).await;
        assert_eq!(count_numbers(&primary).await, 0);
        standby.start_again().await;
    });
    assert_eq!(written.unwrap(), 1);
}

#[tokio::test]
async fn someone_elses_cancel_makes_the_outcome_unknown_even_for_idempotent_work() {
    let primary = primary().await;
    primary.set("client_min_messages", "notice").await;
    let _standby = absent_standby(&primary).await;
    let pool = pool(&primary.url(), config("sync_foreign"));
    let write = async |n: i64| match n {
        0 => pool.idempotent().execute(UPSERT, &[&n]).await,
        1 => in_transaction(&pool, n).await,
        _ => Ok(pool.get().await?.execute(UPSERT, &[&n]).await?),
    };
    let (results, ()) = tokio::join!(join_all((0..3).map(write)), async {
        waiting_in(&primary, "SyncRep", 3).await;
        primary
            .sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
            .await;
    });
    for result in results {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
        assert!(error.to_string().contains("synchronous standby"), "{error}");
    }
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn a_write_is_not_cancelled_when_the_pool_cannot_log_in_to_look() {
    let primary = primary().await;
    primary
        .sql("CREATE ROLE app LOGIN CONNECTION LIMIT 6; GRANT ALL ON numbers TO app")
        .await;
    let url = format!("postgres://app@{}/postgres", primary.addr());
    let pool = pool(&url, config("sync_blind").max_size(6));
    warm(&pool, 6).await;
    let standby = absent_standby(&primary).await;
    // The idle connections keep the role at its connection limit, so the watchdog cannot log in.
    assert_no_ok_until_the_standby_is_back(&primary, &standby, &pool).await;
}

#[tokio::test]
async fn behind_a_pooler_one_login_that_meets_a_standby_protects_the_older_connections() {
    let primary = primary().await;
    let bouncer = PgBouncer::start(&primary, "").await;
    let pool = pool(&bouncer.url(), config("sync_later"));
    warm(&pool, 7).await;
    let standby = absent_standby(&primary).await;
    warm(&pool, 8).await;
    assert_no_ok_until_the_standby_is_back(&primary, &standby, &pool).await;
}

#[tokio::test]
async fn a_cancel_handle_reaches_a_statement_that_writes_much_wal() {
    let primary = Cluster::builder()
        .setting("fsync", "on")
        .setting("wal_buffers", "64kB")
        .start()
        .await;
    primary.sql("CREATE TABLE texts (t text)").await;
    let _standby = primary.sync_standby().await;
    let pool = pool(&primary.url(), config("sync_bulk"));
    let bulk = "INSERT INTO texts SELECT repeat('x', 1500) \
        FROM generate_series(1, 500) a, generate_series(1, 500) b";
    let writes = "SELECT count(*) > 0 FROM pg_stat_activity \
        WHERE backend_xid IS NOT NULL AND wait_event ILIKE 'wal%'";
    for _ in 0..15 {
        let client = pool.get().await.unwrap();
        let (written, ()) = tokio::join!(client.execute(bulk, &[]), async {
            eventually("it writes WAL", || primary.value(writes)).await;
            client.cancel_handle().cancel().await.unwrap();
        });
        assert_eq!(written.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    }
}
