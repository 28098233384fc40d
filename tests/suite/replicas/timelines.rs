//! Positions across a promotion.

use std::time::Duration;

use mendpool::{ErrorKind, Outcome};
use testkit::{Cluster, Shutdown, eventually};

use super::{Pair, READ, counted, pause_replay, read, until_a_replica_serves, write};
use crate::route::{Route, on_both_routes};
use crate::support::{as_app, cluster, config, pool, told};

on_both_routes![
    a_replica_on_the_old_timeline_is_never_taken_for_the_new,
    a_replica_that_was_split_off_is_not_believed,
    a_standby_in_the_primarys_place_is_waited_for,
    a_standby_in_the_primarys_place_serves_no_read_with_a_limit_on_lag,
];

/// Advances the server's LSN far past that of any server that has forked from it.
pub(super) async fn run_ahead(server: &Cluster) {
    let filler = "CREATE TABLE filler (); SELECT pg_switch_wal(); DROP TABLE filler";
    server.sql(filler).await;
}

async fn a_replica_on_the_old_timeline_is_never_taken_for_the_new(route: &Route) {
    let pair = Pair::on(route).await;
    let (old, heir) = (&route.cluster, route.cluster.standby().await);
    let before = pair.write().await;
    heir.wait_for_replay(old).await;
    let follower = heir.standby().await;
    heir.promote().await;
    run_ahead(old).await;
    pair.catch_up().await;

    let primary = pool(&heir.url(), config("heir"));
    let after = write(&primary).await;
    let left_behind = primary.scope().replicas(&pair.replicas);
    eventually("the replica serves an older position", || async {
        // On a busy machine any single read may fall back to the primary, which has both rows.
        let (seen, on_standby) = read(&left_behind.clone().after(before)).await;
        assert_eq!(seen, if on_standby { 1 } else { 2 });
        on_standby
    })
    .await;
    let recent = left_behind.clone().max_lag(Duration::from_secs(1));
    for db in [left_behind.after(after), recent] {
        assert_eq!(read(&db).await, (2, false));
    }

    // A standby's control file learns of the new timeline from a checkpoint.
    heir.sql("CHECKPOINT").await;
    follower.wait_for_replay(&heir).await;
    follower.sql("CHECKPOINT").await;
    let followers = pool(&follower.url(), config("followers"));
    for position in [before, after] {
        let db = primary.scope().replicas(&followers).after(position);
        until_a_replica_serves(&db, 2).await;
    }
}

#[tokio::test]
async fn a_position_from_after_a_promotion_moves_a_pool_that_has_missed_it() {
    let old = cluster().await;
    let (heir, left_behind) = (old.standby().await, old.standby().await);
    let address = testkit::Proxy::start(old.addr()).await;
    let hosts = format!(
        "postgres://postgres@{},{}/postgres",
        old.addr(),
        heir.addr()
    );
    let patient = config("unaware").check_timeout(Duration::from_secs(30));
    let unaware = [hosts, address.url()].map(|url| pool(&url, patient.clone()));
    let replicas = pool(&left_behind.url(), config("left_behind"));
    for primary in &unaware {
        let position = primary.position().await.unwrap();
        until_a_replica_serves(&primary.scope().replicas(&replicas).after(position), 0).await;
        assert_eq!(read(&primary.scope().after(position)).await, (0, false));
    }
    heir.promote().await;
    address.point_to(heir.addr());
    run_ahead(&old).await;
    left_behind.wait_for_replay(&old).await;

    let position = write(&pool(&heir.url(), config("aware"))).await;
    for primary in &unaware {
        let db = primary.scope().replicas(&replicas).after(position);
        let reads = futures_util::future::join_all([&db; 4].map(read)).await;
        assert_eq!(reads, [(1, false); 4]);
    }
    assert_eq!(counted("unaware", "primary", "position_missing"), 0);
}

async fn a_replica_that_was_split_off_is_not_believed(route: &Route) {
    let pair = Pair::on(route).await;
    pair.standby.promote().await;
    run_ahead(&pair.standby).await;
    let db = pair.reads().after(pair.write().await);
    for _ in 0..5 {
        assert_eq!(read(&db).await.0, 1);
    }
    assert!(pair.counted("primary", "behind") > 0);
}

async fn a_standby_in_the_primarys_place_is_waited_for(route: &Route) {
    let pair = Pair::on(route).await;
    pause_replay(&pair.standby).await;
    let position = pair.write().await;
    route.cluster.stop(Shutdown::Fast).await;
    let stranded = pool(&as_app(pair.link.url()), config("stranded"));
    let db = stranded.scope().after(position);
    let result = (db.clone().max_attempts(3).query(READ, &[])).await;
    let error = result.as_ref().unwrap_err().to_string();
    assert!(error.contains("lacks the position"), "{error}");
    assert_eq!(told(result), (ErrorKind::Statement, Outcome::NotApplied));
    let ((rows, _), ()) = tokio::join!(read(&db), pair.standby.promote());
    assert_eq!(rows, 1);
}

async fn a_standby_in_the_primarys_place_serves_no_read_with_a_limit_on_lag(route: &Route) {
    let pair = Pair::on(route).await;
    pause_replay(&pair.standby).await;
    pair.write().await;
    let stranded = pool(&as_app(pair.link.url()), config("stranded_lag"));
    let alone = stranded.scope().max_lag(Duration::ZERO);
    for db in [alone.clone().replicas(&pair.replicas), alone.clone()] {
        let result = db.max_attempts(3).query(READ, &[]).await;
        assert_eq!(told(result), (ErrorKind::Statement, Outcome::NotApplied));
    }
    let ((rows, _), ()) = tokio::join!(read(&alone), pair.standby.promote());
    assert_eq!(rows, 1);
}
