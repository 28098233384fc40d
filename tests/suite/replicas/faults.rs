//! A replica's trouble is not the app's.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, ErrorKind, Outcome};
use testkit::{Level, Logs, Mode, Shutdown, eventually};

use super::{Pair, READ, pause_replay, read, until_a_replica_serves};
use crate::route::{Route, on_both_routes};
use crate::support::{
    as_app, backend_pid, config, pool, scrape, told, waiting_in, warm, within_polls,
};

on_both_routes![
    a_replica_that_is_away_is_passed_over_until_it_returns,
    a_short_timeout_leaves_time_for_the_primary,
    a_short_timeout_takes_no_replica_from_other_reads,
    a_replica_that_has_crashed_is_asked_again,
    a_read_that_the_replica_ends_is_repeated,
    only_the_replicas_own_errors_are_tried_on_the_primary,
    a_call_keeps_its_limits_across_both_servers,
    a_read_that_is_dropped_anywhere_leaves_both_pools_fit,
];

const SLOW_THERE: &str =
    "SELECT count(*), pg_is_in_recovery() FROM numbers, pg_sleep(600 * pg_is_in_recovery()::int)";

async fn a_replica_that_is_away_is_passed_over_until_it_returns(route: &Route) {
    let mut pair = Pair::on(route).await;
    let name = format!("replicas_of_{}", route.name());
    let brisk = config(&name).connect_timeout(Duration::from_secs(3));
    pair.replicas = pool(&as_app(pair.link.url()), brisk.max_size(2));
    let db = pair.reads().after(pair.write().await);
    let labels = [("pool", name.as_str())];
    let waits = || scrape(&name).sum("mendpool_acquire_seconds_count", &labels);
    let twenty_reads = async || {
        let before = waits();
        for _ in 0..20 {
            assert_eq!(read(&db).await, (1, false));
        }
        let waited = waits() - before;
        assert!(waited < 15.0, "{waited} reads waited for the replica");
    };
    for mode in [Mode::Refuse, Mode::Hold] {
        pair.link.on_connect(mode);
        pair.link.cut();
        twenty_reads().await;
        pair.link.on_connect(Mode::Forward);
        until_a_replica_serves(&db, 1).await;
    }

    warm(&pair.replicas, 2).await;
    pair.standby.freeze();
    twenty_reads().await;
    pair.standby.thaw();
    until_a_replica_serves(&db, 1).await;

    let busy = (pair.replicas.get().await, pair.replicas.get().await);
    twenty_reads().await;
    drop(busy);
    until_a_replica_serves(&db, 1).await;

    pair.replicas.close().await;
    twenty_reads().await;
    assert!(pair.counted("primary", "unavailable") >= 100);
    // A read that falls back to the primary must not count as a timeout, which would raise an
    // alert.
    assert_eq!(pair.replicas.status().acquire_timeouts, 0);
}

async fn a_short_timeout_leaves_time_for_the_primary(route: &Route) {
    let pair = Pair::on(route).await;
    pair.link.on_connect(Mode::Hold);
    let db = pair.reads().timeout(Duration::from_millis(400));
    eventually("a read gets through", || async {
        db.query_one(READ, &[]).await.is_ok()
    })
    .await;
}

async fn a_short_timeout_takes_no_replica_from_other_reads(route: &Route) {
    let pair = Pair::on(route).await;
    warm(&pair.replicas, 4).await;
    pair.link.latency(Duration::from_millis(30));
    let (patient, impatient) = (
        pair.reads(),
        pair.reads().timeout(Duration::from_millis(60)),
    );
    let mut served = 0;
    for _ in 0..10 {
        until_a_replica_serves(&patient, 0).await;
        let _ = impatient.query(READ, &[]).await;
        served += u32::from(read(&patient).await.1);
    }
    // Not all of them: on a busy machine, any single read may fall back to the primary.
    assert!(served >= 5, "{served}");
}

/// After a crash a replica has the same start time, but is back at its last restartpoint. So the
/// pool must check again how far it has come.
async fn a_replica_that_has_crashed_is_asked_again(route: &Route) {
    let pair = Pair::on(route).await;
    let db = pair.reads().after(pair.write().await);
    until_a_replica_serves(&db, 1).await;
    pause_replay(&pair.standby).await;
    let victim = pair.standby.client().await;
    pair.standby.crash_backend(backend_pid(&victim).await);
    eventually("it has crashed", || async { victim.is_closed() }).await;
    eventually("it is back, and behind", || async {
        assert_eq!(read(&db).await.0, 1);
        // Not through a scope's `replicas`, which passes it over if all this takes 10 s.
        let row = pair.replicas.query_one(READ, &[]).await;
        row.is_ok_and(|row| row.get::<_, i64>(0) == 0)
    })
    .await;
    assert_eq!(read(&db).await, (1, false));
}

async fn a_read_that_the_replica_ends_is_repeated(route: &Route) {
    let pair = Pair::on(route).await;
    pair.standby.set("max_standby_streaming_delay", 0).await;
    let conflict = async || route.cluster.sql("TRUNCATE numbers").await;
    let death = async || pair.standby.stop(Shutdown::Immediate).await;
    let db = pair.reads();
    for (in_transaction, dies) in [(false, false), (true, false), (false, true), (true, true)] {
        until_a_replica_serves(&db, 0).await;
        let retries = pair.primary.status().retries;
        // A read that goes straight to the primary is not repeated, so try until one starts on the
        // replica.
        let slow = eventually("a read is repeated", || async {
            let row = match in_transaction {
                true => (db.transaction(async |tx| tx.query_one(SLOW_THERE, &[]).await)).await,
                false => db.query_one(SLOW_THERE, &[]).await,
            };
            assert!(!row.unwrap().get::<_, bool>(1));
            pair.primary.status().retries > retries
        });
        tokio::join!(slow, async {
            waiting_in(&pair.standby, "PgSleep", 1).await;
            match dies {
                true => death().await,
                false => conflict().await,
            }
        });
        if dies {
            pair.standby.start_again().await;
        }
    }
    assert_eq!(pair.counted("primary", "failed"), 4);
}

async fn only_the_replicas_own_errors_are_tried_on_the_primary(route: &Route) {
    let pair = Pair::on(route).await;
    let db = pair.reads().max_lag(Duration::MAX);
    until_a_replica_serves(&db, 0).await;
    let unlogged = "CREATE UNLOGGED TABLE scratch (); GRANT ALL ON scratch TO app";
    route.cluster.sql(unlogged).await;
    pair.catch_up().await;
    pause_replay(&pair.standby).await;
    let migration = "CREATE TABLE news (); GRANT ALL ON news TO app";
    route.cluster.sql(migration).await;
    for sql in ["TABLE scratch", "TABLE news", "SELECT pg_current_wal_lsn()"] {
        until_a_replica_serves(&db, 0).await;
        db.query(sql, &[]).await.unwrap();
    }

    let impatient = db.clone().set("statement_timeout", "200ms");
    eventually("the replica's timeout stands", || async {
        let error = impatient.query(SLOW_THERE, &[]).await.err();
        error.is_some_and(|error| error.code() == Some(&SqlState::QUERY_CANCELED))
    })
    .await;
    let runs = AtomicUsize::new(0);
    let own = db.transaction(async |_| {
        runs.fetch_add(1, SeqCst);
        Err::<(), Box<dyn std::error::Error + Send + Sync>>("no such order".into())
    });
    assert_eq!(own.await.unwrap_err().to_string(), "no such order");
    assert_eq!(runs.into_inner(), 1);
}

async fn a_call_keeps_its_limits_across_both_servers(route: &Route) {
    let pair = Pair::on(route).await;
    until_a_replica_serves(&pair.reads(), 0).await;
    let db = pair.reads().timeout(Duration::from_secs(2));
    eventually("a read times out on the replica", || async {
        let error = db.query(SLOW_THERE, &[]).await.err();
        let told = error.map(|error| (error.kind(), error.outcome()));
        told == Some((ErrorKind::TimedOut, Outcome::NotApplied))
    })
    .await;

    for most in [1, 2] {
        until_a_replica_serves(&pair.reads(), 0).await;
        let runs = AtomicUsize::new(0);
        let db = pair.reads().max_attempts(most);
        let cut = db.transaction(async |tx| {
            runs.fetch_add(1, SeqCst);
            tx.execute("SELECT pg_terminate_backend(pg_backend_pid())", &[])
                .await
        });
        assert_eq!(told(cut.await).1, Outcome::NotApplied);
        assert_eq!(runs.into_inner(), most);
    }

    // A replica that is behind uses up no attempt.
    pause_replay(&pair.standby).await;
    let once = pair.reads().after(pair.write().await).max_attempts(1);
    assert_eq!(read(&once).await, (1, false));
    let never = once.max_attempts(0).query(READ, &[]).await;
    assert_eq!(told(never).0, ErrorKind::Config);
}

async fn a_read_that_is_dropped_anywhere_leaves_both_pools_fit(route: &Route) {
    let pair = Pair::on(route).await;
    for polls in (1..12).cycle().take(44) {
        let db = pair.reads().max_lag(Duration::ZERO);
        let db = db.after(pair.write().await).set("app.tenant", 7);
        let _ = within_polls(polls, db.query(READ, &[])).await;
        let work = db.transaction(async |tx| Ok::<_, Error>(tx.query(READ, &[]).await?.len()));
        let _ = within_polls(polls, work).await;
    }
    until_a_replica_serves(&pair.reads().after(pair.write().await), 45).await;
    for pool in [&pair.primary, &pair.replicas] {
        eventually("every connection is back", || async {
            pool.status().available == pool.status().size
        })
        .await;
        assert_eq!(pool.status().resets, 0);
    }
}

#[tokio::test]
async fn a_read_that_max_waiters_turns_away_takes_no_replica_from_other_reads() {
    let route = Route::direct("replica_turns_away").await;
    let mut pair = Pair::on(&route).await;
    let (name, logs) = ("full_replicas", Logs::of("full_replicas"));
    pair.replicas = pool(
        &as_app(pair.link.url()),
        config(name).max_size(1).max_waiters(0),
    );
    let held = pair.replicas.get().await.unwrap();
    assert_eq!(read(&pair.reads()).await, (0, false));
    assert_eq!(logs.at(Level::INFO), [""; 0]);
    drop(held);
    until_a_replica_serves(&pair.reads(), 0).await;
}
