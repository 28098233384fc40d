//! Trouble on one side does not spread to the other.

use std::time::Duration;

use futures_util::future::join_all;
use testkit::{Shutdown, eventually};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Pair, read, until_a_replica_serves};
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, as_app, config, ends, pool, waiting_in, warm};

on_both_routes![a_replica_that_stalls_serves_the_read_if_the_primary_is_down];

#[tokio::test]
async fn a_busy_primary_takes_no_read_from_a_healthy_replica() {
    let route = Route::direct("busy_primary").await;
    let mut pair = Pair::on(&route).await;
    pair.primary = pool(&as_app(route.link.url()), route.config().max_size(1));
    let db = pair.reads().max_lag(Duration::from_secs(1));
    until_a_replica_serves(&db, 0).await;
    let _held = pair.primary.get().await.unwrap();
    let reads = (0..300).map(async |n| {
        sleep(Duration::from_millis(10) * n).await;
        read(&db).await
    });
    assert_eq!(join_all(reads).await, [(0, true); 300]);
}

#[tokio::test]
async fn the_lag_is_measured_though_the_server_has_no_room_for_another_connection() {
    let route = Route::direct("no_spare_slot").await;
    let mut pair = Pair::on(&route).await;
    pair.primary = pool(&as_app(route.link.url()), route.config().max_size(1));
    drop(pair.primary.get().await.unwrap());
    route.link.on_connect(testkit::Mode::Refuse);
    until_a_replica_serves(&pair.reads().max_lag(Duration::from_secs(2)), 0).await;
}

async fn a_replica_that_stalls_serves_the_read_if_the_primary_is_down(route: &Route) {
    let pair = Pair::on(route).await;
    let db = pair.reads();
    until_a_replica_serves(&db, 0).await;
    // A pooler goes on lending connections.
    warm(&pair.primary, 2).await;
    route.cluster.stop(Shutdown::Immediate).await;
    pair.standby.freeze();
    let thaw = async {
        sleep(Duration::from_millis(800)).await;
        pair.standby.thaw();
    };
    assert_eq!(tokio::join!(read(&db), thaw).0, (0, true));
}

#[tokio::test]
async fn reads_that_fall_back_and_the_primarys_own_callers_do_not_starve_each_other() {
    let route = Route::direct("spilling_reads").await;
    let mut pair = Pair::on(&route).await;
    pair.primary = pool(
        &as_app(route.link.url()),
        route.config().max_size(4).max_waiters(50),
    );
    pair.replicas = pool(
        &as_app(pair.link.url()),
        config("full_standbys").max_size(1),
    );
    let _full = pair.replicas.get().await.unwrap();

    let mut reads = JoinSet::new();
    for db in vec![pair.reads(); 60] {
        reads.spawn(async move { db.query("SELECT pg_sleep(600)", &[]).await });
    }
    waiting_in(&route.cluster, "PgSleep", 3).await;
    for n in 0..20_i64 {
        ends(pair.primary.execute(INSERT, &[&n])).await.unwrap();
    }
    reads.shutdown().await;
    waiting_in(&route.cluster, "PgSleep", 0).await;

    let mut writers = JoinSet::new();
    for pool in vec![pair.primary.clone(); 20] {
        writers.spawn(
            async move { while pool.execute("SELECT pg_sleep(0.02)", &[]).await.is_ok() {} },
        );
    }
    eventually("they queue", || async {
        pair.primary.status().waiting > 10
    })
    .await;
    assert_eq!(read(&pair.reads()).await, (20, false));
    assert!(writers.try_join_next().is_none());
}
