//! A borrower's commit in doubt, and each way in which that can end.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{SinkExt, TryStreamExt};
use mendpool::Outcome;
use testkit::{Ledger, Mode, Withheld, eventually};

use super::{assert_rolled_back, code, exactly_once};
use crate::route::{Route, on_both_routes};
use crate::settling::COMMIT;
use crate::support::{INSERT, NEEDLE, drop_at, ends, within_polls};

on_both_routes![
    a_lone_write_whose_reply_is_lost_returns_its_rows,
    a_commit_whose_reply_is_lost_succeeds,
    a_commit_that_never_arrives_is_rolled_back,
    a_cut_before_any_commit_is_rolled_back,
    a_copy_is_settled_or_rolled_back,
    a_stream_that_is_cut_is_rolled_back,
    a_cut_look_up_does_not_deny_the_commit_before_it,
    a_dropped_savepoint_leaves_the_error_to_a_caller,
    a_first_row_waits_for_its_commit,
    a_proxys_own_error_is_settled,
    every_connection_settles_while_others_wait,
    a_settling_that_runs_out_of_time_is_unknown,
    a_borrower_may_leave_at_any_await,
];

const ADD: &str = "INSERT INTO numbers VALUES ($1) RETURNING n + 1";

async fn assert_closed(client: &mendpool::PgConnection) {
    let later = client.execute(INSERT, &[&-1_i64]).await;
    assert!(later.unwrap_err().is_closed());
}

async fn a_lone_write_whose_reply_is_lost_returns_its_rows(route: &Route) {
    let client = exactly_once(route).await;
    let add = client.prepare(ADD).await.unwrap();
    route.link.drop_reply_to(COMMIT);
    let (first, behind) = ends(async {
        tokio::join!(biased; client.query_one(&add, &[&1_i64]), client.execute(&add, &[&2_i64]))
    })
    .await;
    assert_eq!(first.unwrap().get::<_, i64>(0), 2);
    assert_rolled_back(behind);
    assert_closed(&client).await;
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![1], [1, 0, 0])
    );
}

async fn a_commit_whose_reply_is_lost_succeeds(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    let mut client = db.get().await.unwrap();
    let tx = client.transaction().await.unwrap();
    // The driver closes this statement just ahead of the commit, and that reply is lost too.
    tx.execute(INSERT, &[&1_i64]).await.unwrap();
    route.link.drop_reply_to(COMMIT);
    ends(tx.commit()).await.unwrap();
    assert_closed(&client).await;
    drop(client);

    let client = db.get().await.unwrap();
    client.execute("BEGIN", &[]).await.unwrap();
    client.execute(INSERT, &[&3_i64]).await.unwrap();
    route.link.drop_reply_to(COMMIT);
    ends(client.execute("COMMIT", &[])).await.unwrap();
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![1, 3], [2, 0, 0])
    );
}

async fn a_commit_that_never_arrives_is_rolled_back(route: &Route) {
    let mut client = exactly_once(route).await;
    let tx = client.transaction().await.unwrap();
    tx.execute(INSERT, &[&1_i64]).await.unwrap();
    route
        .link
        .withhold_request(COMMIT, Withheld::WholePiece, None);
    assert_rolled_back(ends(tx.commit()).await);
    assert_closed(&client).await;
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![], [0, 1, 0])
    );
}

async fn a_cut_before_any_commit_is_rolled_back(route: &Route) {
    let pool = route.pool(1);
    let db = pool.scope().exactly_once();
    let cut = async || {
        route.link.cut();
        tokio::time::sleep(Duration::from_millis(50)).await;
    };
    for moment in 0..6 {
        let mut client = db.get().await.unwrap();
        if moment == 0 {
            route.link.drop_reply_to(&NEEDLE.to_be_bytes());
            assert_rolled_back(client.execute(INSERT, &[&NEEDLE]).await);
        } else if moment == 1 {
            cut().await;
            assert_rolled_back(client.transaction().await);
        } else {
            let tx = client.transaction().await.unwrap();
            tx.execute(INSERT, &[&1_i64]).await.unwrap();
            match moment {
                2 | 3 => cut().await,
                _ => route.link.drop_reply_to(&NEEDLE.to_be_bytes()),
            }
            if moment == 2 {
                assert_rolled_back(tx.commit().await);
            } else {
                assert_rolled_back(tx.execute(INSERT, &[&NEEDLE]).await);
                match moment {
                    5 => assert!(tx.commit().await.unwrap_err().is_closed()),
                    _ => tx.rollback().await.unwrap(),
                }
            }
        }
        let later = ends(client.execute(INSERT, &[&2_i64])).await;
        assert!(later.unwrap_err().is_closed(), "{moment}");
    }
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![], [0, 0, 0])
    );
}

async fn a_copy_is_settled_or_rolled_back(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    for is_cut_midway in [true, false] {
        let client = db.get().await.unwrap();
        let mut sink = pin!(client.copy_in("COPY numbers FROM STDIN").await.unwrap());
        match is_cut_midway {
            true => route.link.cut(),
            false => route.link.drop_reply_to(COMMIT),
        }
        for _ in 0..100 {
            sink.send(Bytes::from("1\n")).await.unwrap();
        }
        match (is_cut_midway, ends(sink.finish()).await) {
            (true, result) => assert_rolled_back(result),
            (false, result) => assert_eq!(result.unwrap(), 100),
        }
    }
    assert_eq!(route.numbers().await, [1; 100]);
}

async fn a_stream_that_is_cut_is_rolled_back(route: &Route) {
    let client = exactly_once(route).await;
    let sql = "SELECT repeat('x', 1000000) FROM generate_series(1, 200)";
    let mut rows = pin!(client.query_raw(sql, [0; 0]).await.unwrap());
    rows.try_next().await.unwrap();
    route.link.cut();
    assert_rolled_back(ends(rows.try_for_each(async |_| Ok(()))).await);
}

async fn a_cut_look_up_does_not_deny_the_commit_before_it(route: &Route) {
    route.cluster.sql("CREATE TYPE mood AS ENUM ('sad')").await;
    let client = exactly_once(route).await;
    route.link.drop_reply_to(b"pg_enum");
    let add = "INSERT INTO numbers VALUES (1) RETURNING 'sad'::mood";
    let error = ends(client.query_typed(add, &[])).await.unwrap_err();
    assert_eq!(mendpool::Error::from(error).outcome(), Outcome::Unknown);
    assert_eq!(route.numbers().await, [1]);
}

async fn a_dropped_savepoint_leaves_the_error_to_a_caller(route: &Route) {
    let mut client = exactly_once(route).await;
    let mut tx = client.transaction().await.unwrap();
    route.link.drop_reply_to(b"ROLLBACK TO");
    drop(tx.transaction().await.unwrap());
    route.cluster.wait_for_backends(0).await;
    assert_rolled_back(tx.commit().await);
}

/// Diesel's `get_result` reads no further.
async fn a_first_row_waits_for_its_commit(route: &Route) {
    let add = "CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED); \
        CREATE FUNCTION add(size int) RETURNS text LANGUAGE sql \
        AS 'INSERT INTO once VALUES (1), (1); SELECT repeat(''x'', size)'";
    route.cluster.sql(add).await;
    let client = exactly_once(route).await;
    for (sql, size) in [
        ("SELECT add($1)", 3_000_000),
        ("SELECT * FROM add($1), generate_series(1, 10)", 1_000),
    ] {
        let first = async { pin!(client.query_raw(sql, [size]).await?).try_next().await };
        assert_eq!(code(first.await), "23505", "{sql}");
    }
}

async fn a_proxys_own_error_is_settled(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    route.link.replace_reply_to(COMMIT, "58000");
    let client = db.get().await.unwrap();
    assert_eq!(ends(client.execute(INSERT, &[&1_i64])).await.unwrap(), 1);
    drop(client);
    route.link.replace_reply_to(&NEEDLE.to_be_bytes(), "58000");
    assert_rolled_back(db.get().await.unwrap().execute(INSERT, &[&NEEDLE]).await);
    assert_eq!(route.numbers().await, [1]);
}

/// The waiters would keep their connections until the settlings have ended.
async fn every_connection_settles_while_others_wait(route: &Route) {
    let slow = "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS \
        $$BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END$$; \
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON numbers INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION f()";
    route.cluster.sql(slow).await;
    let blocker = route.cluster.client().await;
    blocker
        .batch_execute("SELECT pg_advisory_lock(1)")
        .await
        .unwrap();
    let pool = route.pool(3);
    let db = pool.scope().exactly_once();
    let write = async |n: i64| {
        let result = db.get().await.unwrap().execute(INSERT, &[&n]).await;
        result
            .map(|_| n)
            .map_err(|error| assert_rolled_back::<()>(Err(error)))
    };
    let faults = async {
        crate::support::waiting_in(&route.cluster, "advisory", 3).await;
        route.link.cut();
        drop(blocker);
        join_all((0..3).map(|_| pool.get())).await
    };
    let (written, _) = ends(async { tokio::join!(join_all((0..3).map(write)), faults) }).await;
    assert_eq!(
        route.numbers().await,
        Vec::from_iter(written.into_iter().flatten())
    );
    let [applied, not_applied, unknown] = route.settlings();
    assert_eq!((applied + not_applied, unknown), (3, 0));
}

async fn a_settling_that_runs_out_of_time_is_unknown(route: &Route) {
    let pool = route.pool(1);
    drop(pool.scope().exactly_once().get().await.unwrap());
    let db = pool.scope().exactly_once().timeout(Duration::from_secs(1));
    let client = db.get().await.unwrap();
    route.link.on_connect(Mode::Refuse);
    route.link.drop_reply_to(COMMIT);
    let error = mendpool::Error::from(ends(client.execute(INSERT, &[&1_i64])).await.unwrap_err());
    assert_eq!(error.outcome(), Outcome::Unknown);
    assert!(error.to_string().contains("cannot settle it"), "{error}");
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![1], [0, 0, 1])
    );
}

async fn a_borrower_may_leave_at_any_await(route: &Route) {
    let pool = route.pool(1);
    let (db, ledger) = (pool.scope().exactly_once(), Ledger::<()>::default());
    let insert = async |n: i64| {
        let client = db.get().await.unwrap();
        client.execute(INSERT, &[&n]).await.unwrap();
        Ok(())
    };
    for polls in 1.. {
        pool.reset();
        route.link.drop_reply_to(COMMIT);
        let ended = ends(within_polls(polls, ledger.write(insert))).await;
        // That needle may still be there, or hit the dropped write's commit.
        ends(ledger.write(insert)).await;
        if ended.is_ready() {
            break;
        }
    }

    let client = db.get().await.unwrap();
    route.link.on_connect(Mode::Hold);
    route.link.drop_reply_to(COMMIT);
    let write = ledger.write(async |n: i64| Ok(client.execute(INSERT, &[&n]).await.unwrap()));
    let dials = route.link.attempts();
    let settles = eventually("it settles", || async { route.link.attempts() > dials });
    drop_at(write, settles).await;
    route.link.on_connect(Mode::Forward);
    drop(client);
    ends(ledger.write(insert)).await;
    eventually("the settling has ended", || async {
        route.link.open() == 1
    })
    .await;
    ledger.assert_agrees_with(&route.cluster).await;
}
