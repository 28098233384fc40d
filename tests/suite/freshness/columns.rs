//! A statement that is parsed again has the new columns, so the server no longer refuses it.

use std::time::Duration;

use mendpool::tokio_postgres::Row;
use mendpool::{Pool, Postgres};
use testkit::{Cluster, PgBouncer};

use crate::support::{cluster, config, pool, waiting_in};

const READ: &str = "SELECT n FROM numbers";
/// Both types take eight bytes, so the driver would decode one as the other.
const RETYPE: &str = "ALTER TABLE numbers ALTER n TYPE float8";

async fn with_a_number() -> Cluster {
    let cluster = cluster().await;
    cluster.sql("INSERT INTO numbers VALUES (1)").await;
    cluster
}

fn number(row: &Row) -> f64 {
    (row.try_get(0).map(|n: i64| n as f64)).unwrap_or_else(|_| row.get(0))
}

#[tokio::test]
async fn a_statement_that_a_borrower_keeps_goes_on_failing() {
    let cluster = with_a_number().await;
    let client = pool(&cluster.url(), config("kept")).get().await.unwrap();
    let kept = client.prepare(READ).await.unwrap();
    cluster.sql(RETYPE).await;
    client.batch_execute("SET work_mem = '8MB'").await.unwrap();
    for _ in 0..3 {
        client.query_one(&kept, &[]).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_dropped_call_leaves_none_behind() {
    const LOCKS: &str = "SELECT n FROM numbers, pg_advisory_xact_lock(1)";
    let cluster = with_a_number().await;
    let config = config("dropped_rows").cancel_abandoned_after(Duration::from_secs(60));
    let pool = pool(&cluster.url(), config.max_size(1));
    let [first, second] = [1, 2].map(|n| pool.scope().set("app.tenant", n));
    first.query_one(LOCKS, &[]).await.unwrap();
    cluster.sql(RETYPE).await;
    let holder = cluster.client().await;
    holder
        .batch_execute("SELECT pg_advisory_lock(1)")
        .await
        .unwrap();
    tokio::select! {
        result = second.query_one(LOCKS, &[]) => panic!("{result:?}"),
        () = waiting_in(&cluster, "advisory", 1) => drop(holder),
    }
    assert_eq!(number(&second.query_one(LOCKS, &[]).await.unwrap()), 1.0);
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn a_pooler_may_parse_one_anew_on_another_backend() {
    let cluster = with_a_number().await;
    let bouncer = PgBouncer::start_1_24(&cluster, "").await;
    let postgres = Postgres::new(&bouncer.url()).unwrap();
    let postgres = postgres.pooler_supports_prepared_statements(true);
    let tracking = Pool::with_backend(postgres, config("other_backend")).unwrap();
    for _ in 0..3 {
        tracking.query_one(READ, &[]).await.unwrap();
    }
    cluster.sql(RETYPE).await;
    let busy = pool(&bouncer.url(), config("busy")).get().await.unwrap();
    busy.batch_execute("BEGIN").await.unwrap();
    assert_eq!(number(&tracking.query_one(READ, &[]).await.unwrap()), 1.0);
}
