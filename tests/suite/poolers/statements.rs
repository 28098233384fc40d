//! Prepared statements behind a pooler: what they cost, and what a change of schema does to them.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use mendpool::postgres::Pooler;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{self, NoTls};
use mendpool::{Error, Outcome, PgPool, Pool, Postgres};
use testkit::{Cluster, PgBouncer, Proxy, Rules, StandIn, eventually};
use tokio::time::sleep;

use crate::support::{INSERT, cluster, config, count_numbers, ends, pool};

const ALL: &str = "SELECT * FROM numbers";
const RETURNING: &str = "INSERT INTO numbers VALUES (1) RETURNING *";

async fn with_enum() -> Cluster {
    let cluster = cluster().await;
    cluster.sql("CREATE TYPE mood AS ENUM ('calm')").await;
    cluster
}

fn tracking(url: &str, tracks: bool) -> PgPool {
    let postgres = Postgres::new(url).unwrap();
    let postgres = postgres.pooler_supports_prepared_statements(tracks);
    Pool::with_backend(postgres, config("tracking")).unwrap()
}

#[tokio::test]
async fn another_client_with_the_same_text_is_unharmed() {
    const SQL: &str = "SELECT $1::int4, 'calm'::mood";
    let cluster = with_enum().await;
    let bouncer = PgBouncer::start_1_24(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("same_text"));
    let (other, connection) = tokio_postgres::connect(&bouncer.url(), NoTls)
        .await
        .unwrap();
    tokio::spawn(connection);
    let statement = other.prepare(SQL).await.unwrap();
    let theirs = async {
        for n in 0..500 {
            let row = other.query_one(&statement, &[&n]).await.unwrap();
            assert_eq!(row.get::<_, i32>(0), n);
        }
    };
    let ours = async |_| {
        for n in 0..250 {
            let row = pool.query_one(SQL, &[&n]).await.unwrap();
            assert_eq!(row.get::<_, i32>(0), n);
        }
    };
    tokio::join!(theirs, join_all((0..4).map(ours)));
    assert_eq!(pool.status().retries, 0);
}

#[tokio::test]
async fn a_repeated_statement_takes_one_round_trip() {
    let cluster = with_enum().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let proxy = Proxy::start(bouncer.addr()).await;
    let config = config("one_trip").max_size(1).exercise_on_return(false);
    let pool = pool(
        &proxy.url(),
        config.check_after_idle(Duration::from_secs(60)),
    );
    let call = || pool.query_one("SELECT $1::int8, 'calm'::mood", &[&1_i64]);
    call().await.unwrap();
    let before = proxy.packets_to_server();
    for _ in 0..20 {
        call().await.unwrap();
    }
    assert_eq!(proxy.packets_to_server() - before, 20);
}

#[tokio::test]
async fn a_connection_that_goes_idle_is_probed() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let proxy = Proxy::start(bouncer.addr()).await;
    let pool = pool(&proxy.url(), config("idle_probe"));
    let client = pool.get().await.unwrap();
    client.batch_execute("SELECT 1").await.unwrap();
    let before = proxy.bytes_to_server();
    std::thread::spawn(|| drop(client)).join().unwrap();
    let is_probed = || async { proxy.bytes_to_server() == before + b"S\0\0\0\x04".len() };
    eventually("the probe is sent", is_probed).await;
}

#[tokio::test]
async fn statements_stay_on_the_server_only_where_that_is_declared_safe() {
    let cluster = cluster().await;
    let neon = StandIn::start(cluster.addr(), Rules::Neon).await;
    let new = |url: &str| Postgres::new(url).unwrap();
    let (url, flagged) = (neon.url(), format!("{}?pgbouncer=true", cluster.url()));
    for (postgres, prepared) in [
        (new(&url), 0),
        (new(&url).pooler(Pooler::None), 1),
        (new(&url).pooler(Pooler::Session), 1),
        (new(&url).pooler_supports_prepared_statements(true), 1),
        (new(&cluster.url()), 1),
        (new(&cluster.url()).pooler(Pooler::Transaction), 0),
        (new(&flagged), 0),
        (new(&flagged).pooler(Pooler::Session), 1),
    ] {
        let pool = Pool::with_backend(postgres, config("declared")).unwrap();
        let count = pool.query_one("SELECT count(*) FROM pg_prepared_statements", &[]);
        assert_eq!(count.await.unwrap().get::<_, i64>(0), prepared);
    }
}

/// The pooler keeps the other client's stale statement for as long as it keeps its server.
#[tokio::test]
async fn own_calls_see_no_error_after_a_column_is_added_elsewhere() {
    for tracks in [false, true] {
        let cluster = cluster().await;
        cluster.sql("INSERT INTO numbers VALUES (1)").await;
        let bouncer = PgBouncer::start_1_24(&cluster, "default_pool_size = 1").await;
        let other = tracking(&bouncer.url(), true);
        other.query(ALL, &[]).await.unwrap();
        let pool = tracking(&bouncer.url(), tracks);
        let alone = || async { pool.query_one(ALL, &[]).await.unwrap().len() };
        let in_transaction = || async {
            let row = pool.transaction(async |tx| Ok::<_, Error>(tx.query_one(ALL, &[]).await?));
            row.await.unwrap().len()
        };
        for columns in 1..=4 {
            let found = match columns % 2 {
                0 => join_all((0..8).map(|_| alone())).await,
                _ => join_all((0..8).map(|_| in_transaction())).await,
            };
            assert_eq!(found, [columns; 8]);
            let add = format!("ALTER TABLE numbers ADD COLUMN c{columns} int");
            cluster.sql(&add).await;
        }
    }
}

#[tokio::test]
async fn a_large_result_with_an_unmet_type_arrives_whole_and_is_written_once() {
    const ROWS: usize = 20_000;
    const WRITE: &str = "INSERT INTO numbers SELECT generate_series(1, 20000) RETURNING *";
    let cluster = with_enum().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("unmet_type").max_size(1));
    let read = "SELECT 'calm'::mood FROM generate_series(1, 20000)";
    assert_eq!(ends(pool.query(read, &[])).await.unwrap().len(), ROWS);

    // The server notices only the second column that is added.
    let changes = [
        ("", "int8"),
        (
            "CREATE TYPE a AS ENUM ('x'); ALTER TABLE numbers ADD a a",
            "a",
        ),
        (
            "CREATE TYPE b AS ENUM ('x'); ALTER TABLE numbers ADD b b",
            "b",
        ),
        (
            "CREATE TYPE c AS ENUM ('x'); ALTER TABLE numbers ALTER b TYPE c USING 'x'",
            "c",
        ),
    ];
    for (round, (change, last_type)) in (1..).zip(changes) {
        cluster.sql(change).await;
        let rows = ends(pool.query(WRITE, &[])).await.unwrap();
        let numbers = rows.iter().map(|row| row.get::<_, i64>(0));
        assert!(numbers.eq(1..=ROWS as i64));
        assert_eq!(rows[0].columns().last().unwrap().type_().name(), last_type);
        assert_eq!(count_numbers(&cluster).await, round * ROWS as i64);
    }
    assert_eq!(pool.status().closed, 0);
}

/// Both types take eight bytes, so the driver would decode one as the other.
#[tokio::test]
async fn a_retyped_column_is_never_read_as_its_old_type() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("retyped").max_size(1));
    let retype = async |to: &str| {
        pool.query_one(RETURNING, &[]).await.unwrap();
        let sql = format!("TRUNCATE numbers; ALTER TABLE numbers ALTER n TYPE {to}");
        cluster.sql(&sql).await;
    };
    retype("float8").await;
    let row = pool.query_one(RETURNING, &[]).await.unwrap();
    assert_eq!((row.get(0), count_numbers(&cluster).await), (1.0, 1));

    retype("int8").await;
    let changed = pool.execute(RETURNING, &[]).await.unwrap();
    assert_eq!((changed, count_numbers(&cluster).await), (1, 1));

    retype("float8").await;
    let row = pool.transaction(async |tx| Ok::<_, Error>(tx.query_one(RETURNING, &[]).await?));
    let row = row.await.unwrap();
    assert_eq!((row.get(0), count_numbers(&cluster).await), (1.0, 1));

    retype("int8").await;
    let client = pool.get().await.unwrap();
    let statement = client.prepare_cached(RETURNING).await.unwrap();
    let error = Error::from(client.query_one(&statement, &[]).await.unwrap_err());
    // It was described first if the change took over a second.
    let has_run = count_numbers(&cluster).await == 1;
    assert_eq!(error.outcome() == Outcome::Unknown, has_run, "{error}");
    assert_eq!(pool.status().closed, 0);
}

#[tokio::test]
async fn a_failure_among_changed_rows_is_still_reported() {
    const FAILS_LATE: &str = "SELECT * FROM numbers WHERE 1 / (3 - n) >= 0";
    let cluster = cluster().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("late_failure").max_size(1));
    pool.query(FAILS_LATE, &[]).await.unwrap();
    pool.query_opt(ALL, &[]).await.unwrap();
    let change = "ALTER TABLE numbers ADD m int; INSERT INTO numbers VALUES (1), (2), (3)";
    cluster.sql(change).await;
    let error = pool.query(FAILS_LATE, &[]).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::DIVISION_BY_ZERO));
    assert_eq!(pool.query(ALL, &[]).await.unwrap().len(), 3);
    pool.execute(INSERT, &[&4_i64]).await.unwrap();
}

#[tokio::test]
async fn a_borrowers_write_is_refused_when_its_columns_are_more_than_before() {
    let cluster = cluster().await;
    cluster.sql("ALTER TABLE numbers ADD a int").await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("miscounted"));
    let client = pool.get().await.unwrap();
    let write = || async {
        client
            .query_one(&client.prepare_cached(RETURNING).await?, &[])
            .await
    };
    write().await.unwrap();
    cluster.sql("ALTER TABLE numbers ADD b int").await;
    let error = Error::from(write().await.unwrap_err());
    assert_eq!(error.code(), Some(&SqlState::FEATURE_NOT_SUPPORTED));
    assert_eq!(error.outcome(), Outcome::NotApplied);
    assert_eq!(write().await.unwrap().len(), 3);
    assert_eq!(count_numbers(&cluster).await, 2);
}

/// Each tenant's enum is a type of its own, so a statement cached by one is stale for the next.
#[tokio::test]
async fn changed_columns_fail_a_transaction_and_spare_its_connection() {
    let cluster = cluster().await;
    for tenant in 0..4 {
        let schema = format!(
            "CREATE SCHEMA t{tenant}; SET search_path = t{tenant}; \
             CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE users (m mood)"
        );
        cluster.sql(&schema).await;
    }
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("tenants"));
    let worker = async |tenant| {
        for _ in 0..10 {
            let row = pool.transaction(async |tx| {
                tx.batch_execute(&format!("SET LOCAL search_path = t{tenant}"))
                    .await?;
                tx.query_one("INSERT INTO users VALUES ('calm') RETURNING m", &[])
                    .await
            });
            let row = row.await.unwrap();
            assert_eq!(row.columns()[0].type_().schema(), format!("t{tenant}"));
        }
    };
    join_all((0..16).map(|n| worker(n % 4))).await;
    assert_eq!(
        cluster.value::<i64>("SELECT count(*) FROM t1.users").await,
        40
    );
    assert_eq!(pool.status().closed, 0);
}

#[tokio::test]
async fn a_write_that_was_refused_over_its_columns_cannot_be_committed() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("refused_late"));
    for is_pipelined in [false, true] {
        let client = pool.get().await.unwrap();
        let write = client.prepare(RETURNING).await.unwrap();
        let to = if is_pipelined { "int8" } else { "float8" };
        cluster
            .sql(&format!("ALTER TABLE numbers ALTER n TYPE {to}"))
            .await;
        client.batch_execute("BEGIN").await.unwrap();
        let (written, commit) = (client.execute(&write, &[]), client.batch_execute("COMMIT"));
        let (written, committed) = match is_pipelined {
            true => tokio::join!(biased; written, commit),
            false => (written.await, commit.await),
        };
        let error = written.unwrap_err();
        assert_eq!(error.code(), Some(&SqlState::FEATURE_NOT_SUPPORTED));
        committed.unwrap_err();
        assert_eq!(count_numbers(&cluster).await, 0);
    }
}

#[test]
fn a_reader_that_pauses_leaves_the_runtime_asleep() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        let cluster = cluster().await;
        let bouncer = PgBouncer::start(&cluster, "").await;
        let pool = pool(&bouncer.url(), config("paused_reader"));
        let (client, pause) = (pool.get().await.unwrap(), Duration::from_millis(50));
        // For one of these sizes the reply has arrived, and the driver has no room for its end.
        for rows in (400..3000).step_by(400) {
            let other = client.prepare("SELECT 1").await.unwrap();
            let stream = client.query_raw("SELECT generate_series(1, $1)", [rows]);
            let stream = stream.await.unwrap();
            sleep(pause).await;
            drop(other);
            sleep(pause).await;
            // If the connection's task were spinning, the worker would never park.
            let parks = runtime.metrics().worker_park_count(0);
            sleep(pause).await;
            assert!(
                runtime.metrics().worker_park_count(0) > parks,
                "{rows} rows"
            );
            assert_eq!(stream.count().await, rows as usize);
        }
    });
}

/// It fails before the server has read its first Sync, and so draws one ReadyForQuery too many.
#[tokio::test]
async fn a_copy_that_fails_early_leaves_tracked_statements_in_step() {
    let cluster = cluster().await;
    cluster.sql("CREATE VIEW ones AS SELECT 1").await;
    let bouncer = PgBouncer::start_1_24(&cluster, "").await;
    let link = Proxy::start(bouncer.addr()).await;
    // The next requests then reach the pooler together.
    link.latency(Duration::from_millis(1));
    let pool = tracking(&link.url(), true);
    for n in 0..10_i64 {
        let mut client = pool.get().await.unwrap();
        let mut tx = client.transaction().await.unwrap();
        let savepoint = tx.transaction().await.unwrap();
        let sink = savepoint.copy_in::<_, &[u8]>("COPY ones FROM STDIN").await;
        pin!(sink.unwrap()).finish().await.unwrap_err();
        ends(savepoint.execute(INSERT, &[&n])).await.unwrap_err();
        ends(savepoint.rollback()).await.unwrap();
        assert_eq!(ends(tx.execute(INSERT, &[&n])).await.unwrap(), 1);
        ends(tx.commit()).await.unwrap();
    }
    assert_eq!(count_numbers(&cluster).await, 10);
}
