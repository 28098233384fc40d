//! Reads that share a connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use mendpool::postgres::Scope;
use mendpool::tokio_postgres::IsolationLevel::Serializable;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, ErrorKind, Outcome, PgPool};
use testkit::eventually;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::route::{Route, on_both_routes};
use crate::support::{CREATE_LEAK, INSERT, backend_pid, config, drop_at, ends, pool, told};
use crate::support::{waiting_in, warm, within_polls};

on_both_routes![
    a_migration_costs_shared_reads_no_error,
    no_shared_read_writes_or_leaves_a_setting,
];

const ECHO: &str = "SELECT $1::int8";
const SLEEP: &str = "SELECT pg_sleep(600)";
const TRICKLE: &str = "SELECT repeat('x', 9000), pg_sleep(0.1) FROM generate_series(1, 6000)";

async fn echo(db: &Scope, n: i64) -> Result<(), Error> {
    assert_eq!(db.query_one(ECHO, &[&n]).await?.get::<_, i64>(0), n);
    Ok(())
}

/// A pool that is full, and whose connections have prepared `statements`.
async fn full_pool(route: &Route, size: usize, statements: &[&str]) -> PgPool {
    let pool = route.pool(size);
    let clients = join_all((0..size).map(|_| pool.get())).await;
    for client in clients.iter().flatten() {
        for sql in statements {
            client.prepare_cached(sql).await.unwrap();
        }
    }
    drop(clients);
    warm(&pool, size).await;
    pool
}

/// Readers that leave no connection a moment's rest. Each ends with its first error.
fn readers(pool: &PgPool) -> (JoinSet<Error>, Arc<AtomicUsize>) {
    let (mut tasks, reads) = (JoinSet::new(), Arc::new(AtomicUsize::new(0)));
    for n in 0..12 {
        let (db, reads) = (pool.scope().shared(), reads.clone());
        tasks.spawn(async move {
            loop {
                if let Err(error) = echo(&db, n).await {
                    return error;
                }
                reads.fetch_add(1, SeqCst);
            }
        });
    }
    (tasks, reads)
}

#[tokio::test]
async fn reads_go_out_together_once_the_pool_is_full() {
    let route = Route::direct("together").await;
    let db = full_pool(&route, 1, &[ECHO]).await.scope().shared();
    eventually("twelve reads take a round trip or two", || async {
        let before = route.link.packets_to_server();
        let reads = join_all((0..12).map(|n| echo(&db, n))).await;
        reads.into_iter().for_each(Result::unwrap);
        route.link.packets_to_server() - before <= 3
    })
    .await;

    // With room for more connections, each has its own.
    let roomy = route.pool(4).scope().shared();
    let sleepers = join_all((0..3).map(|_| roomy.query(SLEEP, &[])));
    drop_at(sleepers, waiting_in(&route.cluster, "PgSleep", 3)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn each_read_gets_its_own_rows_or_its_own_error() {
    const OWN: &str = "SELECT name, current_setting('app.tenant'), $1::int8 / $2::int8, \
        'calm'::mood FROM tenant";
    let route = Route::direct("neighbours").await;
    route.cluster.sql("CREATE TYPE mood AS ENUM ('calm')").await;
    for n in 0..4 {
        let tenant = format!("CREATE SCHEMA s{n} CREATE VIEW tenant AS SELECT 's{n}' AS name");
        route.cluster.sql(&tenant).await;
    }
    let pool = route.pool(2);
    let mut tasks = JoinSet::new();
    for task in 0..16 {
        let (schema, mut rng) = (format!("s{}", task % 4), fastrand::Rng::with_seed(task));
        let db = pool.scope().shared().set("app.tenant", task);
        let db = db.set("search_path", format!("{schema}, public"));
        tasks.spawn(async move {
            for n in 0..150_i64 {
                let code = async |db: &Scope, sql, divisor: i64| {
                    let error = ends(db.query(sql, &[&n, &divisor])).await.unwrap_err();
                    assert_eq!(error.outcome(), Outcome::NotApplied, "{error}");
                    error.code().map(|code| code.code().to_owned()).unwrap()
                };
                match rng.u8(..16) {
                    0 => assert_eq!(code(&db, OWN, 0).await, "22012"),
                    1 => assert_eq!(code(&db, "SELECT $1 FROM nowhere", 1).await, "42P01"),
                    2 => assert_eq!(
                        code(&db.clone().set("work_mem", "x"), OWN, 1).await,
                        "22023"
                    ),
                    3 => {
                        let polls = rng.usize(1..4);
                        drop(ends(within_polls(polls, db.query(OWN, &[&n, &1_i64]))).await);
                    }
                    _ => {
                        let row = ends(db.query_one(OWN, &[&n, &1_i64])).await.unwrap();
                        let seen: (String, String, i64) = (row.get(0), row.get(1), row.get(2));
                        assert_eq!(seen, (schema.clone(), task.to_string(), n));
                    }
                }
            }
        });
    }
    let cuts = async {
        for _ in 0..6 {
            sleep(Duration::from_millis(150)).await;
            route.link.cut();
        }
    };
    tokio::join!(tasks.join_all(), cuts);
    assert_eq!(pool.status().unknown_outcomes, 0);
}

#[tokio::test]
async fn a_slow_read_holds_up_nobody_for_long() {
    let route = Route::direct("slow_neighbour").await;
    let db = full_pool(&route, 2, &[ECHO, SLEEP]).await.scope().shared();
    let others = async {
        let behind = join_all((0..12).map(|n| echo(&db, n)));
        ends(behind).await.into_iter().for_each(Result::unwrap);
        waiting_in(&route.cluster, "PgSleep", 1).await;
        let later = join_all((0..12).map(|n| echo(&db, n)));
        ends(later).await.into_iter().for_each(Result::unwrap);
    };
    let slow = db.query(SLEEP, &[]);
    tokio::select! {
        biased;
        ended = slow => panic!("{ended:?}"),
        () = others => {}
    }
    waiting_in(&route.cluster, "PgSleep", 0).await;
}

#[tokio::test]
async fn reads_behind_a_slow_one_take_a_connection_that_comes_free() {
    const GATED: &str = "SELECT pg_advisory_xact_lock_shared(1)";
    let route = Route::direct("freed_neighbour").await;
    let (pool, gate) = (
        full_pool(&route, 3, &[ECHO, GATED]).await,
        route.cluster.client().await,
    );
    let db = pool.scope().shared();
    let hurried = db.clone().timeout(Duration::from_millis(450));
    // On a busy machine any single round may run out of time.
    eventually("all are served in time", || async {
        warm(&pool, 3).await;
        gate.batch_execute("SELECT pg_advisory_lock(1)")
            .await
            .unwrap();
        let (held, closed) = ((pool.get().await, pool.get().await), pool.status().closed);
        let behind = async {
            let reads = join_all((0..12).map(|n| echo(&hurried, n)));
            let (reads, ()) = tokio::join!(biased; reads, async { drop(held) });
            gate.batch_execute("SELECT pg_advisory_unlock(1)")
                .await
                .unwrap();
            reads
        };
        let (slow, reads) = tokio::join!(biased; db.query(GATED, &[]), behind);
        slow.unwrap();
        warm(&pool, 3).await;
        reads.iter().all(Result::is_ok) && pool.status().closed == closed
    })
    .await;
}

#[tokio::test]
async fn a_read_that_loses_its_caller_costs_its_neighbours_no_result() {
    const LARGE: &str = "SELECT generate_series(1, 2000000)";
    let route = Route::direct("abandoned_neighbour").await;
    for sql in [SLEEP, TRICKLE] {
        let db = full_pool(&route, 1, &[ECHO, sql]).await.scope().shared();
        let impatient = db.clone().timeout(Duration::from_millis(100));
        let (head, behind) = tokio::join!(biased;
            impatient.query(sql, &[]),
            ends(join_all((0..8).map(|n| echo(&db, n)))),
        );
        assert_eq!(told(head), (ErrorKind::TimedOut, Outcome::NotApplied));
        behind.into_iter().for_each(Result::unwrap);
        let surplus = ends(db.query_one(TRICKLE, &[])).await;
        assert_eq!(told(surplus), (ErrorKind::Statement, Outcome::NotApplied));
        waiting_in(&route.cluster, "PgSleep", 0).await;
    }

    // A large read that nobody polls blocks its connection. Later reads must still get through.
    let db = full_pool(&route, 2, &[ECHO, LARGE]).await.scope().shared();
    let mut unpolled = Box::pin(db.query(LARGE, &[]));
    assert!(within_polls(1, &mut unpolled).await.is_pending());
    let behind = ends(join_all((0..8).map(|n| echo(&db, n)))).await;
    behind.into_iter().for_each(Result::unwrap);
    assert_eq!(unpolled.await.unwrap().len(), 2_000_000);
}

/// On another thread, a read that joins can be quicker than the one that got the connection.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn the_first_in_the_queue_does_not_hang_behind_one_that_overtakes_it() {
    let route = Route::direct("overtaken").await;
    let round = async |n| {
        let pool = full_pool(&route, 1, &[ECHO, SLEEP]).await;
        let (held, db) = (pool.get().await.unwrap(), pool.scope().shared());
        let queued = async |count| {
            eventually("they wait", || async { pool.status().waiting == count }).await;
        };
        let (own, mut slow) = (db.clone(), JoinSet::new());
        let first = tokio::spawn(async move { echo(&own, n).await });
        queued(1).await;
        for db in vec![db; 8] {
            slow.spawn(async move { db.query(SLEEP, &[]).await });
        }
        queued(9).await;
        drop(held);
        sleep(Duration::from_millis(15)).await;
        slow.abort_all();
        (pool, first)
    };
    let mut rounds = Vec::new();
    for n in 0..20 {
        rounds.push(round(n).await);
    }
    for (_, first) in &mut rounds {
        ends(first).await.unwrap().unwrap();
    }
    // Each cancel ends only the running statement, so the pool must also end those behind it.
    waiting_in(&route.cluster, "PgSleep", 0).await;
}

#[tokio::test]
async fn a_connection_that_is_always_in_use_is_still_the_pools() {
    let route = Route::direct("always_in_use").await;
    route.link.latency(Duration::from_millis(2));
    let aging = route.config().max_size(1).max_age(Duration::from_secs(2));
    let (pool, aging) = (route.pool(1), pool(&route.link.url(), aging));
    let (tasks, reads) = readers(&pool);
    let reads_go_on = async || {
        let goal = reads.load(SeqCst) + 100;
        eventually("reads go on", || async { reads.load(SeqCst) > goal }).await;
    };
    reads_go_on().await;
    for n in 0..20_i64 {
        ends(pool.execute(INSERT, &[&n])).await.unwrap();
    }
    let pid = backend_pid(&ends(pool.get()).await.unwrap()).await;
    reads_go_on().await;
    pool.reset();
    eventually("its backend is gone", || async {
        !route.cluster.backend_pids().await.contains(&pid)
    })
    .await;
    reads_go_on().await;

    ends(pool.close()).await;
    for error in ends(tasks.join_all()).await {
        assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
    }
    assert_eq!(route.numbers().await.len(), 20);

    let (mut tasks, _) = readers(&aging);
    eventually("it gets old", || async { aging.status().opened > 1 }).await;
    assert!(tasks.try_join_next().is_none());
}

async fn a_migration_costs_shared_reads_no_error(route: &Route) {
    let db = full_pool(route, 1, &["TABLE numbers"])
        .await
        .scope()
        .shared();
    route.cluster.sql("INSERT INTO numbers VALUES (1)").await;
    for columns in 2..4 {
        let migration = format!("ALTER TABLE numbers ADD c{columns} int");
        route.cluster.sql(&migration).await;
        for row in join_all((0..8).map(|_| db.query_one("TABLE numbers", &[]))).await {
            assert_eq!(row.unwrap().len(), columns);
        }
    }
}

async fn no_shared_read_writes_or_leaves_a_setting(route: &Route) {
    const ADD: &str = "SELECT add()";
    const LEAK: &str = "SELECT leak()";
    const LOOK: &str = "SELECT coalesce(current_setting('app.leak', true), '')";
    let writer =
        "CREATE FUNCTION add() RETURNS void LANGUAGE sql AS 'INSERT INTO numbers VALUES (1)'";
    route.cluster.sql(writer).await;
    route.cluster.sql(CREATE_LEAK).await;
    let pool = full_pool(route, 1, &[ADD, LEAK, LOOK, ECHO]).await;
    let db = pool.scope().shared();
    for db in [db.clone(), db.clone().isolation_level(Serializable)] {
        // The first read goes out alone. It is here so that the others share.
        let (_, leaked, looked, added, committed) = tokio::join!(biased;
            echo(&db, 1),
            db.query(LEAK, &[]),
            db.query_one(LOOK, &[]),
            db.query(ADD, &[]),
            db.batch_execute("SELECT 1; COMMIT"),
        );
        assert!(leaked.is_ok() && committed.is_err());
        assert_eq!(looked.unwrap().get::<_, &str>(0), "");
        let code = added.unwrap_err().code().cloned();
        assert_eq!(code, Some(SqlState::READ_ONLY_SQL_TRANSACTION));
    }
    assert!(route.numbers().await.is_empty());

    // A proxy that refuses BEGIN refuses the read with it.
    route.link.refuse_first_request_with(b"BEGIN", "SELECT");
    let (added, neighbour) = tokio::join!(biased; db.query(ADD, &[]), echo(&db, 7));
    assert_eq!(told(added).1, Outcome::NotApplied);
    neighbour.unwrap();
    assert!(route.numbers().await.is_empty());
}

#[tokio::test]
async fn shared_reads_on_a_replica_are_never_stale() {
    let route = Route::direct("shared_replica").await;
    let standby = route.cluster.standby().await;
    standby.set("recovery_min_apply_delay", "30ms").await;
    let primary = route.pool(1);
    let replicas = pool(&standby.url(), config("shared_replicas").max_size(1));
    let (mut rows, mut served) = (0_i64, 0);
    while served < 100 {
        primary.execute(INSERT, &[&rows]).await.unwrap();
        rows += 1;
        let db = primary.scope().shared().replicas(&replicas);
        let db = db.after(primary.position().await.unwrap());
        let read = async |n: u64| {
            sleep(Duration::from_millis(n / 4 * 15)).await;
            let sql = "SELECT count(*), pg_is_in_recovery() FROM numbers";
            db.query_one(sql, &[]).await.unwrap()
        };
        for row in join_all((0..16).map(read)).await {
            assert_eq!(row.get::<_, i64>(0), rows);
            served += u32::from(row.get::<_, bool>(1));
        }
        assert!(rows < 500, "a replica served {served}");
    }
}
