//! A read is never older than it asked for, and takes a replica when it can.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mendpool::Error;
use mendpool::postgres::Scope;
use mendpool::tokio_postgres::IsolationLevel::{ReadCommitted, RepeatableRead, Serializable};
use testkit::eventually;
use tokio::time::sleep;

use super::{Pair, READ, pause_replay, read, through_text, until_a_replica_serves};
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, as_app, config, ends, pool, waiting_in};

on_both_routes![
    a_read_after_a_write_is_never_stale,
    a_write_that_is_replayed_during_the_check_is_in_the_snapshot,
    a_commit_that_is_asynchronous_in_any_way_is_covered,
    an_address_that_deals_to_a_lagging_replica_is_never_stale,
    a_replica_that_has_caught_up_serves_in_one_round_trip,
    a_replica_serves_within_its_lag_and_no_further,
    a_lagging_replica_is_spared_the_read,
    a_replica_takes_the_scopes_terms,
];

/// Checks what every run of the closure saw, since a run that is discarded must not see stale rows
/// either.
async fn rows_in_a_transaction(db: &Scope) -> i64 {
    let seen = Mutex::new(Vec::new());
    let work = db.transaction(async |tx| {
        let rows = tx.query_one(READ, &[]).await?.get(0);
        seen.lock().unwrap().push(rows);
        Ok::<_, Error>(())
    });
    work.await.unwrap();
    seen.into_inner().unwrap().into_iter().min().unwrap()
}

async fn a_read_after_a_write_is_never_stale(route: &Route) {
    let pair = Pair::on(route).await;
    pair.standby.set("recovery_min_apply_delay", "30ms").await;
    let mut rows = 0;
    for synchronous_commit in ["on", "off"] {
        (route.cluster.set("synchronous_commit", synchronous_commit)).await;
        for level in [ReadCommitted, RepeatableRead] {
            for round in 0..12 {
                let db = pair.reads().isolation_level(level).set("app.tenant", 7);
                let db = db.after(pair.write().await);
                rows += 1;
                // Some reads meet the replica just as it replays the write.
                sleep(Duration::from_millis(round * 4)).await;
                assert_eq!(read(&db).await.0, rows);
                assert_eq!(rows_in_a_transaction(&db).await, rows);
                if round % 6 == 0 {
                    until_a_replica_serves(&db, rows).await;
                }
            }
        }
    }
    assert!(pair.counted("primary", "behind") > 0);
    assert_eq!(pair.counted("primary", "position_missing"), 0);
}

async fn a_write_that_is_replayed_during_the_check_is_in_the_snapshot(route: &Route) {
    const SLOW_LSN: &str = "ALTER FUNCTION pg_last_wal_replay_lsn RENAME TO replayed; \
        CREATE FUNCTION pg_catalog.pg_last_wal_replay_lsn() RETURNS pg_lsn LANGUAGE sql \
        AS 'SELECT pg_sleep(0.2); SELECT replayed()'";
    route.cluster.sql(SLOW_LSN).await;
    let pair = Pair::on(route).await;
    pair.standby.set("recovery_min_apply_delay", "100ms").await;
    let (mut rows, mut served) = (0, 0);
    while served < 3 {
        let db = pair.reads().isolation_level(RepeatableRead);
        let (seen, on_standby) = read(&db.after(pair.write().await)).await;
        (rows, served) = (rows + 1, served + u32::from(on_standby));
        assert_eq!(seen, rows);
        assert!(rows < 100, "a replica served {served}");
    }
}

async fn a_commit_that_is_asynchronous_in_any_way_is_covered(route: &Route) {
    let pair = Pair::on(route).await;
    route.cluster.set("wal_writer_delay", "10s").await;
    until_a_replica_serves(&pair.reads(), 0).await;
    let long = format!("SET LOCAL synchronous_commit = off{}", " ".repeat(5000));
    let ways = [
        Some(long.as_str()),
        None,
        Some("SET LOCAL synchronous_commit TO off"),
        Some("select set_config('synchronous_commit', 'off', true)"),
    ];
    for (rows, way) in (1..).zip(ways) {
        let primary = pool(&as_app(route.link.url()), route.config());
        let written = match way {
            None => {
                let db = primary.scope().set("synchronous_commit", "off");
                db.execute(INSERT, &[&1_i64]).await.map(drop)
            }
            Some(sql) => {
                let batch = format!("BEGIN; {sql}; INSERT INTO numbers VALUES (1); COMMIT");
                let client = primary.get().await.unwrap();
                client.batch_execute(&batch).await.map_err(Error::from)
            }
        };
        written.unwrap();
        let db = pair.reads().after(through_text(&primary).await);
        pair.catch_up().await;
        assert_eq!(read(&db).await.0, rows, "{way:?}");
    }
}

async fn an_address_that_deals_to_a_lagging_replica_is_never_stale(route: &Route) {
    let (pair, lagging) = (Pair::on(route).await, route.cluster.standby().await);
    pause_replay(&lagging).await;
    (pair.address).deal_to(&[pair.standby.addr(), lagging.addr()]);
    let (mut rows, mut served) = (0, 0);
    while rows < 20 || served < 20 || pair.counted("primary", "behind") < 20 {
        let db = pair.reads().after(pair.write().await);
        rows += 1;
        pair.catch_up().await;
        let repeatable = db.clone().isolation_level(RepeatableRead);
        for (seen, on_standby) in join_all([&db, &repeatable].repeat(3).into_iter().map(read)).await
        {
            assert_eq!(seen, rows);
            served += u32::from(on_standby);
        }
        assert_eq!(rows_in_a_transaction(&repeatable).await, rows);
        assert!(rows < 200, "{served} reads were served by a replica");
    }
}

async fn a_replica_that_has_caught_up_serves_in_one_round_trip(route: &Route) {
    let mut pair = Pair::on(route).await;
    // The probe on return delays no caller, but would be counted as a round trip.
    let quiet = config("replicas").max_size(1).exercise_on_return(false);
    let primary = &route.cluster;
    let uncommitted = primary.client().await;
    let mut rows = 0;
    for (synchronous_commit, then) in [
        ("on", "SELECT"),
        ("on", "SELECT pg_switch_wal()"),
        // Nothing flushes this, so the insert LSN stays ahead of the standby.
        ("on", "BEGIN; INSERT INTO numbers VALUES (0)"),
        ("off", "ROLLBACK; SELECT pg_switch_wal()"),
    ] {
        primary.set("synchronous_commit", synchronous_commit).await;
        let mut tries = 0;
        loop {
            // A new pool, since one that has found a replica behind waits for its checks, which
            // adds round trips.
            pair.replicas = pool(&as_app(pair.link.url()), quiet.clone());
            until_a_replica_serves(&pair.reads(), rows).await;
            pair.write().await;
            rows += 1;
            uncommitted.batch_execute(then).await.unwrap();
            let db = pair.reads().after(through_text(&pair.primary).await);
            pair.catch_up().await;
            let before = pair.link.packets_to_server();
            let first = (read(&db).await, pair.link.packets_to_server() - before);
            if first == ((rows, true), 1) {
                break;
            }
            // The server's own records, or a busy machine, can spoil one try.
            tries += 1;
            assert!(tries < 5, "{first:?} after {then}");
            primary.sql("CHECKPOINT").await;
            pair.catch_up().await;
        }
    }
}

async fn a_replica_serves_within_its_lag_and_no_further(route: &Route) {
    let pair = Pair::on(route).await;
    let lag = Duration::from_secs(1);
    let db = pair.reads().max_lag(lag);
    until_a_replica_serves(&db, 0).await;
    // An idle primary leaves the replica's last commit old, but the replica is not behind.
    sleep(2 * lag).await;
    until_a_replica_serves(&db, 0).await;

    let lenient = pair.reads().max_lag(Duration::MAX);
    pair.standby.sql("SELECT pg_wal_replay_pause()").await;
    pause_replay(&pair.standby).await;
    pair.write().await;
    let written = Instant::now();
    while written.elapsed() < 2 * lag {
        let is_overdue = written.elapsed() > lag;
        assert!(read(&db).await == (1, false) || !is_overdue);
        sleep(Duration::from_millis(20)).await;
    }
    assert_eq!(read(&db).await, (1, false));
    assert_eq!(read(&db.clone().max_lag(Duration::ZERO)).await, (1, false));
    eventually("a laxer limit takes the replica", || async {
        read(&lenient).await == (0, true)
    })
    .await;

    pair.standby.set("recovery_min_apply_delay", 0).await;
    pair.standby.sql("SELECT pg_wal_replay_resume()").await;
    until_a_replica_serves(&db, 1).await;
    until_a_replica_serves(&db.max_lag(Duration::ZERO), 1).await;

    eventually("with no reads, no samples are taken", || async {
        let sent = route.link.bytes_to_server();
        sleep(lag).await;
        route.link.bytes_to_server() == sent
    })
    .await;
}

async fn a_lagging_replica_is_spared_the_read(route: &Route) {
    const SLOW_THERE: &str =
        "SELECT count(*) FROM numbers, pg_sleep(600 * pg_is_in_recovery()::int)";
    let pair = Pair::on(route).await;
    let old = pair.reads().after(pair.primary.position().await.unwrap());
    until_a_replica_serves(&old, 0).await;
    pause_replay(&pair.standby).await;
    let db = pair.reads().after(pair.write().await);
    let began = Instant::now();
    for _ in 0..10 {
        read(&old).await;
        let row = ends(db.query_one(SLOW_THERE, &[])).await;
        assert_eq!(row.unwrap().get::<_, i64>(0), 1);
    }
    let at_most = 3 + began.elapsed().as_secs() / 3;
    waiting_in(&pair.standby, "PgSleep", 0).await;
    assert!(pair.replicas.status().closed <= at_most);
}

async fn a_replica_takes_the_scopes_terms(route: &Route) {
    const TERMS: &str = "SELECT concat_ws(' ', current_setting('app.tenant'), \
        current_setting('transaction_isolation'), current_setting('transaction_read_only'), \
        pg_is_in_recovery())";
    let pair = Pair::on(route).await;
    let terms = async |db: &Scope| db.query_one(TERMS, &[]).await.unwrap().get::<_, String>(0);
    let db = pair.reads().set("app.tenant", 7).after(pair.write().await);
    let repeatable = db.clone().isolation_level(RepeatableRead);
    eventually("the replica serves it", || async {
        terms(&repeatable).await == "7 repeatable read on t"
    })
    .await;
    let serializable = db.clone().isolation_level(Serializable);
    assert_eq!(terms(&serializable).await, "7 serializable on f");
    assert_eq!(pair.counted("primary", "serializable"), 1);
    assert_eq!(pair.counted("replica", "caught_up"), 1);

    for db in [db, serializable] {
        let error = db.execute(INSERT, &[&2_i64]).await.unwrap_err();
        assert!(error.to_string().contains("read-only"), "{error}");
    }
    assert_eq!(route.numbers().await, [1]);
}
