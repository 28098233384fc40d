//! Nothing dirty reaches the next borrower.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, SinkExt, TryStreamExt};
use mendpool::{PgConnection, PgPool};
use testkit::{Cluster, Proxy, eventually};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::support::{
    INSERT, backend_pid, cluster, config, count_numbers, pool, pool_without_cleaning, warm,
};

const LEAK: &str = "BEGIN; INSERT INTO numbers VALUES (-1)";

/// The next borrower's write is committed, and is the only row.
async fn assert_next_write_is_alone(cluster: &Cluster, pool: &PgPool) {
    let next = pool.get().await.unwrap();
    next.execute(INSERT, &[&7_i64]).await.unwrap();
    let rows: Option<Vec<i64>> = cluster
        .value("WITH gone AS (DELETE FROM numbers RETURNING n) SELECT array_agg(n) FROM gone")
        .await;
    assert_eq!(rows, Some(vec![7]));
}

/// It gives a dropped statement time to finish, however busy the machine is.
fn patient_pool_of_one(cluster: &Cluster, name: &str) -> PgPool {
    pool(
        &cluster.url(),
        config(name)
            .max_size(1)
            .cancel_abandoned_after(Duration::from_secs(30)),
    )
}

#[tokio::test]
async fn a_transaction_is_rolled_back_however_it_was_left() {
    let cluster = cluster().await;
    let pool = patient_pool_of_one(&cluster, "leaked");
    let leave =
        async |how: &dyn Fn(&mut PgConnection) -> futures_util::future::BoxFuture<'_, ()>| {
            how(&mut pool.get().await.unwrap()).await;
            assert_next_write_is_alone(&cluster, &pool).await;
        };
    leave(&|client| async { client.batch_execute(LEAK).await.unwrap() }.boxed()).await;
    leave(&|client| {
        async {
            drop(
                client
                    .batch_execute(&format!("{LEAK}; SELECT 1/0"))
                    .await
                    .unwrap_err(),
            )
        }
        .boxed()
    })
    .await;
    leave(&|client| {
        async { assert_eq!(client.execute("START TRANSACTION", &[]).await.unwrap(), 0) }.boxed()
    })
    .await;
    // Still queued in the driver when the handle drops.
    leave(&|client| async { assert!(client.batch_execute(LEAK).now_or_never().is_none()) }.boxed())
        .await;
    leave(&|client| async { assert!(client.transaction().now_or_never().is_none()) }.boxed()).await;
    for forget in [false, true] {
        leave(&|client| {
            async move {
                let transaction = client.transaction().await.unwrap();
                transaction.execute(INSERT, &[&-1_i64]).await.unwrap();
                if forget {
                    std::mem::forget(transaction);
                }
            }
            .boxed()
        })
        .await;
    }
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_begin_that_races_the_return_never_swallows_a_write() {
    let cluster = cluster().await;
    let pool = patient_pool_of_one(&cluster, "racing_begin");
    let mut tasks = JoinSet::new();
    for seed in 0..4 {
        let pool = pool.clone();
        tasks.spawn(async move {
            let mut rng = fastrand::Rng::with_seed(seed);
            for n in 0..150_i64 {
                let connection = pool.get().await.unwrap();
                // The rows keep a statement alive, whose Close goes out during another loan.
                let rows = connection
                    .query(&format!("{INSERT} RETURNING n"), &[&n])
                    .await;
                let _ = connection.batch_execute(LEAK).now_or_never();
                (0..rng.usize(..2000)).for_each(|_| std::hint::spin_loop());
                drop(connection);
                tokio::task::yield_now().await;
                rows.unwrap();
            }
        });
    }
    tasks.join_all().await;
    pool.close().await;
    assert_eq!(count_numbers(&cluster).await, 600);
    assert_eq!(cluster.value::<i64>("SELECT min(n) FROM numbers").await, 0);
}

#[tokio::test]
async fn an_abandoned_statement_is_cancelled_on_the_server() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("abandoned").max_size(1));
    let sleeping = async || {
        cluster
            .value::<i64>("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
            .await
    };
    for pipelined in [1, 3] {
        let connection = pool.get().await.unwrap();
        // Outlasts every limit of this test, so passing means that nobody waited for it.
        let sleeps = (0..pipelined).map(|_| connection.batch_execute("SELECT pg_sleep(600)"));
        tokio::select! {
            _ = futures_util::future::join_all(sleeps) => panic!("the statement ended"),
            () = eventually("it runs", || async { sleeping().await == 1 }) => {}
        }
        drop(connection);
        assert_next_write_is_alone(&cluster, &pool).await;
        eventually("it is cancelled", || async { sleeping().await == 0 }).await;
    }
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn a_stream_or_a_copy_that_outlives_its_handle_counts_as_borrowed() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("outlives").max_size(1));
    let stays_borrowed =
        async || assert!(pool.get_timeout(Duration::from_millis(700)).await.is_err());
    for count in [3_000, 200_000] {
        let connection = pool.get().await.unwrap();
        let rows = connection
            .query_raw("SELECT generate_series(1, $1::int4)", [count])
            .await
            .unwrap();
        drop(connection);
        stays_borrowed().await;
        assert_eq!(
            rows.try_fold(0, async |seen, _| Ok(seen + 1))
                .await
                .unwrap(),
            count
        );
    }

    let connection = pool.get().await.unwrap();
    let mut sink = pin!(connection.copy_in("COPY numbers FROM STDIN").await.unwrap());
    drop(connection);
    stays_borrowed().await;
    sink.send(Bytes::from("1\n2\n")).await.unwrap();
    assert_eq!(sink.finish().await.unwrap(), 2);
    assert_eq!(pool.execute("DELETE FROM numbers", &[]).await.unwrap(), 2);
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn a_copy_that_goes_wrong_never_shifts_the_next_borrowers_answers() {
    const COPY: &str = "COPY numbers FROM STDIN";
    let cluster = cluster().await;
    cluster.sql("CREATE VIEW no_copying AS SELECT 1 AS n").await;
    let pool = pool(&cluster.url(), config("copy_gone_wrong").max_size(1));
    for case in 0..7 {
        let connection = pool.get().await.unwrap();
        let copy = async |sql: &str, data: &'static str| {
            let mut sink = pin!(connection.copy_in(sql).await?);
            sink.send(Bytes::from(data)).await?;
            sink.finish().await
        };
        let prepared = connection.prepare(COPY).await.unwrap();
        match case {
            0 => drop(copy(COPY, "not a number\n").await.unwrap_err()),
            1 => drop(copy("COPY no_copying FROM STDIN", "1\n").await.unwrap_err()),
            2 => drop(copy("COPY missing FROM STDIN", "1\n").await.unwrap_err()),
            3 => drop(connection.copy_in::<_, Bytes>(&prepared).await.unwrap()),
            4 => assert!(
                connection
                    .copy_in::<_, Bytes>(&prepared)
                    .now_or_never()
                    .is_none()
            ),
            5 => drop(connection.batch_execute(COPY).await.unwrap_err()),
            _ => drop(connection.execute(&prepared, &[]).await.unwrap_err()),
        }
        drop(connection);
        assert_next_write_is_alone(&cluster, &pool).await;
    }
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn the_probe_is_really_sent_and_nobody_waits_for_it() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool_without_cleaning(&proxy.url(), config("pipelined").max_size(1));
    let connection = pool.get().await.unwrap();
    connection.batch_execute("SELECT 1").await.unwrap();
    let before = proxy.bytes_to_server();
    drop(connection);
    // Nothing has been awaited, so no answer can have been read.
    assert_eq!(pool.status().available, 1);
    eventually("a Sync is sent", || async {
        proxy.bytes_to_server() == before + 5
    })
    .await;
}

#[tokio::test]
async fn a_connection_whose_probe_is_overdue_is_not_lent() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(
        &proxy.url(),
        config("overdue").check_after_idle(Duration::from_secs(50)),
    );
    let connection = pool.get().await.unwrap();
    let lost = backend_pid(&connection).await;
    proxy.black_hole();
    drop(connection);
    sleep(Duration::from_millis(400)).await;
    assert_ne!(backend_pid(&pool.get().await.unwrap()).await, lost);
    eventually("it is closed", || async { pool.status().closed > 0 }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn random_cancellation_loses_no_slot_and_mixes_up_no_answer() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("cancel_storm"));
    warm(&pool, 8).await;
    let mut tasks = JoinSet::new();
    for task in 0..200_i64 {
        let pool = pool.clone();
        tasks.spawn(async move {
            let mut rng = fastrand::Rng::with_seed(task as u64);
            let mut limit = || Duration::from_micros(rng.u64(..3000));
            let mut answered = 0;
            for n in task * 1000..task * 1000 + 100 {
                let Ok(connection) = timeout(limit(), pool.get()).await else {
                    continue;
                };
                let connection = connection.unwrap();
                if let Ok(row) =
                    timeout(limit(), connection.query_one("SELECT $1::int8", &[&n])).await
                {
                    assert_eq!(row.unwrap().get::<_, i64>(0), n);
                    answered += 1;
                }
            }
            answered
        });
    }
    assert!(tasks.join_all().await.into_iter().sum::<usize>() > 0);
    warm(&pool, 8).await;
    let status = pool.status();
    assert_eq!((status.opened, status.closed, status.waiting), (8, 0, 0));
}

#[tokio::test]
async fn a_stream_that_outlives_its_handle_does_not_keep_the_pool_from_being_ready() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("ready_beside_a_stream"));
    let client = pool.get().await.unwrap();
    let rows = client.query_raw("SELECT generate_series(1, 10000000)", [0; 0]);
    let _unread = rows.await.unwrap();
    drop(client);
    pool.wait_until_ready().await.unwrap();
}
