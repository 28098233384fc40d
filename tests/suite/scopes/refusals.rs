//! SQL that would leave a call's terms, or its transaction.

use mendpool::postgres::Executor;
use mendpool::tokio_postgres::IsolationLevel::RepeatableRead;
use mendpool::{Error, ErrorKind, Outcome};

use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, pool_without_cleaning, told};

on_both_routes![
    transaction_control_is_refused_before_anything_is_sent,
    in_a_transaction_it_fails_the_work_by_any_method,
    a_read_only_scope_refuses_what_its_rollback_would_undo,
    work_that_leaves_a_transaction_open_fails,
    rollback_to_is_read_in_a_batch_of_any_shape,
    the_terms_hold_in_front_of_a_lock_without_taking_the_snapshot,
    an_error_in_a_first_batch_has_its_own_position,
];

const REFUSED: (ErrorKind, Outcome) = (ErrorKind::Statement, Outcome::NotApplied);
const CONTROL: [&str; 7] = [
    "BEGIN; SELECT 1; COMMIT; BEGIN; DELETE FROM numbers; COMMIT",
    "DELETE FROM numbers; END",
    "ROLLBACK; DELETE FROM numbers",
    "BEGIN READ WRITE",
    "COMMIT",
    "ROLLBACK AND CHAIN",
    "PREPARE TRANSACTION 'x'",
];

fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
    assert_eq!((error.kind(), error.outcome()), REFUSED);
}

async fn transaction_control_is_refused_before_anything_is_sent(route: &Route) {
    let config = route.config().max_size(1).exercise_on_return(false);
    let config = config.check_after_idle(std::time::Duration::from_secs(600));
    let plain = pool_without_cleaning(&route.link.url(), config).scope();
    let marked = plain.clone().exactly_once();
    marked.execute(INSERT, &[&1_i64]).await.unwrap();
    // It is cached now, and so will not be parsed again.
    plain.execute("COMMIT", &[]).await.unwrap();
    let sent = route.link.bytes_to_server();
    for db in [
        plain.clone().set("app.tenant", 1),
        plain.clone().read_only(),
        marked,
    ] {
        for sql in CONTROL {
            assert_refused(db.batch_execute(sql).await, "begins or ends a transaction");
            assert_refused(db.execute(sql, &[]).await, "begins or ends a transaction");
        }
    }
    assert_eq!(route.link.bytes_to_server(), sent);
    assert_eq!(route.numbers().await, [1]);

    let only_looks_like_it = r"SELECT 'C:\', '; commit'";
    let db = plain.read_only();
    db.batch_execute(only_looks_like_it).await.unwrap();
    let db = db.set("standard_conforming_strings", "off");
    assert_refused(db.batch_execute(only_looks_like_it).await, "begins or ends");
}

async fn in_a_transaction_it_fails_the_work_by_any_method(route: &Route) {
    let pool = route.pool(1);
    for sql in CONTROL.into_iter().chain(["ROLLBACK"]) {
        let ignores_it = pool.transaction(async |tx| {
            tx.execute(INSERT, &[&1_i64]).await?;
            let _ = tx.client().batch_execute(sql).await;
            tx.client().execute(INSERT, &[&2_i64]).await.unwrap_err();
            Ok::<_, Error>(())
        });
        assert_refused(ignores_it.await, "rolled back");
    }
    let recovers = pool.transaction(async |tx| {
        let refused = tx.savepoint(async |tx| tx.batch_execute("COMMIT").await);
        assert_refused(refused.await, "begins or ends a transaction");
        tx.execute(INSERT, &[&3_i64]).await
    });
    recovers.await.unwrap();
    assert_eq!(route.numbers().await, [3]);
    assert_eq!((pool.status().retries, pool.status().closed), (0, 0));
}

async fn a_read_only_scope_refuses_what_its_rollback_would_undo(route: &Route) {
    let db = route.pool(1).scope().read_only();
    for sql in [
        "NOTIFY news",
        "SELECT pg_catalog.pg_notify('news', '')",
        "DO $$BEGIN IF true THEN NOTIFY news; END IF; END$$",
        "SET TRANSACTION READ WRITE",
        "SET LOCAL transaction_read_only = off",
    ] {
        assert_refused(db.execute(sql, &[]).await, "read-only scope");
        let inside = db.transaction(async |tx| Ok(tx.client().batch_execute(sql).await?));
        assert_refused(inside.await, "read-only scope");
    }
    let harmless = "SELECT 'NOTIFY news' AS notify";
    db.query_one(harmless, &[]).await.unwrap();
}

async fn work_that_leaves_a_transaction_open_fails(route: &Route) {
    const OPEN: &str = "left a transaction open";
    let pool = route.pool(1);
    assert_refused(pool.execute("BEGIN", &[]).await, OPEN);
    let open = pool.run("open", async |client| {
        client.batch_execute("BEGIN").await?;
        client.execute(INSERT, &[&1_i64]).await
    });
    assert_refused(open.await, OPEN);
    // The error comes ahead of the status, and the more so with a table to drop in between.
    for (end, is_open) in [("", true), ("ROLLBACK;", false)].repeat(10) {
        let batch = format!("BEGIN; {end} CREATE TABLE undone (t text); SELECT 1 / 0; COMMIT");
        let ignored = pool.run("ignored", async |client| {
            Ok(client.batch_execute(&batch).await.is_err())
        });
        match is_open {
            true => assert_refused(ignored.await, OPEN),
            false => assert!(ignored.await.unwrap()),
        }
    }
    let after_a_commit = "INSERT INTO numbers VALUES (2); COMMIT; BEGIN";
    assert_eq!(
        told(pool.batch_execute(after_a_commit).await).1,
        Outcome::Unknown
    );
    let rolls_back_by_itself = pool.run("dry run", async |client| {
        client.transaction().await?.execute(INSERT, &[&3_i64]).await
    });
    rolls_back_by_itself.await.unwrap();
    assert_eq!(route.numbers().await, [2]);
}

async fn rollback_to_is_read_in_a_batch_of_any_shape(route: &Route) {
    let pool = route.pool(1);
    for filler in ["", &"SELECT 1;".repeat(20_000), "DO $$BEGIN NULL; END$$;"] {
        let batch = format!("INSERT INTO numbers VALUES (1); SAVEPOINT s; {filler} ROLLBACK TO s");
        let good = pool.transaction(async |tx| tx.batch_execute(&batch).await);
        good.await.unwrap();
        let open = pool.batch_execute(&format!("BEGIN; {batch}")).await;
        assert_refused(open, "left a transaction open");
    }
    assert_eq!(route.numbers().await, [1, 1, 1]);
}

async fn the_terms_hold_in_front_of_a_lock_without_taking_the_snapshot(route: &Route) {
    const LOOK: &str = "SELECT (SELECT count(*) FROM numbers), current_setting($1)";
    const LEVEL: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ";
    let schema = r#"CREATE SCHEMA "Odd, ""one"; CREATE TABLE "Odd, ""one".odd ()"#;
    route.cluster.sql(schema).await;
    // It is longer than an identifier may be.
    let name = format!("request.jwt.claim.{}", "a".repeat(50));
    let db = (route.pool(1).scope().set(&name, r"it's \"))
        .set("search_path", r#"$user, "Odd, ""one" ,PUBLIC"#);
    let locking = db.clone().isolation_level(RepeatableRead);
    let openings = [
        (&db, &[LEVEL][..]),
        (&db, &[&format!("SET LOCAL lock_timeout = '5s'; {LEVEL}")]),
        (&locking, &["LOCK odd"]),
        (&locking, &["SET LOCAL lock_timeout = '5s'", "LOCK odd"]),
        (&locking, &["SAVEPOINT try", "LOCK odd NOWAIT"]),
    ];
    for (stored, (db, opening)) in (1_i64..).zip(openings) {
        let work = db.transaction(async |tx| {
            for sql in opening {
                match sql.contains(';') {
                    true => tx.batch_execute(sql).await?,
                    false => _ = tx.execute(sql, &[]).await?,
                }
            }
            route.cluster.sql("INSERT INTO numbers VALUES (1)").await;
            tx.query_one(LOOK, &[&name]).await
        });
        let row = work.await.unwrap();
        assert_eq!((row.get(0), row.get(1)), (stored, r"it's \"));
    }
}

async fn an_error_in_a_first_batch_has_its_own_position(route: &Route) {
    let pool = route.pool(1);
    for sql in ["SELECT 1; SELEKT", "SELECT 1; SELECT no_such"] {
        let position = |error: Error| error.as_db_error().unwrap().position().cloned();
        let plain = position(pool.batch_execute(sql).await.unwrap_err());
        let enclosed = pool.scope().read_only().batch_execute(sql).await;
        assert!(plain.is_some() && position(enclosed.unwrap_err()) == plain);
    }
}
