//! Which server a read takes, when some are unfit.

use std::time::Duration;

use futures_util::future::join_all;
use mendpool::PgPool;
use mendpool::postgres::Scope;
use testkit::{Cluster, Level, Logs, Shutdown, eventually};

use super::timelines::run_ahead;
use super::{Pair, counted, pause_replay, read, until_a_replica_serves, write};
use crate::route::{Route, on_both_routes};
use crate::support::{as_app, cluster, config, on_standby, pool, warm};

on_both_routes![
    a_replica_that_has_stopped_is_passed_over_while_the_primary_is_up,
    a_standby_that_was_promoted_by_mistake_serves_no_read,
];

fn listing(servers: &[&Cluster], options: &str, name: &str) -> PgPool {
    let hosts: Vec<_> = servers.iter().map(|it| it.addr().to_string()).collect();
    let url = format!("postgres://postgres@{}/postgres?{options}", hosts.join(","));
    pool(&url, config(name).max_size(4))
}

async fn a_replica_that_has_stopped_is_passed_over_while_the_primary_is_up(route: &Route) {
    let (mut pair, name) = (Pair::on(route).await, format!("of_{}", route.name()));
    let logs = Logs::of(&name);
    pair.replicas = pool(&as_app(pair.link.url()), config(&name));
    let db = pair.reads();
    until_a_replica_serves(&db, 0).await;
    pause_replay(&pair.standby).await;
    pair.write().await;
    // The pool goes on sampling without reads, so the first one after this is not stale.
    tokio::time::sleep(Duration::from_secs(16)).await;
    assert_eq!(read(&db).await, (1, false));
    eventually("it warns", || async {
        assert_eq!(read(&db).await, (1, false));
        let warnings = logs.at(Level::WARN);
        warnings.iter().any(|line| line.contains("10s behind"))
    })
    .await;

    route.cluster.stop(Shutdown::Immediate).await;
    assert_eq!(read(&db).await, (0, true));
}

/// Its LSN runs ahead, so it seems to have every position.
async fn assert_serves_no_read(pair: &Pair<'_>) {
    run_ahead(&pair.standby).await;
    let (position, lag) = (pair.write().await, Duration::ZERO);
    for db in [
        pair.reads(),
        pair.reads().after(position),
        pair.reads().max_lag(lag),
    ] {
        for _ in 0..5 {
            assert_eq!(read(&db).await.0, 1);
            let client = db.get().await.unwrap();
            assert_eq!(client.query("TABLE numbers", &[]).await.unwrap().len(), 1);
        }
    }
}

async fn a_standby_that_was_promoted_by_mistake_serves_no_read(route: &Route) {
    let pair = Pair::on(route).await;
    warm(&pair.replicas, 4).await;
    until_a_replica_serves(&pair.reads(), 0).await;
    pair.standby.promote().await;
    assert_serves_no_read(&pair).await;
}

#[tokio::test]
async fn a_standby_that_was_restarted_as_a_primary_serves_no_read() {
    let route = Route::direct("restarted_writable").await;
    let pair = Pair::on(&route).await;
    until_a_replica_serves(&pair.reads(), 0).await;
    let data: String = pair.standby.value("SHOW data_directory").await;
    pair.standby.stop(Shutdown::Fast).await;
    std::fs::remove_file(format!("{data}/standby.signal")).unwrap();
    pair.standby.start_again().await;
    assert_serves_no_read(&pair).await;
}

#[tokio::test]
async fn a_logical_replica_serves_reads_without_limits() {
    let (primary, copy) = (
        cluster().await,
        Cluster::builder().unrelated().start().await,
    );
    copy.sql("CREATE TABLE numbers AS VALUES (1), (2)").await;
    let replicas = pool(&copy.url(), config("logical_replicas"));
    let db = pool(&primary.url(), config("logical"))
        .scope()
        .replicas(&replicas);
    eventually("the copy serves", || async { read(&db).await.0 == 2 }).await;
    assert_eq!(read(&db.max_lag(Duration::from_secs(60))).await.0, 0);
}

/// Not all of them: on a busy machine, any single read may fall back to the primary.
async fn until_replicas_serve_most(db: &Scope, rows: i64) {
    eventually("replicas serve most reads", || async {
        let mut served = 0;
        for _ in 0..20 {
            let (seen, on_standby) = read(db).await;
            assert_eq!(seen, rows);
            served += u32::from(on_standby);
        }
        served >= 18
    })
    .await;
}

#[tokio::test]
async fn of_two_replicas_the_one_that_is_not_behind_serves() {
    let cluster = cluster().await;
    let (behind, good) = (cluster.standby().await, cluster.standby().await);
    let primary = pool(&cluster.url(), config("two_replicas"));
    pause_replay(&behind).await;
    let position = write(&primary).await;
    good.wait_for_replay(&cluster).await;
    for options in ["", "target_session_attrs=any&load_balance_hosts=random"] {
        for has_position in [true, false] {
            let replicas = listing(&[&behind, &good], options, "two_standbys");
            warm(&replicas, 4).await;
            let db = match has_position {
                true => primary.scope().replicas(&replicas).after(position),
                false => primary
                    .scope()
                    .replicas(&replicas)
                    .max_lag(Duration::from_secs(1)),
            };
            until_replicas_serve_most(&db, 1).await;
        }
    }
}

#[tokio::test]
async fn a_replica_that_has_caught_up_gets_its_share_of_connections_again() {
    let cluster = cluster().await;
    let (slow, good) = (cluster.standby().await, cluster.standby().await);
    let primary = pool(&cluster.url(), config("rebalanced"));
    pause_replay(&slow).await;
    let replicas = listing(&[&slow, &good], "load_balance_hosts=random", "two_again");
    replicas.resize(20).unwrap();
    warm(&replicas, 20).await;
    let db = primary
        .scope()
        .replicas(&replicas)
        .after(write(&primary).await);
    eventually("the pool has left it", || async {
        join_all([&db; 20].map(read)).await;
        slow.backends().await == 0
    })
    .await;
    slow.set("recovery_min_apply_delay", 0).await;
    tokio::time::sleep(Duration::from_secs(25)).await;
    eventually("the pool is back", || async {
        warm(&replicas, 20).await;
        slow.backends().await > 1
    })
    .await;
}

#[tokio::test]
async fn reads_return_to_a_standby_that_was_away_and_are_counted_truly() {
    let cluster = cluster().await;
    let standby = cluster.standby().await;
    let prefer = |name| {
        listing(
            &[&standby, &cluster],
            "target_session_attrs=prefer-standby",
            name,
        )
    };
    let (replicas, unscoped) = (prefer("preferred"), prefer("preferred_alone"));
    let db = pool(&cluster.url(), config("comes_back"))
        .scope()
        .replicas(&replicas);
    until_a_replica_serves(&db, 0).await;

    standby.stop(Shutdown::Fast).await;
    let on_replica = || counted("comes_back", "replica", "any_lag");
    let before = on_replica();
    eventually("its pool has gone to the primary", || async {
        assert_eq!(read(&db).await, (0, false));
        replicas.get().await.is_ok()
    })
    .await;
    for _ in 0..20 {
        assert_eq!(read(&db).await, (0, false));
    }
    assert!(!on_standby(&unscoped).await);
    assert_eq!(on_replica(), before);

    standby.start_again().await;
    until_replicas_serve_most(&db, 0).await;
    eventually("a pool with no scope returns too", || on_standby(&unscoped)).await;
}
