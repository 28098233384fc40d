//! What a hook has set comes back with each cleaning, and what it has stored is not stored again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mendpool::Postgres;
use mendpool::postgres::Executor;
use testkit::{Cluster, Level, Logs};

use super::{SCHEMA, TENANT, seen_by_next};
use crate::sessions::{hooked, single, text};
use crate::support::{cluster, config, count_numbers};

#[tokio::test]
async fn the_hook_runs_once_and_all_that_it_set_comes_back() {
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let postgres = Postgres::new(&cluster.url())
        .unwrap()
        .on_connect(move |client| {
            counted.fetch_add(1, SeqCst);
            Box::pin(async {
                client
                    .execute("INSERT INTO numbers VALUES ($1)", &[&1_i64])
                    .await?;
                client
                    .batch_execute("CREATE TABLE made_once (); PREPARE seven AS SELECT 7")
                    .await?;
                client
                    .batch_execute("SET no_such_setting = 1")
                    .await
                    .unwrap_err();
                client
                    .execute("SELECT become($1) -- why", &[&"it's \\ $1"])
                    .await?;
                let set = "SELECT set_config($1, concat($2::int8, $3::float8, $4::text), $5)";
                let set = client.prepare_cached(set).await?;
                client
                    .execute(&set, &[&"app.mixed", &-1_i64, &0.5, &None::<&str>, &false])
                    .await?;
                let tx = client.transaction().await?;
                tx.batch_execute("SET work_mem = '9MB'").await?;
                tx.rollback().await?;
                let rest = "LISTEN news; CREATE TEMP TABLE own (n int); INSERT INTO own VALUES (5)";
                Ok(client.batch_execute(rest).await?)
            })
        });
    let pool = single(postgres, config("replayed"));
    for _ in 0..3 {
        let client = pool.get().await.unwrap();
        for (expression, value) in [
            (TENANT, "it's \\ $1"),
            ("current_setting('app.mixed')", "-10.5"),
            ("current_setting('work_mem')", "4MB"),
            ("SELECT pg_listening_channels()", "news"),
            ("SELECT sum(n) FROM own", "5"),
        ] {
            assert_eq!(text(&client, expression).await, value);
        }
        let undo = "EXECUTE seven; RESET ALL; UNLISTEN *; INSERT INTO own VALUES (1)";
        client.batch_execute(undo).await.unwrap();
    }
    assert_eq!((runs.load(SeqCst), count_numbers(&cluster).await), (1, 1));
}

#[tokio::test]
async fn a_statement_that_the_hook_prepared_is_there_for_each_borrower() {
    let cluster = Cluster::start().await;
    let pool = single(
        hooked(&cluster.url(), "PREPARE p AS SELECT"),
        config("hook_prepares"),
    );
    for deed in ["DEALLOCATE p", "DEALLOCATE ALL", "DISCARD ALL"] {
        pool.batch_execute(deed).await.unwrap();
        pool.batch_execute("EXECUTE p").await.unwrap();
    }
}

#[tokio::test]
async fn a_hooks_write_is_stored_once_and_the_role_that_it_set_on_the_side_is_kept() {
    let cluster = cluster().await;
    let as_guest = "CREATE FUNCTION as_guest() RETURNS int LANGUAGE sql \
        AS $$ SELECT length(set_config('role', 'guest', false)) $$";
    cluster.sql(&format!("{SCHEMA}; {as_guest}")).await;
    let hook = "SET search_path = public, pg_temp; CREATE TEMP TABLE n ();
        UPDATE pg_settings SET setting = '7s' WHERE name = 'lock_timeout';
        INSERT INTO numbers (n) SELECT as_guest() WHERE 'n' <> 'temp'";
    let pool = single(hooked(&cluster.url(), hook), config("side_effects"));
    for _ in 0..3 {
        let seen = seen_by_next(&pool, "current_user || current_setting('lock_timeout')").await;
        assert_eq!(seen, "guest7s");
    }
    assert_eq!(
        (pool.status().opened, count_numbers(&cluster).await),
        (1, 1)
    );
}

/// Its parameters are a secret, and a value of a type that only the driver can encode.
pub fn with_parameters(url: &str) -> Postgres {
    Postgres::new(url).unwrap().on_connect(|client| {
        let sql = "SELECT set_config('app.key', concat($1::text, $2::int4[], $3::text), false)";
        Box::pin(async {
            client
                .execute(sql, &[&"s3cret", &vec![1], &None::<&str>])
                .await?;
            Ok(client
                .batch_execute("SELECT set_config('app.copy', current_setting('app.key'), false)")
                .await?)
        })
    })
}

#[tokio::test]
async fn a_hooks_parameter_never_becomes_text() {
    let builder = Cluster::builder().setting("log_statement", "all");
    let cluster = builder.setting("log_parameter_max_length", 0).start().await;
    let pool = single(with_parameters(&cluster.url()), config("hook_secret"));
    for _ in 0..3 {
        assert_eq!(
            seen_by_next(&pool, "current_setting('app.copy')").await,
            "s3cret{1}"
        );
    }
    assert_eq!(pool.status().opened, 1);
    assert!(cluster.log().contains("app.key") && !cluster.log().contains("s3cret"));
}

#[tokio::test]
async fn a_hook_that_cannot_be_replayed_costs_each_borrower_a_new_connection() {
    let cluster = cluster().await;
    for hook in [
        "INSERT INTO numbers VALUES (length(set_config('app.tenant', 'a', false)))",
        "SET app.tenant = a; DO $$BEGIN CREATE TEMP TABLE t (); END$$; INSERT INTO t SELECT",
        "SELECT set_config('app.tenant', 'a', false), pg_try_advisory_lock_shared(1)",
    ] {
        let logs = Logs::of(hook);
        let pool = single(hooked(&cluster.url(), hook), config(hook));
        for _ in 0..2 {
            assert_eq!(seen_by_next(&pool, TENANT).await, "a");
        }
        assert_eq!(pool.status().opened, 2);
        assert!(logs.at(Level::WARN).concat().contains("cannot be replayed"));
    }
}
