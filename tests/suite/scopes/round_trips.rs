//! What each kind of warm call costs on the wire.

use mendpool::postgres::Scope;
use mendpool::tokio_postgres::IsolationLevel::Serializable;
use testkit::{PgBouncer, Proxy};

use crate::route::Route;
use crate::support::{INSERT, pool_without_cleaning};

/// The test has one thread, so the pool writes once for all that it sends without waiting.
pub async fn round_trips(link: &Proxy, call: impl AsyncFn()) -> usize {
    call().await;
    let before = link.packets_to_server();
    call().await;
    link.packets_to_server() - before
}

async fn assert_round_trips_of_the_manual(route: &Route) {
    let role = "CREATE ROLE tenant; GRANT ALL ON numbers TO tenant";
    route.cluster.sql(role).await;
    // What is sent after the return is no part of the call.
    let config = route.config().max_size(1).exercise_on_return(false);
    let plain = pool_without_cleaning(&route.link.url(), config).scope();
    let tenant = (plain.clone().set("app.tenant", 7))
        .set("role", "tenant")
        .set("search_path", "public");
    let [once, tenant_once] = [&plain, &tenant].map(|db| db.clone().exactly_once());
    let [reads, tenant_reads] = [&plain, &tenant].map(|db| db.clone().read_only());
    let serializable = tenant_reads.clone().isolation_level(Serializable);
    let assert_counts = async |db: &Scope, sql: &str, alone: usize| {
        let statement = async || _ = db.execute(sql, &[]).await.unwrap();
        assert_eq!(round_trips(&route.link, statement).await, alone, "{db:?}");
        let batch = async || db.batch_execute(sql).await.unwrap();
        assert_eq!(round_trips(&route.link, batch).await, alone, "{db:?}");
        for (statements, is_batch) in [(1, false), (3, false), (3, true)] {
            let transaction = async || {
                let work = db.transaction(async |tx| {
                    for _ in 0..statements {
                        match is_batch {
                            true => tx.batch_execute(sql).await?,
                            false => _ = tx.execute(sql, &[]).await?,
                        }
                    }
                    Ok::<_, mendpool::Error>(())
                });
                work.await.unwrap();
            };
            let count = round_trips(&route.link, transaction).await;
            assert_eq!(count, statements + 1, "{db:?}");
        }
    };
    for (db, alone) in [(&plain, 1), (&tenant, 1), (&once, 2), (&tenant_once, 2)] {
        assert_counts(db, &INSERT.replace("$1", "1"), alone).await;
    }
    for db in [&reads, &tenant_reads, &serializable] {
        assert_counts(db, "TABLE numbers", 1).await;
    }
}

#[tokio::test]
async fn direct() {
    assert_round_trips_of_the_manual(&Route::direct("round_trips").await).await;
}

#[tokio::test]
async fn behind_pgbouncer_1_18() {
    assert_round_trips_of_the_manual(&Route::pooled("round_trips").await).await;
}

#[tokio::test]
async fn behind_pgbouncer_1_24() {
    let route = Route::direct("round_trips_1_24").await;
    let bouncer = PgBouncer::start_1_24(&route.cluster, "").await;
    route.link.point_to(bouncer.addr());
    assert_round_trips_of_the_manual(&route).await;
}
