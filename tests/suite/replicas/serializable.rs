//! The role's default level is SERIALIZABLE, at which a standby runs nothing.

use mendpool::tokio_postgres::IsolationLevel::RepeatableRead;
use testkit::{Mode, eventually};

use super::{Pair, read, until_a_replica_serves};
use crate::route::{Route, on_both_routes};

on_both_routes![a_serializable_default_keeps_only_its_own_reads_from_a_replica];

async fn a_serializable_default_keeps_only_its_own_reads_from_a_replica(route: &Route) {
    let pair = Pair::on(route).await;
    let setting = "ALTER ROLE app SET default_transaction_isolation = serializable";
    route.cluster.sql(setting).await;
    let position = pair.write().await;
    pair.catch_up().await;
    for db in [pair.reads().after(position), pair.reads()] {
        let before = pair.counted("primary", "serializable");
        eventually("the reason is counted", || async {
            assert_eq!(read(&db).await, (1, false));
            pair.counted("primary", "serializable") > before
        })
        .await;
    }
    let error = pair.replicas.position().await.unwrap_err();
    assert!(error.to_string().contains("is a standby"), "{error}");

    let db = pair.reads().isolation_level(RepeatableRead).after(position);
    until_a_replica_serves(&db, 1).await;
    pair.link.on_connect(Mode::Refuse);
    pair.link.cut();
    eventually("the replica is passed over", || async {
        read(&db).await;
        pair.counted("primary", "unavailable") > 0
    })
    .await;
    pair.link.on_connect(Mode::Forward);
    until_a_replica_serves(&db, 1).await;
}
