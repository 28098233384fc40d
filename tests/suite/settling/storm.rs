//! Many writers at once.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use mendpool::postgres::Scope;
use mendpool::tokio_postgres::IsolationLevel::Serializable;
use testkit::{Ledger, Pace, Shutdown, Told, Writers};

use super::COMMIT;
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, ends, within_polls};

on_both_routes![
    eight_writers_see_no_error_through_every_fault,
    serializable_writers_do_not_conflict_while_rows_are_pruned,
    a_call_dropped_at_any_await_is_never_doubled_and_keeps_no_slot,
];

const ADD_SERIAL: &str = "ALTER TABLE numbers ADD serial bigserial";
pub const ADD: &str = "INSERT INTO numbers VALUES ($1) RETURNING serial";

async fn eight_writers_see_no_error_through_every_fault(route: &Route) {
    through_every_fault(route, async |db: Scope, n| {
        let row = match n % 2 {
            0 => db.query_one(ADD, &[&n]).await,
            _ => {
                db.transaction(async |tx| tx.query_one(ADD, &[&n]).await)
                    .await
            }
        };
        Some(row.unwrap().get(0))
    })
    .await;
}

/// `write` returns the serial that its number got, or `None` if it was told that it is not stored.
pub async fn through_every_fault<F>(
    route: &Route,
    write: impl Fn(Scope, i64) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Option<i64>> + Send,
{
    let primary = &route.cluster;
    primary.sql(ADD_SERIAL).await;
    let standby = primary.sync_standby().await;
    let pool = route.pool(8);
    let db = pool
        .scope()
        .exactly_once()
        .timeout(Duration::from_secs(120));
    let (ledger, mut writers) = (Ledger::<()>::default(), Writers::default());
    let returned = Arc::new(Mutex::new(Vec::new()));
    let (pace, pairs) = (Pace::Pause(Duration::ZERO), returned.clone());
    writers.start(&ledger, 8, pace, move |_, n| async move {
        let serial = write(db, n).await.ok_or((Told::NotApplied, ()))?;
        pairs.lock().unwrap().push((n, serial));
        Ok(())
    });
    let progress = || ledger.progress(40);
    for _ in 0..3 {
        progress().await;
        route.link.cut();
        progress().await;
        route.link.drop_reply_to(COMMIT);
        progress().await;
        route.address.drop_reply_to(COMMIT);
        progress().await;
        primary.terminate_backends().await;
    }
    progress().await;
    if !route.is_pooled() {
        route.link.black_hole();
        progress().await;
    }
    primary.crash_and_recover().await;
    progress().await;
    primary.restart(Shutdown::Immediate).await;
    progress().await;
    primary.stop(Shutdown::Immediate).await;
    standby.promote().await;
    route.address.point_to(standby.addr());
    progress().await;
    writers.stop().await;

    let rows = standby
        .client()
        .await
        .query("SELECT n, serial FROM numbers ORDER BY n", &[])
        .await;
    let stored: Vec<(i64, i64)> = rows
        .unwrap()
        .iter()
        .map(|row| (row.get(0), row.get(1)))
        .collect();
    let mut returned = returned.lock().unwrap().clone();
    returned.sort();
    assert!(
        stored == returned,
        "{} stored, {} returned",
        stored.len(),
        returned.len()
    );
    let [applied, _, unknown] = route.settlings();
    assert!(
        applied >= 3 && unknown == 0,
        "{applied} applied, {unknown} unknown"
    );
}

async fn serializable_writers_do_not_conflict_while_rows_are_pruned(route: &Route) {
    let stale = "INSERT INTO mendpool_commits SELECT gen_random_uuid(), 0, false, now() - interval '2 days' \
        FROM generate_series(1, 5000)";
    route.cluster.sql(stale).await;
    route
        .cluster
        .set("default_transaction_isolation", "serializable")
        .await;
    let pool = route.pool(8);
    let db = pool
        .scope()
        .exactly_once()
        .isolation_level(Serializable)
        .max_attempts(1);
    let writer = async |_| {
        for n in 0..60_i64 {
            db.execute(INSERT, &[&n]).await.unwrap();
            if n % 10 == 0 {
                pool.get().await.unwrap().discard();
            }
        }
    };
    ends(join_all((0..8).map(writer))).await;
    assert_eq!(route.numbers().await.len(), 8 * 60);
    let rows: i64 = route
        .cluster
        .value("SELECT count(*) FROM mendpool_commits")
        .await;
    assert!(pool.status().opened >= 48 && rows <= 24, "{rows} rows");
}

async fn a_call_dropped_at_any_await_is_never_doubled_and_keeps_no_slot(route: &Route) {
    let pool = route.pool(1);
    let db = pool.scope().exactly_once();
    let ledger = Ledger::<()>::default();
    let insert = async |n| {
        db.execute(INSERT, &[&n]).await.unwrap();
        Ok(())
    };
    for polls in 1.. {
        // With a new connection and a lost reply, the call has every await that it can have.
        pool.reset();
        route.link.drop_reply_to(COMMIT);
        let ended = ends(within_polls(polls, ledger.write(insert))).await;
        ledger.write(insert).await;
        if ended.is_ready() {
            assert!(polls > 6, "it ended at poll {polls}");
            break;
        }
    }
    ledger.assert_agrees_with(&route.cluster).await;
}
