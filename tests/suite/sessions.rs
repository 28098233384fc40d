//! The on-connect hook, cleaning on return, and cancelling from the handle.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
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

fn hooked(url: &str, sql: &'static str) -> Postgres {
    let postgres = Postgres::new(url).unwrap();
    postgres.on_connect(move |client| Box::pin(async move { Ok(client.batch_execute(sql).await?) }))
}

/// One connection, so that the next borrower gets the same one.
fn single(postgres: Postgres, config: PoolConfig) -> PgPool {
    Pool::with_backend(postgres, config.max_size(1)).unwrap()
}

async fn text(client: &Client, expression: &str) -> String {
    let sql = format!("SELECT ({expression})::text");
    client.query_one(&sql, &[]).await.unwrap().get(0)
}

#[tokio::test]
async fn the_hook_runs_once_on_each_connection_before_it_is_lent() {
    let cluster = Cluster::start().await;
    cluster.sql("CREATE SEQUENCE runs").await;
    let hook = "SELECT set_config('app.run', nextval('runs')::text, false)";
    let pool = single(hooked(&cluster.url(), hook), config("hook"));
    for run in ["1", "2"] {
        for _ in 0..3 {
            assert_eq!(
                text(&pool.get().await.unwrap(), "current_setting('app.run')").await,
                run
            );
        }
        pool.reset();
    }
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

/// What a borrower does, an expression that shows it, and the value of that on a clean session.
const LEFTOVERS: [(&str, &str, &str); 10] = [
    ("SET ROLE guest", "current_user", "postgres"),
    (
        "SET SESSION AUTHORIZATION guest",
        "session_user",
        "postgres",
    ),
    ("SET work_mem = '9MB'", "current_setting('work_mem')", "4MB"),
    (
        "SET lock_timeout = '9s'",
        "current_setting('lock_timeout')",
        "7s",
    ),
    (
        "SET application_name = x",
        "current_setting('application_name')",
        "given",
    ),
    (
        "SET app.tenant = 'x'",
        "coalesce(current_setting('app.tenant', true), '')",
        "",
    ),
    (
        "SELECT pg_advisory_lock(1)",
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()",
        "0",
    ),
    (
        "LISTEN news",
        "SELECT count(*) FROM pg_listening_channels()",
        "0",
    ),
    (
        "CREATE TEMP TABLE scratch ()",
        "to_regclass('scratch') IS NULL",
        "true",
    ),
    (
        "DECLARE c CURSOR WITH HOLD FOR SELECT",
        "SELECT count(*) FROM pg_cursors WHERE name = 'c'",
        "0",
    ),
];

#[tokio::test]
async fn what_a_borrower_leaves_survives_unless_cleaning_is_on() {
    let cluster = Cluster::start().await;
    cluster.sql("CREATE ROLE guest").await;
    let url = cluster.url() + "?application_name=given";
    for clean in [true, false] {
        let postgres = hooked(&url, "SET lock_timeout = '7s'").clean_on_return(clean);
        let pool = single(postgres, config("leftovers"));
        for (deed, expression, when_clean) in LEFTOVERS {
            let client = pool.get().await.unwrap();
            let pid = backend_pid(&client).await;
            client.batch_execute(deed).await.unwrap();
            drop(client);

            let client = pool.get().await.unwrap();
            assert_eq!(backend_pid(&client).await, pid, "{deed}");
            assert_eq!(
                text(&client, expression).await == when_clean,
                clean,
                "{deed}"
            );
            client.discard();
        }
    }
}

#[tokio::test]
async fn cleaning_restores_the_role_that_the_session_began_with() {
    let cluster = Cluster::start().await;
    cluster
        .sql("CREATE ROLE guest; CREATE USER app IN ROLE guest; ALTER USER app SET role = guest")
        .await;
    let url = cluster.url();
    for postgres in [
        hooked(&url, "SET ROLE guest"),
        Postgres::new(&format!("{url}?options=-c%20role%3Dguest")).unwrap(),
        Postgres::new(&format!("{url}?user=app")).unwrap(),
    ] {
        let pool = single(postgres.clean_on_return(true), config("first_role"));
        for _ in 0..2 {
            let client = pool.get().await.unwrap();
            assert_eq!(text(&client, "current_user").await, "guest");
            client.batch_execute("SET ROLE NONE").await.unwrap();
        }
        assert_eq!(pool.status().opened, 1);
    }
}

#[tokio::test]
async fn cleaning_keeps_the_statement_cache_also_on_a_standby() {
    let primary = Cluster::start().await;
    primary
        .sql("CREATE TYPE mood AS ENUM ('fine'); CREATE TYPE size AS ENUM ('big')")
        .await;
    let standby = primary.standby().await;
    let prepared_at =
        "SELECT prepare_time FROM pg_prepared_statements WHERE statement = 'SELECT 1'";
    for (url, hook) in [
        (primary.url(), ""),
        (primary.url(), "SET default_transaction_read_only = on"),
        (standby.url(), ""),
    ] {
        let pool = single(
            hooked(&url, hook).clean_on_return(true),
            config("kept_cache"),
        );
        let mut times = Vec::new();
        // Each new type is looked up by statements that the driver keeps to itself.
        for lookup in ["SELECT NULL::mood", "SELECT NULL::size"] {
            let client = pool.get().await.unwrap();
            client.query(lookup, &[]).await.unwrap();
            let statement = client.prepare_cached("SELECT 1").await.unwrap();
            client.query(&statement, &[]).await.unwrap();
            times.push(text(&client, prepared_at).await);
            client
                .batch_execute("BEGIN; SELECT 1 / 0")
                .await
                .unwrap_err();
        }
        assert_eq!(times[0], times[1]);
        assert_eq!((pool.status().opened, pool.status().resets), (1, 0));
    }
}

#[tokio::test]
async fn a_connection_that_cannot_be_cleaned_is_closed() {
    let cluster = Cluster::start().await;
    for fault in [Some("SELECT 1 / 0"), Some(SLEEP), None] {
        let runs = AtomicUsize::new(0);
        let postgres = Postgres::new(&cluster.url())
            .unwrap()
            .on_connect(move |client| {
                let sql = match runs.fetch_add(1, SeqCst) {
                    1 => fault.expect("a hook's panic, on purpose"),
                    _ => "SET lock_timeout = '7s'",
                };
                Box::pin(async move { Ok(client.batch_execute(sql).await?) })
            });
        let pool = single(postgres.clean_on_return(true), config("uncleanable"));
        let first = backend_pid(&pool.get().await.unwrap()).await;
        let client = pool.get().await.unwrap();
        let second = backend_pid(&client).await;
        assert_ne!(first, second);
        assert_eq!(text(&client, "current_setting('lock_timeout')").await, "7s");
        eventually("the first backend is gone", || async {
            cluster.backend_pids().await == [second]
        })
        .await;
    }
}

#[tokio::test]
async fn a_running_statement_is_cancelled_from_another_task() {
    let cluster = Cluster::start().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let socket = format!("{}?host={}", cluster.url(), cluster.socket_dir().display());
    for url in [cluster.url(), socket, bouncer.url()] {
        let pool = pool(&url, config("cancel").max_size(1));
        let client = pool.get().await.unwrap();
        let handle = client.cancel_handle();
        let borrower = tokio::spawn(async move { client.batch_execute(SLEEP).await });
        sleeps(&cluster, 1).await;
        handle.cancel().await.unwrap();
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

    client.cancel_token().cancel_query(NoTls).await.unwrap_err();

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
    let postgres = Postgres::new(&cluster.url()).unwrap().on_connect(|client| {
        Box::pin(async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            Ok(client.batch_execute("SET ROLE guest").await?)
        })
    });
    let pool = single(postgres.clean_on_return(true), config("dropped_cleaning"));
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
