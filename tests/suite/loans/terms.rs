//! Each term, against what the borrower asks for itself.

use std::time::Duration;

use mendpool::ErrorKind;
use mendpool::tokio_postgres::IsolationLevel::{ReadCommitted, RepeatableRead, Serializable};

use super::{code, setting};
use crate::route::{Route, on_both_routes};
use crate::scopes::round_trips::round_trips;
use crate::support::{INSERT, pool_without_cleaning};

on_both_routes![
    the_stricter_isolation_level_holds,
    a_read_only_loan_writes_nothing,
    sql_that_would_leave_the_terms_is_refused,
    a_transaction_may_be_begun_and_ended_by_any_method,
    a_string_that_looks_like_a_commit_is_none,
    a_bad_setting_fails_each_request_and_stores_nothing,
    the_timeout_limits_the_wait_and_not_the_loan,
    the_terms_cost_no_round_trip,
];

async fn the_stricter_isolation_level_holds(route: &Route) {
    const LEVEL: &str = "transaction_isolation";
    let db = route.pool(1).scope().set("app.tenant", 1);
    let mut client = db
        .clone()
        .isolation_level(RepeatableRead)
        .get()
        .await
        .unwrap();
    assert_eq!(setting(&client, LEVEL).await, "repeatable read");
    for (own, expected) in [
        (ReadCommitted, "repeatable read"),
        (Serializable, "serializable"),
    ] {
        let tx = client
            .build_transaction()
            .isolation_level(own)
            .start()
            .await
            .unwrap();
        assert_eq!(setting(tx.client(), LEVEL).await, expected);
    }
    for weaker in [
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
        "SET LOCAL transaction_isolation = 'read uncommitted'",
        "BEGIN ISOLATION LEVEL READ COMMITTED",
    ] {
        let tx = client.transaction().await.unwrap();
        assert_eq!(code(tx.batch_execute(weaker).await), "0A000", "{weaker}");
    }
    let batch = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT 1";
    assert_eq!(code(client.batch_execute(batch).await), "0A000");
    drop(client);

    let mut client = db.get().await.unwrap();
    let tx = client.transaction().await.unwrap();
    tx.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", &[])
        .await
        .unwrap();
    assert_eq!(setting(tx.client(), LEVEL).await, "serializable");
    assert_eq!(setting(tx.client(), "app.tenant").await, "1");
}

async fn a_read_only_loan_writes_nothing(route: &Route) {
    let pool = route.pool(1);
    let mut client = pool.scope().read_only().get().await.unwrap();
    assert_eq!(code(client.execute(INSERT, &[&1_i64]).await), "25006");
    let tx = client.transaction().await.unwrap();
    assert_eq!(code(tx.execute(INSERT, &[&2_i64]).await), "25006");
    assert_eq!(code(tx.commit().await), "25P02");
    assert_eq!(
        code(client.build_transaction().read_only(false).start().await),
        "0A000"
    );
    assert_eq!(code(client.batch_execute("NOTIFY a").await), "0A000");
    // What it sets for its session lasts, as on a plain loan.
    client
        .batch_execute("SET TIME ZONE 'Asia/Tokyo'")
        .await
        .unwrap();
    assert_eq!(setting(&client, "TimeZone").await, "Asia/Tokyo");
    drop(client);
    assert_ne!(
        setting(&pool.get().await.unwrap(), "TimeZone").await,
        "Asia/Tokyo"
    );
    assert!(route.numbers().await.is_empty());
}

async fn sql_that_would_leave_the_terms_is_refused(route: &Route) {
    let db = route.pool(1).scope().set("app.tenant", 1).exactly_once();
    let mut client = db.get().await.unwrap();
    for sql in [
        "BEGIN; INSERT INTO numbers VALUES (1)",
        "INSERT INTO numbers VALUES (1); COMMIT",
        "COMMIT AND CHAIN",
        "ROLLBACK AND CHAIN",
        "PREPARE TRANSACTION 'a'",
    ] {
        assert_eq!(code(client.batch_execute(sql).await), "0A000", "{sql}");
        let tx = client.transaction().await.unwrap();
        tx.execute(INSERT, &[&2_i64]).await.unwrap();
        assert_eq!(code(tx.batch_execute(sql).await), "0A000", "{sql}");
        assert_eq!(code(tx.commit().await), "25P02", "{sql}");
        assert_eq!(setting(&client, "app.tenant").await, "1");
    }
    assert!(route.numbers().await.is_empty());
}

async fn a_transaction_may_be_begun_and_ended_by_any_method(route: &Route) {
    let db = route.pool(1).scope().set("app.tenant", 1).exactly_once();
    let client = db.get().await.unwrap();
    let send = async |method, sql: &str| match method {
        0 => client.execute(sql, &[]).await.map(drop).unwrap(),
        1 => client.query_typed(sql, &[]).await.map(drop).unwrap(),
        _ => assert_eq!(client.simple_query(sql).await.unwrap().len(), 1),
    };
    for method in 0..3_i64 {
        for (end, n) in [("end", method), ("abort", -1)] {
            send(method, "begin").await;
            client.execute(INSERT, &[&n]).await.unwrap();
            assert_eq!(setting(&client, "app.tenant").await, "1");
            send(method, end).await;
            send(method, "COMMIT").await;
        }
    }
    let pipelined = tokio::try_join!(biased;
        client.batch_execute("BEGIN"),
        client.batch_execute("INSERT INTO numbers SELECT current_setting('app.tenant')::int + 2"),
        client.batch_execute("COMMIT"),
        client.batch_execute("INSERT INTO numbers SELECT current_setting('app.tenant')::int + 3"),
    );
    pipelined.unwrap();
    assert_eq!(route.numbers().await, [0, 1, 2, 3, 4]);
}

async fn a_string_that_looks_like_a_commit_is_none(route: &Route) {
    let db = route.pool(1).scope().set("app.tenant", 1);
    let mut client = db.get().await.unwrap();
    let odd = client.prepare(r"SELECT 'C:\', '; commit'").await.unwrap();
    client.execute(&odd, &[]).await.unwrap();

    // After a second, a write outside a transaction would be validated in one of its own.
    let insert = client.prepare(INSERT).await.unwrap();
    let tx = client.transaction().await.unwrap();
    tx.execute("INSERT INTO numbers VALUES (1)", &[])
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_millis(1100)).await;
    tokio::try_join!(biased; tx.execute(&odd, &[]), tx.execute(&insert, &[&2_i64])).unwrap();
    tx.commit().await.unwrap();
    assert_eq!(route.numbers().await, [1, 2]);
}

async fn a_bad_setting_fails_each_request_and_stores_nothing(route: &Route) {
    const WRITE: &str = "INSERT INTO numbers VALUES (1)";
    let pool = route.pool(1);
    let mut client = pool.scope().set("role", "nobody").get().await.unwrap();
    let error = mendpool::Error::from(client.batch_execute(WRITE).await.unwrap_err());
    assert!(error.to_string().contains("cannot set \"role\""), "{error}");
    let tx = client.transaction().await.unwrap();
    let (first, second) = tokio::join!(tx.execute_typed(WRITE, &[]), tx.batch_execute(WRITE));
    assert!(first.is_err() && second.is_err() && tx.commit().await.is_err());
    assert!(route.numbers().await.is_empty());

    let error = pool.scope().set("role", "none").get().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}

async fn the_timeout_limits_the_wait_and_not_the_loan(route: &Route) {
    let pool = route.pool(1);
    let db = pool
        .scope()
        .timeout(Duration::from_millis(500))
        .max_attempts(0);
    let held = pool.get().await.unwrap();
    assert_eq!(db.get().await.unwrap_err().kind(), ErrorKind::TimedOut);
    drop(held);
    let client = db.get().await.unwrap();
    client.batch_execute("SELECT pg_sleep(0.7)").await.unwrap();
}

async fn the_terms_cost_no_round_trip(route: &Route) {
    let config = route.config().max_size(1).exercise_on_return(false);
    let pool = pool_without_cleaning(&route.link.url(), config);
    let tenant = pool
        .scope()
        .set("app.tenant", 7)
        .set("search_path", "public");
    for (db, alone) in [(tenant.clone(), 1), (tenant.exactly_once(), 2)] {
        for (is_transaction, expected) in [(false, alone), (true, 3)] {
            let work = async || {
                let mut client = db.get().await.unwrap();
                let write = client
                    .prepare_cached("INSERT INTO numbers VALUES (1)")
                    .await
                    .unwrap();
                if !is_transaction {
                    client.execute(&write, &[]).await.unwrap();
                    return;
                }
                let tx = client.transaction().await.unwrap();
                tx.execute(&write, &[]).await.unwrap();
                tx.commit().await.unwrap();
            };
            assert_eq!(round_trips(&route.link, work).await, expected, "{db:?}");
        }
    }
}
