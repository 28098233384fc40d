//! Savepoints, and one function for a pool, a scope and a transaction.

use std::task::Poll;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use mendpool::postgres::{Executor, Scope, Tx};
use mendpool::{Error, ErrorKind, Outcome};

use crate::route::{Route, on_both_routes};
use crate::support::{BoxError, INSERT, ends, pool, told, within_polls};

on_both_routes![
    a_failed_savepoint_undoes_only_itself,
    savepoints_side_by_side_keep_apart,
    a_savepoint_does_not_wait_for_a_statement_that_was_sent,
    the_wait_for_a_savepoint_that_nobody_polls_ends,
    a_savepoint_dropped_at_any_await_is_never_committed,
    one_function_serves_all_three_in_a_spawned_task,
];

async fn insert(tx: &Tx<'_>, n: i64) -> Result<u64, Error> {
    tx.execute(INSERT, &[&n]).await
}

async fn insert_and_fail(tx: &Tx<'_>, n: i64) -> Result<u64, Error> {
    insert(tx, n).await?;
    tx.execute("SELECT 1 / 0", &[]).await
}

async fn a_failed_savepoint_undoes_only_itself(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    let work = db.transaction(async |tx| {
        insert(tx, 1).await?;
        tx.savepoint(async |tx| insert_and_fail(tx, -1).await)
            .await
            .unwrap_err();
        let own = tx.savepoint(async |tx| {
            insert(tx, -2).await?;
            Err::<(), BoxError>("the app's own".into())
        });
        assert_eq!(own.await.unwrap_err().to_string(), "the app's own");
        let ignores_its_error =
            tx.savepoint(async |tx| Ok::<_, Error>(insert_and_fail(tx, -3).await.is_ok()));
        ignores_its_error.await.unwrap_err();
        tx.savepoint(async |inner| {
            insert(inner, 2).await?;
            inner
                .savepoint(async |tx| insert_and_fail(tx, -4).await)
                .await
                .unwrap_err();
            insert(tx, 3).await
        })
        .await
    });
    ends(work).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2, 3]);
}

async fn savepoints_side_by_side_keep_apart(route: &Route) {
    let db = route.pool(1).scope();
    let work = db.transaction(async |tx| {
        let (failed, beside, kept) = tokio::join!(
            tx.savepoint(async |tx| insert_and_fail(tx, -1).await),
            insert(tx, 1),
            tx.savepoint(async |tx| insert(tx, 2).await),
        );
        failed.unwrap_err();
        beside.and(kept)
    });
    ends(work).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2]);
}

async fn a_savepoint_does_not_wait_for_a_statement_that_was_sent(route: &Route) {
    const SLOW_ECHO: &str = "SELECT $1::int8 FROM pg_sleep(0.02)";
    let db = route.pool(1).scope();
    let work = db.transaction(async |tx| {
        let echoes = stream::iter(1..=4_i64).map(async |n| tx.query_one(SLOW_ECHO, &[&n]).await);
        let mut echoes = echoes.buffered(2);
        while let Some(row) = echoes.next().await {
            let n = row?.get(0);
            tx.savepoint(async |tx| insert(tx, n).await).await?;
        }
        Ok::<_, Error>(())
    });
    ends(work).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2, 3, 4]);
}

async fn the_wait_for_a_savepoint_that_nobody_polls_ends(route: &Route) {
    let config = route.config().acquire_timeout(Duration::from_secs(3));
    let db = pool(&route.link.url(), config).scope();
    let work = db.transaction(async |tx| {
        let mut first = Box::pin(tx.savepoint(async |tx| insert(tx, 1).await));
        assert!(within_polls(1, &mut first).await.is_pending());
        let second = tx.savepoint(async |tx| insert(tx, -1).await);
        let (statement, second) = tokio::join!(insert(tx, -2), second);
        for error in [statement.unwrap_err(), second.unwrap_err()] {
            assert!(error.to_string().contains("savepoint"), "{error}");
        }
        first.await
    });
    ends(work).await.unwrap();
    assert_eq!(route.numbers().await, [1]);
}

async fn a_savepoint_dropped_at_any_await_is_never_committed(route: &Route) {
    let db = route.pool(1).scope();
    for polls in 1.. {
        let work = db.transaction(async |tx| {
            insert(tx, 0).await?;
            let savepoint = tx.savepoint(async |tx| insert(tx, 1).await.and(insert(tx, 2).await));
            Ok::<_, Error>(within_polls(polls, savepoint).await)
        });
        match ends(work).await {
            Ok(Poll::Ready(kept)) => {
                assert!(kept.is_ok() && polls > 4);
                break;
            }
            dropped => assert_eq!(told(dropped), (ErrorKind::Statement, Outcome::NotApplied)),
        }
    }
    assert_eq!(route.numbers().await, [0, 1, 2]);
}

async fn add(db: &impl Executor, numbers: &[i64]) -> Result<i64, Error> {
    let added = db.atomic(async |tx| {
        for n in numbers {
            tx.execute("INSERT INTO numbers VALUES ($1::int8 * $1 / $1)", &[n])
                .await?;
        }
        Ok::<_, Error>(())
    });
    added.await?;
    Ok(db
        .query_one("SELECT count(*) FROM numbers", &[])
        .await?
        .get(0))
}

async fn add_twice(db: &impl Executor, numbers: &[i64]) -> Result<i64, Error> {
    db.atomic(async |tx| add(tx, numbers).await.and(add(tx, numbers).await))
        .await
}

async fn one_function_serves_all_three_in_a_spawned_task(route: &Route) {
    let pool = route.pool(2);
    let db: Scope = pool.scope().exactly_once().set("app.tenant", 1);
    let task = tokio::spawn(async move {
        let numbers = [1, 2, 3, 4, 0];
        assert_eq!(add(&pool, &numbers[..1]).await?, 1);
        assert_eq!(add_twice(&db, &numbers[1..2]).await?, 3);
        add(&db, &numbers).await.unwrap_err();
        db.transaction(async |tx| {
            add(tx, &numbers).await.unwrap_err();
            add_twice(tx, &numbers[2..3]).await
        })
        .await
    });
    assert_eq!(task.await.unwrap().unwrap(), 5);
    assert_eq!(route.numbers().await, [1, 2, 2, 3, 3]);
}
