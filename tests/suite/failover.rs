//! Faults that reset the pool, and look-alikes that must not.

mod pgbouncer;

use std::pin::pin;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{Client, Error};
use mendpool::{Action, PgPool, Pool, Postgres};
use testkit::{Cluster, Logs, Proxy, Shutdown, eventually};
use tracing::Level;

use crate::support::{
    INSERT, Outcomes, Writers, backend_pid, borrow, cluster, config, pool, pool_without_cleaning,
    version, warm,
};

async fn assert_heals(pool: &PgPool, writers: Writers) -> Outcomes {
    eventually("the pool resets", || async { pool.status().resets > 0 }).await;
    writers.progress().await;
    let outcomes = writers.finish().await;
    assert!(outcomes.errors.len() <= 8, "{:#?}", outcomes.errors);
    assert!(
        outcomes.errors.iter().all(|error| error.is::<Error>()),
        "{:#?}",
        outcomes.errors
    );
    assert_eq!(pool.status().resets, 1);
    outcomes
}

async fn assert_heals_after(name: &str, fault: impl AsyncFnOnce(&Cluster, &PgPool)) {
    let cluster = cluster().await;
    let logs = Logs::of(name);
    let pool = pool(&cluster.url(), config(name));
    warm(&pool, 8).await;
    let writers = Writers::start(&pool).await;
    fault(&cluster, &pool).await;
    let outcomes = assert_heals(&pool, writers).await;
    outcomes.ledger.assert_agrees_with(&cluster).await;
    let warnings = logs.at(Level::WARN);
    assert!(
        warnings
            .iter()
            .any(|line| line.starts_with("reset") && line.contains("reason=")),
        "{warnings:?}"
    );
}

#[tokio::test]
async fn a_fast_restart() {
    assert_heals_after("fast_restart", async |cluster, _| {
        cluster.restart(Shutdown::Fast).await
    })
    .await;
}

#[tokio::test]
async fn an_immediate_shutdown() {
    assert_heals_after("immediate_shutdown", async |cluster, _| {
        cluster.restart(Shutdown::Immediate).await
    })
    .await;
}

#[tokio::test]
async fn the_crash_of_one_backend() {
    assert_heals_after("backend_crash", async |cluster, pool| {
        cluster.crash_backend(backend_pid(&pool.get().await.unwrap()).await)
    })
    .await;
}

#[tokio::test]
async fn a_primary_that_turns_read_only_with_its_sessions_open() {
    let old = cluster().await;
    let new = old.standby().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("demoted"));
    warm(&pool, 8).await;
    let writers = Writers::start(&pool).await;
    new.promote().await;
    address.point_to(new.addr());
    old.set("default_transaction_read_only", "on").await;
    let last = assert_heals(&pool, writers).await.acknowledged.pop();
    assert_eq!(
        new.value::<Option<i64>>("SELECT max(n) FROM numbers").await,
        last
    );
    old.wait_for_backends(0).await;
}

/// `work` knows nothing of the pool, and fails on a server that has just turned read-only.
async fn assert_resets_through(
    cluster: &Cluster,
    work: impl AsyncFnOnce(&mut Client) -> Result<(), Error>,
) {
    cluster.set("default_transaction_read_only", "off").await;
    let pool = pool(&cluster.url(), config("any_path"));
    warm(&pool, 2).await;
    let mut connection = pool.get().await.unwrap();
    cluster.set("default_transaction_read_only", "on").await;
    let error = work(&mut connection).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::READ_ONLY_SQL_TRANSACTION));
    drop(connection);
    eventually("the pool resets", || async {
        (pool.status().resets, pool.status().size) == (1, 0)
    })
    .await;
}

#[tokio::test]
async fn a_read_only_server_is_noticed_on_every_code_path() {
    const WRITE: &str = "INSERT INTO numbers VALUES (1) RETURNING n";
    let cluster = cluster().await;
    assert_resets_through(&cluster, async |client| client.batch_execute(WRITE).await).await;
    assert_resets_through(&cluster, async |client| {
        client.transaction().await?.batch_execute(WRITE).await
    })
    .await;
    assert_resets_through(&cluster, async |client| {
        let rows = client.query_raw(WRITE, [0; 0]).await?;
        rows.try_for_each(async |_| Ok(())).await
    })
    .await;
    assert_resets_through(&cluster, async |client| {
        client
            .copy_in::<_, Bytes>("COPY numbers FROM STDIN")
            .await
            .map(drop)
    })
    .await;
}

#[tokio::test]
async fn a_shutdown_is_noticed_in_the_middle_of_a_stream_or_a_copy() {
    let cluster = cluster().await;
    let [reading, copying] =
        ["mid_stream", "mid_copy"].map(|name| pool(&cluster.url(), config(name)));
    let (reader, copier) = (reading.get().await.unwrap(), copying.get().await.unwrap());
    let endless = "SELECT generate_series(1, 1000000000)";
    let rows = reader.query_raw(endless, [0; 0]).await.unwrap();
    let mut sink = pin!(copier.copy_in("COPY numbers FROM STDIN").await.unwrap());
    sink.send(Bytes::from("1\n")).await.unwrap();

    cluster.stop(Shutdown::Immediate).await;
    rows.try_for_each(async |_| Ok(())).await.unwrap_err();
    sink.finish().await.unwrap_err();
    assert_eq!((reading.status().resets, copying.status().resets), (1, 1));
}

#[tokio::test]
async fn idle_connections_that_the_server_ends_cause_no_error() {
    let cluster = cluster().await;
    let pool = pool_without_cleaning(&cluster.url(), config("idle_ended"));
    warm(&pool, 8).await;
    cluster.terminate_backends().await;
    assert_eq!(Writers::start(&pool).await.finish().await.errors.len(), 0);

    // PostgreSQL 13 lacks idle_session_timeout, but has a FATAL like it for open transactions.
    let has_timeout = version(&cluster).await >= 14;
    let resets = pool.status().resets;
    let all = borrow(&pool, 8).await;
    for connection in &all {
        let sql = match has_timeout {
            true => "SET idle_session_timeout = 300",
            false => "SET idle_in_transaction_session_timeout = 300; BEGIN",
        };
        connection.batch_execute(sql).await.unwrap();
    }
    let kept_in_transaction = (!has_timeout).then_some(all);
    cluster.wait_for_backends(0).await;
    drop(kept_in_transaction);
    assert_eq!(Writers::start(&pool).await.finish().await.errors.len(), 0);
    assert_eq!(pool.status().resets, resets);
}

#[tokio::test]
async fn errors_that_only_look_like_a_failover_change_nothing() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("look_alikes").max_size(1));
    let pid = backend_pid(&pool.get().await.unwrap()).await;
    let raised = [
        "57P01", "57P02", "57P03", "08006", "25006", "0A000", "26000", "XX000",
    ]
    .map(|code| format!("DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '{code}'; END $$"));
    let others = [
        "BEGIN READ ONLY; INSERT INTO numbers VALUES (1)",
        "DO $$ BEGIN RAISE WARNING USING ERRCODE = '57P02'; RAISE 'and on'; END $$",
        "SELECT count(*) FROM numbers FOR UPDATE",
        "SET statement_timeout = 1; SELECT pg_sleep(5)",
        "nonsense",
    ];
    for sql in raised.iter().map(String::as_str).chain(others) {
        let connection = pool.get().await.unwrap();
        connection.execute(sql, &[]).await.unwrap_err();
        connection.batch_execute(sql).await.unwrap_err();
        drop(connection);
        assert_eq!(backend_pid(&pool.get().await.unwrap()).await, pid, "{sql}");
    }
    let connection = pool.get().await.unwrap();
    connection.batch_execute("BEGIN READ ONLY").await.unwrap();
    assert!(
        connection
            .copy_in::<_, Bytes>("COPY numbers FROM STDIN")
            .await
            .is_err()
    );
    drop(connection);
    warm(&pool, 1).await;
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn a_session_made_read_only_by_its_borrower_is_closed_alone() {
    let cluster = cluster().await;
    let pool = pool_without_cleaning(&cluster.url(), config("session_read_only").max_size(1));
    let connection = pool.get().await.unwrap();
    connection
        .batch_execute("SET default_transaction_read_only = on")
        .await
        .unwrap();
    connection
        .batch_execute("INSERT INTO numbers VALUES (1)")
        .await
        .unwrap_err();
    drop(connection);
    pool.get()
        .await
        .unwrap()
        .batch_execute("INSERT INTO numbers VALUES (2)")
        .await
        .unwrap();
    assert_eq!((pool.status().resets, pool.status().closed), (0, 1));
}

#[tokio::test]
async fn the_classifier_can_be_overridden_either_way() {
    let cluster = cluster().await;
    let postgres = Postgres::new(&cluster.url())
        .unwrap()
        .override_action(|error| match error.code().code() {
            "22012" => Some(Action::Reset),
            "57P01" => Some(Action::Keep),
            "42601" => std::panic::resume_unwind(Box::new(())),
            _ => None,
        });
    let pool = Pool::with_backend(postgres, config("overridden")).unwrap();
    for (sql, resets) in [
        ("nonsense", 0),
        ("SELECT pg_terminate_backend(pg_backend_pid())", 0),
        ("SELECT 1/0", 1),
    ] {
        pool.get()
            .await
            .unwrap()
            .batch_execute(sql)
            .await
            .unwrap_err();
        assert_eq!(pool.status().resets, resets, "{sql}");
    }
}

/// After a failed COPY or a cancel the connection is unusable, so the pool needs another to ask for
/// the server's role.
#[tokio::test]
async fn refused_writes_open_no_more_than_the_watchdogs_one_connection() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("refused_writes"));
    let all = borrow(&pool, 8).await;
    for client in &all {
        client.batch_execute("BEGIN READ ONLY").await.unwrap();
        client.execute(INSERT, &[&1_i64]).await.unwrap_err();
        // After this the connection cannot ask for the server's role itself.
        client.cancel_handle().cancel().await.unwrap();
        eventually("the cancel is over", || async { proxy.open() == 8 }).await;
    }
    proxy.connect_delay(std::time::Duration::from_millis(100));
    drop(all);
    eventually("all are closed", || async { pool.status().closed == 8 }).await;
    assert!(proxy.most_open() <= 9, "{}", proxy.most_open());
    assert_eq!(pool.status().resets, 0);
}
