//! A call that the driver refuses sends nothing but its terms, which no later call may get.

use std::time::Duration;

use mendpool::postgres::Pooler;
use mendpool::{Outcome, PgPool, Postgres};
use tokio::time::sleep;

use crate::route::Route;
use crate::support::{INSERT, told, warm};

/// Behind a pooler, requests then wait for the probe's reply.
async fn leave_a_probe_under_way(route: &Route, pool: &PgPool) {
    warm(pool, 1).await;
    sleep(Duration::from_millis(100)).await;
    route.link.latency(Duration::from_millis(40));
    drop(pool.get().await.unwrap());
}

#[tokio::test]
async fn a_read_never_gets_another_tenants_settings() {
    const WHO: &str = "SELECT current_setting('app.tenant')";
    let route = Route::direct("leftover_terms").await;
    let postgres = Postgres::new(&route.link.url()).unwrap();
    let config = route.config().max_size(1);
    let pool = PgPool::with_backend(postgres.pooler(Pooler::Session), config).unwrap();
    let tenant = |name| pool.scope().set("app.tenant", name).shared();
    let (alice, bob) = (tenant("alice"), tenant("bob"));
    alice.query_one(WHO, &[]).await.unwrap();
    leave_a_probe_under_way(&route, &pool).await;
    for _ in 0..2 {
        alice.query_one(WHO, &[&1_i32]).await.unwrap_err();
    }
    let (first, second) = tokio::join!(alice.query_one(WHO, &[]), bob.query_one(WHO, &[]));
    let tenants = [first, second].map(|row| row.unwrap().get::<_, String>(0));
    assert_eq!(tenants, ["alice", "bob"]);
}

#[tokio::test]
async fn a_write_that_never_ran_is_not_applied() {
    let route = Route::pooled("leftover_commit").await;
    let pool = route.pool(1);
    let db = pool.scope().set("app.tenant", 1);
    db.execute(INSERT, &[&1_i64]).await.unwrap();
    leave_a_probe_under_way(&route, &pool).await;
    db.execute(INSERT, &[]).await.unwrap_err();
    let uncached = pool.execute("INSERT INTO numbers VALUES ($1 + 0::int8)", &[]);
    assert_eq!(told(uncached.await).1, Outcome::NotApplied);
    assert_eq!(route.numbers().await, [1]);
}
