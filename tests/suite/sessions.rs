//! The on-connect hook, and cancelling from the handle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{Client, NoTls};
use mendpool::{ErrorKind, PgPool, Pool, PoolConfig, Postgres};
use testkit::{Cluster, Level, Logs, Mode, PgBouncer, Proxy, eventually};

use crate::support::{backend_pid, config, pool, waiting_in, warm};

pub const SLEEP: &str = "SELECT pg_sleep(600)";

/// Waits until exactly `count` sessions run [`SLEEP`].
pub async fn sleeps(cluster: &Cluster, count: usize) {
    waiting_in(cluster, "PgSleep", count).await;
}

pub fn hooked(url: &str, sql: &'static str) -> Postgres {
    let postgres = Postgres::new(url).unwrap();
    postgres.on_connect(move |client| Box::pin(async move { Ok(client.batch_execute(sql).await?) }))
}

/// One connection, so that the next borrower gets the same one.
pub fn single(postgres: Postgres, config: PoolConfig) -> PgPool {
    Pool::with_backend(postgres, config.max_size(1)).unwrap()
}

pub async fn text(client: &Client, expression: &str) -> String {
    let sql = format!("SELECT ({expression})::text");
    client.query_one(&sql, &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn a_hook_that_goes_wrong_fails_its_dial_and_leaves_no_backend() {
    let cluster = Cluster::start().await;
    for cause in [
        "division by zero",
        "left a transaction open",
        "it timed out",
        "it panicked",
    ] {
        let (logs, mended) = (Logs::of(cause), Arc::new(AtomicBool::new(false)));
        let is_mended = mended.clone();
        let postgres = Postgres::new(&cluster.url())
            .unwrap()
            .on_connect(move |client| {
                let sql = match cause {
                    _ if is_mended.load(SeqCst) => "",
                    "division by zero" => "SELECT 1 / 0",
                    "left a transaction open" => "BEGIN",
                    "it timed out" => SLEEP,
                    _ => panic!("a hook's panic, on purpose"),
                };
                Box::pin(async move { Ok(client.batch_execute(sql).await?) })
            });
        let pool = single(
            postgres,
            config(cause).connect_timeout(Duration::from_secs(2)),
        );
        let (client, ()) = tokio::join!(pool.get(), async {
            eventually("a dial fails", || async {
                pool.status().connect_errors > 0
            })
            .await;
            mended.store(true, SeqCst);
        });
        let pid = backend_pid(&client.unwrap()).await;
        let warnings = logs.at(Level::WARN).concat();
        assert!(
            warnings.contains("on-connect hook") && warnings.contains(cause),
            "{warnings}"
        );
        eventually("no other backend is left", || async {
            cluster.backend_pids().await == [pid]
        })
        .await;
    }
}

#[tokio::test]
async fn a_hook_with_a_mistake_in_its_sql_fails_the_caller_at_once() {
    let cluster = Cluster::start().await;
    let pool = single(
        hooked(&cluster.url(), "SET no_such_setting = 1"),
        config("bad_hook"),
    );
    let error = pool.get().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LoginRefused);
    assert_eq!(error.code(), Some(&SqlState::UNDEFINED_OBJECT));
}

#[tokio::test]
async fn a_running_statement_is_cancelled_from_another_task() {
    let cluster = Cluster::start().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let socket = format!("{}?host={}", cluster.url(), cluster.socket_dir().display());
    for (url, by_token) in [
        (cluster.url(), false),
        (cluster.url(), true),
        (socket, false),
        (bouncer.url(), true),
    ] {
        let pool = pool(&url, config("cancel").max_size(1));
        let client = pool.get().await.unwrap();
        let (handle, token) = (client.cancel_handle(), client.cancel_token());
        let borrower = tokio::spawn(async move { client.batch_execute(SLEEP).await });
        sleeps(&cluster, 1).await;
        match by_token {
            true => token.cancel_query(NoTls).await.unwrap(),
            false => handle.cancel().await.unwrap(),
        }
        let error = borrower.await.unwrap().unwrap_err();
        assert_eq!(error.code(), Some(&SqlState::QUERY_CANCELED));

        pool.execute("SELECT 1", &[]).await.unwrap();
        assert_eq!((pool.status().opened, pool.status().resets), (2, 0));
    }
}

#[tokio::test]
async fn a_cancel_spares_the_next_borrower_and_says_when_it_is_not_delivered() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("late_cancel").max_size(1));
    let stale = pool.get().await.unwrap().cancel_handle();
    let client = pool.get().await.unwrap();
    stale.cancel().await.unwrap();
    assert_eq!(proxy.attempts(), 1);

    proxy.on_connect(Mode::Refuse);
    let error = client.cancel_handle().cancel().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
}

#[tokio::test]
async fn a_call_dropped_after_a_refusal_never_costs_the_next_borrower_its_role() {
    let cluster = Cluster::start().await;
    cluster
        .sql("CREATE ROLE guest; CREATE TABLE t (n int); GRANT ALL ON t TO guest")
        .await;
    // Slow, so that the drop can come between the cleaning and the hook's end.
    let postgres = hooked(&cluster.url(), "SELECT pg_sleep(0.3); SET ROLE guest");
    let pool = single(postgres, config("dropped_cleaning"));
    for sql in [
        "SET TRANSACTION READ ONLY; INSERT INTO t VALUES (1)",
        "SELECT count(*) FROM t FOR UPDATE",
    ] {
        warm(&pool, 1).await;
        let call =
            pool.transaction(async |tx| Ok::<_, mendpool::Error>(tx.batch_execute(sql).await?));
        let _ = tokio::time::timeout(Duration::from_millis(150), call).await;
        assert_eq!(
            text(&pool.get().await.unwrap(), "current_user").await,
            "guest",
            "{sql}"
        );
    }
}

#[tokio::test]
async fn a_session_that_lost_the_hooks_settings_or_its_encoding_is_not_lent() {
    let cluster = Cluster::start().await;
    cluster.sql("CREATE ROLE guest").await;
    for clean in [false, true] {
        let postgres = hooked(&cluster.url(), "SET ROLE guest").clean_on_return(clean);
        let pool = single(postgres, config("lost_settings"));
        for deed in [
            "DISCARD ALL",
            "SET client_encoding = 'LATIN1'",
            "RESET ROLE; RESET ALL",
        ] {
            pool.get().await.unwrap().batch_execute(deed).await.unwrap();
            let client = pool.get().await.unwrap();
            assert_eq!(text(&client, "current_user").await, "guest", "{deed}");
            assert_eq!(text(&client, "length('é')").await, "1", "{deed}");
        }
    }
}
