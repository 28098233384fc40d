//! Read-only scopes.

use mendpool::tokio_postgres::IsolationLevel::Serializable;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, ErrorKind, Outcome};

use crate::route::{Route, on_both_routes};
use crate::support::{CREATE_LEAK, INSERT, NEEDLE, told};

on_both_routes![
    a_read_whose_reply_is_lost_is_repeated,
    a_write_fails_at_once_and_keeps_the_connection,
    no_rows_come_from_outside_the_transaction,
    what_a_read_sets_does_not_outlive_it,
];

const ECHO: &str = "SELECT $1::int8";
const REFUSED: (ErrorKind, Outcome) = (ErrorKind::Statement, Outcome::NotApplied);

async fn a_read_whose_reply_is_lost_is_repeated(route: &Route) {
    let pool = route.pool(1);
    let reads = pool.scope().read_only().set("app.tenant", 1);
    for db in [reads.clone(), reads.isolation_level(Serializable)] {
        db.query_one(ECHO, &[&0_i64]).await.unwrap();
        route.link.drop_reply_to(&NEEDLE.to_be_bytes());
        let row = db.query_one(ECHO, &[&NEEDLE]).await.unwrap();
        assert_eq!(row.get::<_, i64>(0), NEEDLE);

        // The watchdog ends the lost backend, and the reply to its own ROLLBACK may be the one to go.
        let retries = pool.status().retries;
        testkit::eventually("the transaction loses its reply", || async {
            route.link.drop_reply_to(b"ROLLBACK");
            let row = db.transaction(async |tx| tx.query_one(ECHO, &[&7_i64]).await);
            assert_eq!(row.await.unwrap().get::<_, i64>(0), 7);
            pool.status().retries > retries
        })
        .await;
    }
    let status = pool.status();
    assert_eq!((status.retries, status.unknown_outcomes), (4, 0));
}

async fn a_write_fails_at_once_and_keeps_the_connection(route: &Route) {
    let writer =
        "CREATE FUNCTION add() RETURNS void LANGUAGE sql AS 'INSERT INTO numbers VALUES (1)'";
    route.cluster.sql(writer).await;
    let pool = route.pool(1);
    let db = pool.scope().read_only().exactly_once();
    for result in [
        db.execute(INSERT, &[&1_i64]).await,
        db.execute("SELECT add()", &[]).await,
        db.transaction(async |tx| tx.execute(INSERT, &[&1_i64]).await)
            .await,
    ] {
        assert_eq!(
            result.as_ref().unwrap_err().code(),
            Some(&SqlState::READ_ONLY_SQL_TRANSACTION)
        );
        assert_eq!(told(result), REFUSED);
    }
    let unlocked = db.clone().set("transaction_read_only", "off");
    assert_eq!(told(unlocked.execute("SELECT add()", &[]).await), REFUSED);
    let ignores_its_error =
        db.transaction(async |tx| Ok::<_, Error>(tx.query("SELECT 1 / 0", &[]).await.is_ok()));
    assert_eq!(told(ignores_its_error.await), REFUSED);

    db.query_one(ECHO, &[&1_i64]).await.unwrap();
    let status = pool.status();
    assert_eq!((status.opened, status.retries), (1, 0));
    assert!(route.numbers().await.is_empty());
}

async fn no_rows_come_from_outside_the_transaction(route: &Route) {
    let pool = route.pool(1);
    let reads = pool.scope().read_only();
    reads.query(ECHO, &[&1_i64]).await.unwrap();
    let bad_setting = reads.clone().set("work_mem", "much");
    assert_eq!(told(bad_setting.query(ECHO, &[&1_i64]).await), REFUSED);

    route.link.replace_reply_to(b"BEGIN", "XX000");
    reads.query(ECHO, &[&1_i64]).await.unwrap();
    assert_eq!(pool.status().retries, 1);

    // A standby refuses to begin at this level.
    let standby = route.cluster.standby().await;
    route.address.point_to(standby.addr());
    route.address.cut();
    let url = format!("{}?target_session_attrs=standby", route.link.url());
    let on_standby = crate::support::pool(&url, route.config().max_size(1));
    let reads = on_standby.scope().read_only();
    for _cold_then_warm in 0..2 {
        let db = reads.clone().isolation_level(Serializable);
        let error = db.query(ECHO, &[&1_i64]).await.unwrap_err();
        assert!(error.to_string().contains("serializable"), "{error}");
        assert_eq!((error.kind(), error.outcome()), REFUSED);
        reads.query(ECHO, &[&1_i64]).await.unwrap();
    }
}

async fn what_a_read_sets_does_not_outlive_it(route: &Route) {
    const LEAK: &str = "SELECT leak()";
    const LOOK: &str = "SELECT coalesce(current_setting('app.leak', true), '')";
    route.cluster.sql(CREATE_LEAK).await;
    let pool = route.pool(1);
    let reads = pool.scope().read_only();
    for db in [reads.clone(), reads.isolation_level(Serializable)] {
        db.query(LEAK, &[]).await.unwrap();
        db.batch_execute(LEAK).await.unwrap();
        db.transaction(async |tx| tx.query(LEAK, &[]).await)
            .await
            .unwrap();
        assert_eq!(
            pool.query_one(LOOK, &[]).await.unwrap().get::<_, &str>(0),
            ""
        );
    }
    assert_eq!(pool.status().opened, 1);
}
