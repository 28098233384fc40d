//! During a COPY the driver sends nothing else, so requests wait where the pool cannot see them.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::SinkExt;
use mendpool::{Error, Outcome};
use tokio::time::timeout;

use crate::commits::GUARDED;
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, backend_pid, ends, told};

on_both_routes![
    a_savepoint_undoes_a_long_copy,
    a_copy_that_gets_no_data_fails_the_commit,
    run_may_drop_a_transaction_in_a_copy,
    a_write_behind_a_failed_copy_is_never_stored_after_its_call,
];

const COPY: &str = "COPY numbers FROM STDIN";

async fn a_savepoint_undoes_a_long_copy(route: &Route) {
    let pool = route.pool(1);
    let work = pool.transaction(async |tx| {
        let outer = tx.savepoint(async |tx| {
            tx.execute(INSERT, &[&1_i64]).await?;
            let inner = tx.savepoint(async |tx| {
                let mut sink = pin!(tx.client().copy_in(COPY).await?);
                for _ in 0..3000 {
                    sink.send(Bytes::from("no number\n")).await?;
                    tokio::task::yield_now().await;
                }
                Ok::<_, Error>(sink.finish().await?)
            });
            Err::<(), _>(inner.await.unwrap_err())
        });
        outer.await.unwrap_err();
        tx.execute(INSERT, &[&2_i64]).await
    });
    work.await.unwrap();
    assert_eq!(route.numbers().await, [2]);
}

async fn a_copy_that_gets_no_data_fails_the_commit(route: &Route) {
    let pool = route.pool(1);
    let work = pool.transaction(async |tx| {
        tx.execute(INSERT, &[&1_i64]).await?;
        tx.batch_execute(COPY).await.unwrap_err();
        Ok::<_, Error>(())
    });
    assert_eq!(told(ends(work).await).1, Outcome::NotApplied);
    assert_eq!(route.numbers().await, [0; 0]);
}

async fn run_may_drop_a_transaction_in_a_copy(route: &Route) {
    let pool = route.pool(1);
    let first = backend_pid(&pool.get().await.unwrap()).await;
    for (column, succeeds) in [(0, true), (1, false)] {
        let work = pool.run("dry_run", async |client| {
            let transaction = client.transaction().await?;
            let row = transaction.query_one("SELECT 1", &[]).await?;
            let mut sink = pin!(transaction.copy_in(COPY).await?);
            sink.send(Bytes::from("1\n")).await?;
            row.try_get::<_, i32>(column)
        });
        assert_eq!(work.await.is_ok(), succeeds);
    }
    pool.execute(INSERT, &[&2_i64]).await.unwrap();
    assert_eq!(route.numbers().await, [2]);
    // Behind a pooler, a failed COPY costs its connection.
    assert!(route.is_pooled() || backend_pid(&pool.get().await.unwrap()).await == first);
}

async fn a_write_behind_a_failed_copy_is_never_stored_after_its_call(route: &Route) {
    route.cluster.sql(GUARDED).await;
    let (pool, kept) = (route.pool(1), std::sync::Mutex::new(None));
    let work = pool.run("feed", async |client| {
        let insert = client.prepare(INSERT).await?;
        let sink = client
            .copy_in::<_, Bytes>("COPY guarded FROM STDIN")
            .await?;
        *kept.lock().unwrap() = Some(sink);
        let queued = client.execute(&insert, &[&7_i64]);
        timeout(Duration::from_millis(300), queued)
            .await
            .unwrap_err();
        client.execute(&insert, &[&"no number"]).await
    });
    assert_eq!(told(work.await).1, Outcome::NotApplied);
    drop(kept);
    // The pool has one connection, so this comes after whatever the first still sends.
    pool.execute(INSERT, &[&1_i64]).await.unwrap();
    assert_eq!(route.numbers().await, [1]);
}
