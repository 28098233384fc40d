//! What the pool's own statements repeat, and what they do not.

use std::time::Duration;

use mendpool::ErrorKind;
use mendpool::tokio_postgres::error::SqlState;
use testkit::{Logs, Mode, Proxy, eventually};

use crate::support::{INSERT, NEEDLE, cluster, config, count_numbers, pool, scrape, warm};

#[tokio::test]
async fn each_call_gives_the_drivers_result_and_is_timed() {
    const ABOVE: &str = "SELECT n FROM numbers WHERE n > $1";
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("calls").max_size(1));
    let insert = "INSERT INTO numbers VALUES (1), (2)";
    assert_eq!(pool.execute(insert, &[]).await.unwrap(), 2);
    assert_eq!(pool.query(ABOVE, &[&0_i64]).await.unwrap().len(), 2);
    let row = pool.query_one(ABOVE, &[&1_i64]).await.unwrap();
    assert_eq!(row.get::<_, i64>(0), 2);
    assert!(pool.query_opt(ABOVE, &[&2_i64]).await.unwrap().is_none());
    for method in ["execute", "query", "query_one", "query_opt"] {
        let labels = [("pool", "calls"), ("method", method)];
        assert_eq!(
            scrape("calls").sum("mendpool_call_seconds_count", &labels),
            1.0
        );
    }

    let client = pool.get().await.unwrap();
    let prepared = "SELECT FROM pg_prepared_statements WHERE statement = $1";
    assert_eq!(client.query(prepared, &[&ABOVE]).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_plain_error_comes_back_intact_at_the_first_attempt() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("plain_errors"));
    for (sql, code) in [
        ("SELEKT 1", SqlState::SYNTAX_ERROR),
        ("TABLE missing", SqlState::UNDEFINED_TABLE),
        (
            "INSERT INTO numbers VALUES (NULL)",
            SqlState::NOT_NULL_VIOLATION,
        ),
    ] {
        let error = pool.execute(sql, &[]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Statement);
        let from_server = error.as_db_error().unwrap();
        assert_eq!(from_server.code(), &code);
        assert!(error.to_string().contains(from_server.message()));
    }
    let wrong_type = pool.execute(INSERT, &[&"one"]).await.unwrap_err();
    assert_eq!(wrong_type.kind(), ErrorKind::Statement);
    assert_eq!(pool.status().retries, 0);
}

#[tokio::test]
async fn a_lost_reply_is_an_unknown_outcome_unless_the_work_is_idempotent() {
    let (logs, cluster) = (Logs::of("lost_reply"), cluster().await);
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("lost_reply"));

    proxy.drop_reply_to(&NEEDLE.to_be_bytes());
    let error = pool.execute(INSERT, &[&NEEDLE]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    assert_eq!(count_numbers(&cluster).await, 1);

    proxy.drop_reply_to(&NEEDLE.to_be_bytes());
    pool.idempotent().execute(INSERT, &[&NEEDLE]).await.unwrap();
    assert_eq!(count_numbers(&cluster).await, 3);
    let names_error = |line: &String| line.starts_with("retrying") && line.contains("closed");
    assert!(logs.all().iter().any(names_error), "{:#?}", logs.all());
    let labels = [("pool", "lost_reply"), ("reason", "connection_lost")];
    assert_eq!(
        scrape("lost_reply").sum("mendpool_retries_total", &labels),
        1.0
    );
}

#[tokio::test]
async fn a_statement_lost_while_being_prepared_is_repeated() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("lost_prepare"));
    proxy.drop_reply_to(INSERT.as_bytes());
    pool.execute(INSERT, &[&1_i64]).await.unwrap();
    assert_eq!(pool.status().retries, 1);
    assert_eq!(count_numbers(&cluster).await, 1);
}

#[tokio::test]
async fn a_procedure_that_commits_and_then_fails_is_not_repeated() {
    let cluster = cluster().await;
    let body = "BEGIN INSERT INTO numbers VALUES (1); COMMIT; RAISE SQLSTATE '40001'; END";
    let create = format!("CREATE PROCEDURE halfway() LANGUAGE plpgsql AS $${body}$$");
    cluster.sql(&create).await;
    let pool = pool(&cluster.url(), config("procedure"));
    for sql in ["/* why */ call halfway()", &format!("DO $${body}$$")] {
        let error = pool.execute(sql, &[]).await.unwrap_err();
        assert_eq!(error.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE));
    }
    assert_eq!(count_numbers(&cluster).await, 2);
}

#[tokio::test]
async fn a_write_refused_by_a_demoted_server_goes_to_the_new_one() {
    let old = cluster().await;
    let new = old.standby().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("refused_write"));
    warm(&pool, 2).await;
    new.promote().await;
    address.point_to(new.addr());
    old.set("default_transaction_read_only", "on").await;
    pool.execute(INSERT, &[&1_i64]).await.unwrap();
    assert_eq!(
        (count_numbers(&old).await, count_numbers(&new).await),
        (0, 1)
    );
}

#[tokio::test]
async fn when_time_runs_out_the_caller_gets_the_last_real_error() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let config = config("out_of_time").acquire_timeout(Duration::from_secs(2));
    let pool = pool(&proxy.url(), config);
    let fail = "CREATE FUNCTION fail() RETURNS int LANGUAGE plpgsql \
        AS $$BEGIN RAISE SQLSTATE '40001'; END$$";
    cluster.sql(fail).await;
    eventually("a connection is open", || async {
        pool.get().await.is_ok()
    })
    .await;
    let error = pool.query("SELECT fail()", &[]).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::T_R_SERIALIZATION_FAILURE));
    assert!(pool.status().retries > 0);

    // An earlier attempt may have taken effect, so "unreachable" would mislead.
    proxy.on_connect(Mode::Refuse);
    proxy.drop_reply_to(&NEEDLE.to_be_bytes());
    let error = pool
        .idempotent()
        .execute(INSERT, &[&NEEDLE])
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    assert!(error.to_string().contains("refused"), "{error}");
}

#[tokio::test]
async fn wrong_sql_or_input_that_shows_only_at_bind_is_not_stale() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("wrong_at_bind"));
    let upsert = "INSERT INTO numbers VALUES (length($1)) ON CONFLICT (n) DO NOTHING";
    for (sql, code) in [
        ("SELECT to_tsquery('english', $1)", SqlState::SYNTAX_ERROR),
        (upsert, SqlState::INVALID_COLUMN_REFERENCE),
    ] {
        let error = pool.execute(sql, &[&"two words"]).await.unwrap_err();
        assert_eq!((error.code(), pool.status().retries), (Some(&code), 0));
    }
}
