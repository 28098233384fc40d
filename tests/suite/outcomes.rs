//! What a caller is told of its write, against what the table holds.

use std::time::Duration;

use mendpool::{Error, ErrorKind, Outcome, PgPool};
use testkit::{Proxy, Shutdown, eventually};

use crate::support::{
    INSERT, NEEDLE, cluster, config, count_numbers, ends, pool, pool_without_cleaning, scrape,
    told, version, warm,
};

const LOST: (ErrorKind, Outcome) = (ErrorKind::OutcomeUnknown, Outcome::Unknown);

async fn in_transaction(pool: &PgPool, n: i64) -> Result<u64, Error> {
    pool.transaction(async |tx| Ok(tx.execute(INSERT, &[&n]).await?))
        .await
}

async fn through_run(pool: &PgPool, n: i64) -> Result<u64, Error> {
    pool.run("insert", async |client| client.execute(INSERT, &[&n]).await)
        .await
}

async fn borrowed(pool: &PgPool, n: i64) -> Result<u64, Error> {
    Ok(pool.get().await?.execute(INSERT, &[&n]).await?)
}

#[tokio::test]
async fn a_proxys_own_error_in_place_of_a_commit_is_an_unknown_outcome() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("hearsay"));
    for (round, code) in (1..).zip(["XX000", "58000", "08006", "40001", "25006"]) {
        proxy.replace_reply_to(&NEEDLE.to_be_bytes(), code);
        assert_eq!(told(pool.execute(INSERT, &[&NEEDLE]).await), LOST, "{code}");
        proxy.replace_reply_to(&NEEDLE.to_be_bytes(), code);
        assert_eq!(told(through_run(&pool, NEEDLE).await), LOST, "{code}");
        proxy.replace_reply_to(b"COMMIT\0", code);
        assert_eq!(told(in_transaction(&pool, 1).await), LOST, "{code}");
        proxy.replace_reply_to(&NEEDLE.to_be_bytes(), code);
        assert_eq!(told(borrowed(&pool, NEEDLE).await), LOST, "{code}");
        assert_eq!(count_numbers(&cluster).await, 4 * round);
    }
    let counted = scrape("hearsay").sum("mendpool_unknown_outcomes_total", &[("pool", "hearsay")]);
    assert_eq!((counted, pool.status().resets), (15.0, 0));
}

#[tokio::test]
async fn a_proxys_own_error_before_commit_is_repeated_and_never_committed() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("early_hearsay"));
    proxy.replace_reply_to(&NEEDLE.to_be_bytes(), "58000");
    in_transaction(&pool, NEEDLE).await.unwrap();
    assert_eq!(
        (count_numbers(&cluster).await, pool.status().retries),
        (1, 1)
    );
}

#[tokio::test]
async fn a_lost_reply_stays_unknown_through_the_question_mark() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("question_mark"));
    proxy.drop_reply_to(&NEEDLE.to_be_bytes());
    assert_eq!(told(borrowed(&pool, NEEDLE).await), LOST);
    assert_eq!(count_numbers(&cluster).await, 1);

    let halfway = "DO $$BEGIN INSERT INTO numbers VALUES (1); COMMIT; RAISE 'no'; END$$";
    let client = pool.get().await.unwrap();
    for (sql, expected) in [
        (
            "INSERT INTO numbers VALUES (NULL)",
            (ErrorKind::Statement, Outcome::NotApplied),
        ),
        (INSERT, (ErrorKind::Statement, Outcome::NotApplied)),
        (halfway, (ErrorKind::Statement, Outcome::Unknown)),
        ("SELECT pg_terminate_backend(pg_backend_pid())", LOST),
    ] {
        assert_eq!(
            told(client.execute(sql, &[]).await.map_err(Error::from)),
            expected,
            "{sql}"
        );
    }
    assert_eq!(count_numbers(&cluster).await, 2);
}

#[tokio::test]
async fn a_commit_that_is_acknowledged_together_with_a_fatal_is_ok() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("commit_and_fatal"));
    proxy.hold_reply_to(b"COMMIT\0");
    let (result, ()) = tokio::join!(in_transaction(&pool, 1), async {
        eventually("it commits", || async {
            count_numbers(&cluster).await == 1
        })
        .await;
        cluster.stop(Shutdown::Fast).await;
    });
    assert_eq!(result.unwrap(), 1);
}

#[tokio::test]
async fn a_request_that_crosses_an_idle_timeout_on_the_wire_is_repeated() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let config = config("crossing").max_size(1).exercise_on_return(false);
    let pool = pool_without_cleaning(
        &proxy.url(),
        config.check_after_idle(Duration::from_secs(60)),
    );
    // The next request is still on its way when the limit ends. PostgreSQL 13 has only the one
    // for transactions, which a COMMIT can cross.
    let slow_link = || proxy.latency(Duration::from_millis(300));
    if version(&cluster).await >= 14 {
        pool.execute(INSERT, &[&0_i64]).await.unwrap();
        pool.execute("SET idle_session_timeout = 200", &[])
            .await
            .unwrap();
        slow_link();
        pool.execute(INSERT, &[&1_i64]).await.unwrap();
        assert_eq!(
            (count_numbers(&cluster).await, pool.status().retries),
            (2, 1)
        );
        proxy.latency(Duration::ZERO);
    }
    let (stored, retries) = (count_numbers(&cluster).await, pool.status().retries);
    let call = pool.transaction(async |tx| {
        tx.execute(INSERT, &[&2_i64]).await?;
        if pool.status().retries == retries {
            tx.batch_execute("SET LOCAL idle_in_transaction_session_timeout = 200")
                .await?;
            slow_link();
        }
        Ok::<_, Error>(())
    });
    call.await.unwrap();
    assert_eq!(
        (count_numbers(&cluster).await, pool.status().retries),
        (stored + 1, retries + 1)
    );
}

#[tokio::test]
async fn run_and_the_pools_statements_give_the_same_true_outcome() {
    let cluster = cluster().await;
    let schema = "ALTER TABLE numbers ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED; \
        CREATE TYPE mood AS ENUM ('calm'); CREATE SEQUENCE s; CREATE SEQUENCE tries; \
        CREATE PROCEDURE halfway() LANGUAGE plpgsql AS \
            $$BEGIN INSERT INTO numbers VALUES (nextval('s')); COMMIT; RAISE 'no'; END$$; \
        CREATE FUNCTION conflict() RETURNS int LANGUAGE plpgsql AS \
            $$BEGIN IF nextval('tries') % 2 = 1 THEN RAISE SQLSTATE '40001'; END IF; RETURN 1; END$$";
    cluster.sql(schema).await;
    let pool = pool(&cluster.url(), config("agree"));
    for (sql, outcome, rows) in [
        (
            "INSERT INTO numbers VALUES (nextval('s')), (nextval('s')) RETURNING n",
            Some(Outcome::Applied),
            2,
        ),
        // The driver reports too many rows long before the commit fails, so the pool must wait for
        // the outcome.
        (
            "INSERT INTO numbers SELECT -1 FROM generate_series(1, 3000) RETURNING n",
            Some(Outcome::NotApplied),
            0,
        ),
        (
            "INSERT INTO numbers VALUES (1) RETURNING 'calm'::mood",
            Some(Outcome::NotApplied),
            0,
        ),
        ("CALL halfway()", Some(Outcome::Unknown), 1),
        (
            "INSERT INTO numbers VALUES (nextval('s')) RETURNING conflict()",
            None,
            1,
        ),
    ] {
        let before = count_numbers(&cluster).await;
        // New connections, which have yet to look up the enum.
        pool.reset();
        let run = pool
            .run("one", async |client| client.query_one(sql, &[]).await)
            .await;
        pool.reset();
        for result in [run, pool.query_one(sql, &[]).await] {
            let told = result.err().map(|error| (error.kind(), error.outcome()));
            assert_eq!(
                told,
                outcome.map(|outcome| (ErrorKind::Statement, outcome)),
                "{sql}"
            );
        }
        assert_eq!(count_numbers(&cluster).await, before + 2 * rows, "{sql}");
    }
    assert_eq!(
        told(in_transaction(&pool, 1).await),
        (ErrorKind::Statement, Outcome::NotApplied)
    );
    pool.close().await;
    assert_eq!(
        told(pool.execute(INSERT, &[&0_i64]).await),
        (ErrorKind::Closed, Outcome::NotApplied)
    );
}

#[tokio::test]
async fn run_follows_a_demotion_but_does_not_repeat_its_own_read_only() {
    let old = cluster().await;
    let new = old.standby().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("run_demoted"));
    let own = "BEGIN READ ONLY; INSERT INTO numbers VALUES (1)";
    let refused = ends(pool.run("own", async |client| client.batch_execute(own).await)).await;
    assert_eq!(
        (told(refused).1, pool.status().retries),
        (Outcome::NotApplied, 0)
    );

    warm(&pool, 1).await;
    address.point_to(new.addr());
    new.promote().await;
    old.set("default_transaction_read_only", "on").await;
    through_run(&pool, 1).await.unwrap();
    assert_eq!(count_numbers(&new).await, 1);
}

#[tokio::test]
async fn a_message_is_one_line_without_the_servers_detail() {
    let cluster = cluster().await;
    cluster
        .sql("ALTER TABLE numbers ADD UNIQUE (n); INSERT INTO numbers VALUES (4711)")
        .await;
    let pool = pool(&cluster.url(), config("one_line"));
    for error in [
        pool.execute(INSERT, &[&4711_i64]).await.unwrap_err(),
        through_run(&pool, 4711).await.unwrap_err(),
        in_transaction(&pool, 4711).await.unwrap_err(),
        borrowed(&pool, 4711).await.unwrap_err(),
    ] {
        let message = error.to_string();
        assert!(
            message.contains("duplicate key") && !message.contains("4711"),
            "{message}"
        );
        assert!(
            error
                .as_db_error()
                .unwrap()
                .detail()
                .unwrap()
                .contains("4711")
        );
    }
    let two_lines = "DO $$BEGIN RAISE E'one\\r\\ntwo' USING HINT = 'three'; END$$";
    let message = pool.execute(two_lines, &[]).await.unwrap_err().to_string();
    assert!(
        message.lines().count() == 1 && message.contains("two"),
        "{message}"
    );
}

#[tokio::test]
async fn a_very_long_error_is_still_the_servers_own() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("long_error").max_size(1));
    let cast = "INSERT INTO numbers VALUES ($1::text::int8)";
    // The error quotes the value, and the pool reads only 4 KiB of an error. These lengths put that
    // cut in each of its fields.
    for length in (3950..4100).chain([100_000]) {
        let value = "x".repeat(length);
        assert_eq!(
            told(pool.execute(cast, &[&value]).await),
            (ErrorKind::Statement, Outcome::NotApplied)
        );
        let recovers = pool.transaction(async |tx| {
            tx.batch_execute("SAVEPOINT s").await?;
            tx.execute(cast, &[&value]).await.unwrap_err();
            tx.batch_execute("ROLLBACK TO s").await?;
            tx.execute(INSERT, &[&1_i64]).await
        });
        recovers.await.unwrap();
    }
    assert_eq!(count_numbers(&cluster).await, 151);
    assert_eq!((pool.status().opened, pool.status().retries), (1, 0));
}

#[tokio::test]
async fn run_does_not_take_an_earlier_request_for_the_write_that_failed() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("run_several"));
    for (first, stored) in [
        ("TABLE numbers", 0),
        ("SELECT 1", 0),
        ("INSERT INTO numbers VALUES (1) RETURNING n", 1),
    ] {
        let call = pool.run("several", async |client| {
            client.query_one(first, &[]).await?;
            client.execute(INSERT, &[&"no number"]).await
        });
        assert_eq!(told(call.await).1, Outcome::Unknown, "{first}");
        assert_eq!(count_numbers(&cluster).await, stored);
    }
}

#[tokio::test]
async fn query_one_does_not_wait_for_the_rest_of_a_long_read() {
    let cluster = cluster().await;
    let config = config("surplus_rows").acquire_timeout(Duration::from_secs(600));
    let pool = pool(&cluster.url(), config);
    let endless = "SELECT repeat('x', 10000), pg_sleep(0.05)::text FROM generate_series(1, 10000)";
    assert_eq!(
        told(ends(pool.query_one(endless, &[])).await),
        (ErrorKind::Statement, Outcome::Unknown)
    );
}
