//! Statements that have delivered rows, and that nobody waits for any more.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio::time::sleep;

use crate::sessions::sleeps;
use crate::support::{cluster, config, drop_at, ends, pool};

/// 30 kB of rows, and then nothing.
const STALLS: &str = "SELECT repeat('x', 1000), pg_sleep(CASE WHEN n > 30 THEN 600 ELSE 0 END) \
    FROM generate_series(1, 31) n";
const NEVER_ENDS: &str =
    "SELECT repeat('x', 10000), pg_sleep(0.01) FROM generate_series(1, 100000)";

#[tokio::test]
async fn the_pools_own_calls_are_cancelled_when_dropped() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("dropped_rows").max_size(1));
    let running = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT repeat%' AND state = 'active'";
    let has_rows = async || {
        sleeps(&cluster, 1).await;
        sleep(Duration::from_millis(200)).await;
    };
    for sql in [STALLS, NEVER_ENDS] {
        drop_at(pool.query(sql, &[]), has_rows()).await;
        drop(pool.get().await.unwrap());
        assert_eq!(cluster.value::<i64>(running).await, 0);
        let in_transaction =
            pool.transaction(async |tx| Ok::<_, mendpool::Error>(tx.query(sql, &[]).await?));
        drop_at(in_transaction, has_rows()).await;
        drop(pool.get().await.unwrap());
        assert_eq!(cluster.value::<i64>(running).await, 0);
    }
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn a_stalled_stream_is_cancelled_but_not_unread_rows_or_a_copy() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("stalled_stream").max_size(3));
    let [reader, copier, dropper] =
        [pool.get().await, pool.get().await, pool.get().await].map(Result::unwrap);
    let rows = reader
        .query_raw("SELECT generate_series(1, 200000)", [0; 0])
        .await
        .unwrap();
    let mut sink = pin!(copier.copy_in("COPY numbers FROM STDIN").await.unwrap());
    drop((reader, copier));
    drop_at(dropper.query(STALLS, &[]), async {
        sleeps(&cluster, 1).await;
        sleep(Duration::from_secs(1)).await;
    })
    .await;
    drop(dropper);
    sleeps(&cluster, 0).await;
    drop(ends(pool.get()).await.unwrap());

    // The stream and the COPY have been quiet for longer than the cancelled statement, but are
    // still in use, so they must work.
    assert_eq!(
        rows.try_fold(0, async |seen, _| Ok(seen + 1))
            .await
            .unwrap(),
        200_000
    );
    sink.send(Bytes::from("1\n")).await.unwrap();
    assert_eq!(sink.finish().await.unwrap(), 1);
}
