//! Savepoints, and one function for a pool, a scope and a transaction.

use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use mendpool::postgres::{Executor, Scope, Tx};
use mendpool::tokio_postgres::types::Type;
use mendpool::{Error, ErrorKind, Outcome};

use crate::commits::copy;
use crate::route::{Route, on_both_routes};
use crate::support::{BoxError, INSERT, ends, pool, told, within_polls};

on_both_routes![
    a_failed_savepoint_undoes_only_itself,
    savepoints_side_by_side_keep_apart,
    a_savepoint_never_undoes_a_write_from_beside_it_in_silence,
    a_savepoint_may_undo_its_own_calls_on_the_driver,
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

async fn a_savepoint_never_undoes_a_write_from_beside_it_in_silence(route: &Route) {
    let pool = route.pool(1);
    let mut stored = Vec::new();
    for n in 1..=3_i64 {
        let work = pool.transaction(async |tx| {
            let client = tx.client();
            let beside = async {
                match n {
                    1 => copy(client, "numbers", "1\n").await.map(drop),
                    2 => client.execute_raw(INSERT, [n]).await.map(drop),
                    _ => client
                        .query_typed(INSERT, &[(&n, Type::INT8)])
                        .await
                        .map(drop),
                }
            };
            let failing = tx.savepoint(async |tx| insert_and_fail(tx, -1).await);
            let (_, beside) = tokio::join!(biased; failing, beside);
            Ok::<_, Error>(beside?)
        });
        match ends(work).await {
            Ok(()) => stored.push(n),
            failed => assert_eq!(told(failed), (ErrorKind::Statement, Outcome::NotApplied)),
        }
        assert_eq!(route.numbers().await, stored);
    }
}

async fn a_savepoint_may_undo_its_own_calls_on_the_driver(route: &Route) {
    const MANY: &str = "SELECT generate_series(1, 30000)";
    let pool = route.pool(1);
    let work = pool.transaction(async |tx| {
        let client = tx.client();
        client.execute(INSERT, &[&1_i64]).await?;
        let failing = tx.savepoint(async |tx| {
            let mut rows = std::pin::pin!(client.query_raw(MANY, [0_i64; 0]).await?);
            while rows.next().await.is_some() {
                tokio::task::yield_now().await;
            }
            copy(client, "numbers", "-1\n").await?;
            insert_and_fail(tx, -2).await
        });
        failing.await.unwrap_err();
        let kept = tx.savepoint(async |tx| insert(tx, 2).await);
        let (kept, beside) = tokio::join!(biased; kept, client.execute(INSERT, &[&3_i64]));
        kept.and(Ok(beside?))
    });
    ends(work).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2, 3]);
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

/// Here the compiler must see that the future is `Send` without knowing the executor.
fn spawn_add(db: impl Executor + 'static, n: i64) -> tokio::task::JoinHandle<Result<i64, Error>> {
    tokio::spawn(async move { add_twice(&db, &[n]).await })
}

/// What `#[async_trait]` makes of a method.
fn add_boxed<'a>(db: &'a impl Executor, n: &'a i64) -> BoxFuture<'a, Result<u64, Error>> {
    Box::pin(async move { db.atomic(async |tx| tx.execute(INSERT, &[n]).await).await })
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
    let pool = route.pool(1);
    spawn_add(pool.scope(), 4).await.unwrap().unwrap();
    add_boxed(&pool, &5).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2, 2, 3, 3, 4, 4, 5]);
}
