//! The cleaning goes in front of the next borrower's first request.

use std::time::Duration;

use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, Outcome, PgPool};
use testkit::{Cluster, Proxy, Withheld, eventually};

use super::{SCHEMA, TENANT, seen_by_next};
use crate::sessions::{hooked, single, text};
use crate::support::{INSERT, as_app, cluster, config, ends, has_locks, pool};

const DIRTY: &str = "SELECT become('x')";

/// Returns a connection whose session has a tenant.
async fn dirty(pool: &PgPool) {
    let client = pool.get().await.unwrap();
    client.batch_execute(DIRTY).await.unwrap();
}

async fn with_schema() -> Cluster {
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    cluster
}

/// Runs `work` with no time passing, so that the cleaning's own timer cannot come first.
async fn at_once<T>(work: impl Future<Output = T>) -> T {
    tokio::time::pause();
    // The paused clock stands still while a blocking task runs.
    let (done, wait) = std::sync::mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || wait.recv_timeout(Duration::from_secs(60)));
    let output = work.await;
    tokio::time::resume();
    drop(done);
    output
}

#[tokio::test]
async fn a_call_and_the_cleaning_before_it_take_one_round_trip() {
    let cluster = with_schema().await;
    let proxy = Proxy::start(cluster.addr()).await;
    for hook in ["", "SET ROLE guest; SET statement_timeout = '60s'"] {
        let pool = single(hooked(&proxy.url(), hook), config("one_round_trip"));
        pool.query(DIRTY, &[]).await.unwrap();
        at_once(async {
            pool.query(DIRTY, &[]).await.unwrap();
            let before = proxy.packets_to_server();
            for _ in 0..10 {
                pool.query(DIRTY, &[]).await.unwrap();
                pool.scope().batch_execute(DIRTY).await.unwrap();
            }
            assert_eq!(proxy.packets_to_server() - before, 20);
        })
        .await;
    }
}

#[tokio::test]
async fn the_old_state_does_not_come_back_when_the_next_request_fails() {
    let cluster = with_schema().await;
    let pool = pool(&cluster.url(), config("stays_clean").max_size(1));
    dirty(&pool).await;
    at_once(async {
        for first in ["SELECT 1 / 0", "BEGIN", "VACUUM numbers", "nonsense"] {
            for is_simple in [true, false] {
                dirty(&pool).await;
                let client = pool.get().await.unwrap();
                let has_failed = match is_simple {
                    true => client.batch_execute(first).await.is_err(),
                    false => client.execute_typed(first, &[]).await.is_err(),
                };
                assert_eq!(has_failed, !first.starts_with(['B', 'V']), "{first}");
                client.batch_execute("ROLLBACK").await.unwrap();
                assert_eq!(text(&client, TENANT).await, "", "{first}");
            }
        }
    })
    .await;
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn nothing_runs_behind_a_cleaning_that_fails() {
    let cluster = with_schema().await;
    cluster
        .sql("CREATE USER app; GRANT ALL ON numbers TO app")
        .await;
    let unlock = "EXECUTE ON FUNCTION pg_advisory_unlock_all";
    cluster.sql(&format!("REVOKE {unlock} FROM PUBLIC")).await;
    let url = as_app(cluster.url());
    let pool = pool(&url, config("failed_cleaning").max_size(1));
    let write = "INSERT INTO numbers VALUES (1)";
    for is_simple in [true, false] {
        pool.get().await.unwrap().check_connection().await.unwrap();
        let (first, second) = at_once(async {
            dirty(&pool).await;
            let client = pool.get().await.unwrap();
            let send = async || match is_simple {
                true => client.batch_execute(write).await,
                false => client.execute_typed(write, &[]).await.map(drop),
            };
            tokio::join!(biased; send(), send())
        })
        .await;
        for error in [first.unwrap_err(), second.unwrap_err()] {
            assert_eq!(error.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE));
            assert_eq!(Error::from(error).outcome(), Outcome::NotApplied);
        }
    }
    dirty(&pool).await;
    let own = "INSERT INTO numbers SELECT $1 WHERE current_setting('app.tenant', true) IS NULL";
    pool.execute(own, &[&2_i64]).await.unwrap();
    assert_eq!(
        (cluster.numbers().await, pool.status().resets),
        (vec![2], 0)
    );
}

#[tokio::test]
async fn nothing_runs_behind_a_cleaning_that_is_cut() {
    let cluster = with_schema().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("cut_cleaning").max_size(1));
    proxy.withhold_request(b"pg_advisory_unlock_all", Withheld::WholePiece, None);
    dirty(&pool).await;
    let read = format!("SELECT {TENANT}");
    let seen = ends(pool.query_one(&read, &[])).await.unwrap();
    assert_eq!((seen.get(0), pool.status().opened), ("", 2));
}

#[tokio::test]
async fn a_tight_timeout_that_was_left_fails_no_later_borrower() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("tight_timeout").max_size(1));
    for n in 0..200_i64 {
        // It can hit the statement that sets it.
        let _ = pool.execute("SET statement_timeout = 1", &[]).await;
        pool.get()
            .await
            .unwrap()
            .execute(INSERT, &[&n])
            .await
            .unwrap();
    }
    let timeout = seen_by_next(&pool, "current_setting('statement_timeout')").await;
    assert_eq!((&*timeout, cluster.numbers().await.len()), ("0", 200));
}

#[tokio::test]
async fn a_lock_is_freed_though_the_next_borrower_sends_nothing_and_then_all_is_quiet() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("silent_borrower").max_size(1));
    pool.execute("SELECT pg_advisory_lock(1)", &[])
        .await
        .unwrap();
    let _silent = pool.get().await.unwrap();
    eventually("the lock is free", || has_locks(&cluster, 0)).await;
    let idle =
        "SELECT count(*) = 1 FROM pg_stat_activity WHERE state = 'idle' AND query ~ 'mendpool'";
    eventually("the session is idle", || cluster.value::<bool>(idle)).await;
    let before = proxy.bytes_to_server();
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(proxy.bytes_to_server(), before);
}

#[tokio::test]
async fn the_last_borrowers_isolation_level_holds_up_nobody() {
    let cluster = cluster().await;
    let reader = hooked(&cluster.url(), "SET default_transaction_read_only = on");
    let (pool, writer) = (single(reader, config("deferrable")), cluster.client().await);
    let write = "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO numbers VALUES (1)";
    writer.batch_execute(write).await.unwrap();
    let set = "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, DEFERRABLE";
    pool.scope().batch_execute(set).await.unwrap();
    ends(pool.query("SELECT 1", &[])).await.unwrap();
}
