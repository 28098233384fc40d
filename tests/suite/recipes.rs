//! Advice that the manual gives, where no other test shows it.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use mendpool::ErrorKind;
use mendpool::postgres::Scope;
use mendpool::tokio_postgres::binary_copy::BinaryCopyInWriter;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::types::Type;
use testkit::{Cluster, Proxy};
use tokio::runtime::Runtime;

use crate::route::{Route, on_both_routes};
use crate::support::{as_app, cluster, config, pool};

on_both_routes![
    a_scope_can_refuse_the_generic_plan,
    a_copy_is_run_again_and_its_rows_stream_back,
    a_tenants_policy_matches_no_row_without_a_tenant,
];

/// A custom plan has the parameter's value, so the planner divides by zero. A generic one does not.
async fn has_generic_plan_after_five_runs(db: Scope) -> bool {
    const SQL: &str = "SELECT CASE WHEN random() < 2 THEN 1 ELSE 1 / $1 END";
    for _ in 0..5 {
        db.query(SQL, &[&1_i32]).await.unwrap();
    }
    let sixth = db.query(SQL, &[&0_i32]).await;
    let sixth = sixth.map_err(|error| assert_eq!(error.code(), Some(&SqlState::DIVISION_BY_ZERO)));
    sixth.is_ok()
}

async fn a_scope_can_refuse_the_generic_plan(route: &Route) {
    let db = route.pool(1).scope().read_only();
    let custom = db.clone().set("plan_cache_mode", "force_custom_plan");
    assert_eq!(
        has_generic_plan_after_five_runs(db).await,
        !route.is_pooled()
    );
    assert!(!has_generic_plan_after_five_runs(custom).await);
}

async fn a_copy_is_run_again_and_its_rows_stream_back(route: &Route) {
    let (pool, numbers) = (route.pool(1), Vec::from_iter(0..10_000_i64));
    route.link.drop_reply_to(b"PGCOPY");
    let db = pool.scope().exactly_once().idempotent();
    let copied = db.transaction(async |tx| {
        let sink = tx.copy_in("COPY numbers (n) FROM STDIN BINARY").await?;
        let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::INT8]));
        for n in &numbers {
            writer.as_mut().write(&[n]).await?;
        }
        Ok::<_, mendpool::Error>(writer.finish().await?)
    });
    assert_eq!(copied.await.unwrap(), 10_000);
    assert!(pool.status().retries > 0);

    let client = pool.get().await.unwrap();
    let rows = client.query_raw("SELECT n FROM numbers WHERE n >= $1 ORDER BY n", [0_i64]);
    let streamed = rows.await.unwrap().map_ok(|row| row.get::<_, i64>(0));
    assert!(streamed.try_collect::<Vec<_>>().await.unwrap() == numbers);
}

async fn a_tenants_policy_matches_no_row_without_a_tenant(route: &Route) {
    let schema = "CREATE TABLE orders AS SELECT generate_series(1, 2)::int8 AS tenant; \
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; \
        CREATE POLICY own ON orders USING (tenant = nullif(current_setting('app.tenant', true), '')::int8); \
        CREATE ROLE app LOGIN; ALTER TABLE orders OWNER TO app";
    route.cluster.sql(schema).await;
    let url = as_app(route.link.url());
    let nobody = pool(&url, route.config().max_size(1)).scope();
    let tenant = nobody.clone().set("app.tenant", 2);
    for (db, rows) in [(&nobody, 0), (&tenant, 1), (&nobody, 0)] {
        assert_eq!(db.query("TABLE orders", &[]).await.unwrap().len(), rows);
    }
}

#[tokio::test]
async fn paused_time_makes_a_healthy_server_unreachable() {
    let cluster = cluster().await;
    // The paused clock must jump before any answer comes, however busy the machine is. In real time
    // this delay would be within the pool's limits.
    let proxy = Proxy::start(cluster.addr()).await;
    proxy.connect_delay(Duration::from_secs(30));
    let pool = pool(
        &proxy.url(),
        config("paused").connect_timeout(Duration::from_secs(40)),
    );
    tokio::time::pause();
    assert_eq!(pool.get().await.unwrap_err().kind(), ErrorKind::Unreachable);
    tokio::time::resume();
    proxy.connect_delay(Duration::ZERO);
    proxy.cut();
    pool.query("SELECT 1", &[]).await.unwrap();
}

#[test]
fn a_connection_ends_with_the_runtime_that_opened_it() {
    let (ours, theirs) = (Runtime::new().unwrap(), Runtime::new().unwrap());
    let cluster = ours.block_on(Cluster::start());
    let pool = pool(&cluster.url(), config("two_runtimes").max_size(1));
    theirs.block_on(pool.query("SELECT 1", &[])).unwrap();
    let client = ours.block_on(pool.get()).unwrap();
    drop(theirs);
    ours.block_on(async {
        let error = client.batch_execute("SELECT 1").await.unwrap_err();
        assert!(error.is_closed(), "{error:?}");
        drop(client);
        pool.query("SELECT 1", &[]).await.unwrap();
    });
}
