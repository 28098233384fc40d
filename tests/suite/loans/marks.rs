//! Which of a borrower's commits are marked, and in which row.

use std::time::Duration;

use super::{assert_rolled_back, code, exactly_once};
use crate::route::{Route, on_both_routes};
use crate::settling::COMMIT;
use crate::support::{INSERT, ends};

on_both_routes![
    a_transaction_that_cannot_be_marked_goes_as_without,
    a_lone_read_writes_no_mark,
    a_function_that_only_notifies_is_settled,
    a_write_behind_an_escaped_quote_is_settled,
    a_long_loan_takes_new_rows,
    a_new_row_may_take_longer_than_the_scopes_timeout,
    a_new_row_does_not_depend_on_the_borrowers_session,
];

const MARKS: &str = "SELECT sum(attempt)::int8 FROM mendpool_commits";

async fn a_transaction_that_cannot_be_marked_goes_as_without(route: &Route) {
    route
        .cluster
        .sql("CREATE ROLE clerk; GRANT ALL ON numbers TO clerk")
        .await;
    let mut client = exactly_once(route).await;
    let tx = client
        .build_transaction()
        .read_only(true)
        .start()
        .await
        .unwrap();
    tx.batch_execute("TABLE numbers").await.unwrap();
    tx.commit().await.unwrap();
    for (n, sql, fails) in [
        (1_i64, "SET TRANSACTION READ ONLY", false),
        (2, "SET LOCAL ROLE clerk", false),
        (3, "SELECT 1 / 0", true),
    ] {
        let tx = client.transaction().await.unwrap();
        tx.execute(INSERT, &[&n]).await.unwrap();
        assert_eq!(tx.batch_execute(sql).await.is_err(), fails);
        match tx.commit().await {
            result if fails => assert_eq!(code(result), "25P02"),
            result => result.unwrap(),
        }
    }
    let by_default = "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY";
    if !route.is_pooled() {
        client.batch_execute(by_default).await.unwrap();
        client.batch_execute("TABLE numbers").await.unwrap();
        let undo = "SET default_transaction_read_only = off";
        client.batch_execute(undo).await.unwrap();
        let marks = route.cluster.value::<i64>(MARKS).await;
        let no_change = "UPDATE numbers SET n = n";
        client.batch_execute(no_change).await.unwrap();
        assert_eq!(route.cluster.value::<i64>(MARKS).await, marks + 1);
    }
    let tx = client
        .build_transaction()
        .read_only(true)
        .start()
        .await
        .unwrap();
    tx.batch_execute("TABLE numbers").await.unwrap();
    route.link.drop_reply_to(b"COMMIT");
    assert_rolled_back(tx.commit().await);
    assert_eq!(route.numbers().await, [1, 2]);
}

async fn a_lone_read_writes_no_mark(route: &Route) {
    let add = "CREATE FUNCTION add() RETURNS int8 LANGUAGE sql AS 'INSERT INTO numbers VALUES (1) RETURNING n'";
    route.cluster.sql(add).await;
    let client = exactly_once(route).await;
    client.query("TABLE numbers", &[]).await.unwrap();
    assert_eq!(route.cluster.value::<i64>(MARKS).await, 0);
    route.link.drop_reply_to(COMMIT);
    ends(client.query_one("SELECT add()", &[])).await.unwrap();
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![1], [1, 0, 0])
    );
}

async fn a_function_that_only_notifies_is_settled(route: &Route) {
    let ring = "CREATE FUNCTION ring() RETURNS void LANGUAGE sql AS 'NOTIFY bell'";
    route.cluster.sql(ring).await;
    let client = exactly_once(route).await;
    let ring = client.prepare("SELECT ring()").await.unwrap();
    route.link.drop_reply_to(b"COMMIT");
    ends(client.execute(&ring, &[])).await.unwrap();
    assert_eq!(route.settlings(), [1, 0, 0]);
}

/// With standard strings, each batch would be one statement that stores nothing.
async fn a_write_behind_an_escaped_quote_is_settled(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    let legacy = "ALTER DATABASE postgres SET standard_conforming_strings = off";
    route.cluster.sql(legacy).await;
    route.cluster.terminate_backends().await;
    for (n, first) in [
        (1, r"SET LOCAL app.name = 'O\'Brien'"),
        (
            2,
            r"SELECT FROM pg_catalog.pg_type WHERE typname = 'O\'Brien'",
        ),
    ] {
        let batch = format!("{first}; INSERT INTO numbers VALUES ({n})");
        let client = db.get().await.unwrap();
        route.link.drop_reply_to(b"COMMIT");
        client.batch_execute(&batch).await.expect(first);
    }
    assert_eq!(route.cluster.numbers().await, [1, 2]);
}

async fn a_long_loan_takes_new_rows(route: &Route) {
    const ROWS: &str = "SELECT array_agg(attempt) FROM mendpool_commits";
    let client = exactly_once(route).await;
    let insert = client.prepare(INSERT).await.unwrap();
    for n in 0..260_i64 {
        client.execute(&insert, &[&n]).await.unwrap();
    }
    assert_eq!(route.cluster.value::<Vec<i64>>(ROWS).await, [10]);
    route.cluster.sql("DELETE FROM mendpool_commits").await;
    assert_rolled_back(client.execute(&insert, &[&-1_i64]).await);
    client.execute(&insert, &[&260_i64]).await.unwrap();

    route.cluster.sql("DROP TABLE mendpool_commits").await;
    assert_rolled_back(client.execute(&insert, &[&-1_i64]).await);
    let error = mendpool::Error::from(client.execute(&insert, &[&-1_i64]).await.unwrap_err());
    assert!(error.to_string().contains("create_commit_table"), "{error}");
    assert_eq!(route.numbers().await, Vec::from_iter(0..=260));
}

async fn a_new_row_may_take_longer_than_the_scopes_timeout(route: &Route) {
    let timeout = Duration::from_secs(2);
    let db = route.pool(1).scope().exactly_once().timeout(timeout);
    let client = db.get().await.unwrap();
    for n in 0..250_i64 {
        client.execute(INSERT, &[&n]).await.unwrap();
    }
    let rival = route.cluster.client().await;
    rival
        .batch_execute("BEGIN; LOCK mendpool_commits")
        .await
        .unwrap();
    let release = async {
        tokio::time::sleep(timeout + timeout / 4).await;
        rival.batch_execute("END").await.unwrap();
    };
    tokio::join!(client.execute(INSERT, &[&250_i64]), release)
        .0
        .unwrap();
}

async fn a_new_row_does_not_depend_on_the_borrowers_session(route: &Route) {
    let client = exactly_once(route).await;
    let insert = "INSERT INTO public.numbers VALUES (1)";
    let clerk = "CREATE ROLE clerk; GRANT ALL ON numbers TO clerk";
    route.cluster.sql(clerk).await;
    for set in ["SET ROLE clerk", "SET search_path = ''"] {
        // A pooler has no session to keep it in.
        assert_eq!(client.batch_execute(set).await.is_err(), route.is_pooled());
    }
    for _ in 0..260 {
        client.batch_execute(insert).await.unwrap();
    }
    route.link.drop_reply_to(COMMIT);
    ends(client.batch_execute(insert)).await.unwrap();
    assert_eq!(route.numbers().await.len(), 261);
}
