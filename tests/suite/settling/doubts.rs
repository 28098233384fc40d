//! One write in doubt, and each way in which that can end.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use mendpool::{ErrorKind, Outcome};
use testkit::{Cluster, Shutdown, Withheld, eventually};

use super::{COMMIT, insert};
use crate::route::{Route, on_both_routes};
use crate::support::{CREATE_TABLE, INSERT, count_numbers, ends, told};

on_both_routes![
    a_read_only_savepoint_leaves_the_commit_marked,
    a_lost_reply_is_settled_and_the_work_not_run_again,
    a_commit_that_failed_unheard_is_run_again,
    a_cut_batch_is_run_again_whatever_its_text,
    a_commit_that_arrives_late_is_applied_once,
    a_settling_outlasts_cuts_and_waits_for_the_standby,
    the_reply_to_a_fence_may_be_lost_too,
    a_deadline_that_passes_while_settling_leaves_it_unknown,
    a_proxys_own_error_is_settled_apart_from_the_next_call,
    a_proxy_that_refuses_the_mark_or_a_setting_costs_a_rerun,
    a_long_rerun_leaves_time_to_settle,
    a_row_deleted_before_the_settling_leaves_it_unknown,
    another_cluster_cannot_settle_even_with_a_copy_of_the_row,
];

const FENCE: &[u8] = b"SET fenced = true";
const UNKNOWN: (ErrorKind, Outcome) = (ErrorKind::OutcomeUnknown, Outcome::Unknown);

async fn a_lost_reply_is_settled_and_the_work_not_run_again(route: &Route) {
    let db = route.pool(1).scope().exactly_once().max_attempts(1);
    let (result, runs) = insert(&db, 1, async || route.link.drop_reply_to(COMMIT)).await;
    assert_eq!((result.unwrap(), runs), (1, 1));
    assert_eq!(route.numbers().await, [1]);
    assert_eq!(route.settlings(), [1, 0, 0]);
}

async fn a_cut_batch_is_run_again_whatever_its_text(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    let long = "SELECT 1;".repeat(20_000);
    let rests = [&*long, "SELECT 'the; end'", "DO $$BEGIN NULL; END$$"];
    for (n, rest) in (1..).zip(rests) {
        route.link.drop_reply_to(b"INSERT INTO numbers");
        let batch = format!("INSERT INTO numbers VALUES ({n}); {rest}");
        ends(db.batch_execute(&batch)).await.unwrap();
    }
    assert_eq!(route.numbers().await, [1, 2, 3]);
}

async fn a_commit_that_failed_unheard_is_run_again(route: &Route) {
    let fails_twice = "CREATE SEQUENCE runs; CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS \
        $$BEGIN PERFORM 1 / (nextval('runs') / 3); RETURN NULL; END$$; \
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON numbers INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION f()";
    route.cluster.sql(fails_twice).await;
    let db = route.pool(1).scope().exactly_once();
    let lose_reply = async || route.link.drop_reply_to(COMMIT);
    let (result, runs) = insert(&db.clone().max_attempts(1), 1, lose_reply).await;
    assert_eq!(
        (told(result), runs),
        ((ErrorKind::Statement, Outcome::NotApplied), 1)
    );
    let (result, runs) = insert(&db, 2, lose_reply).await;
    assert_eq!((result.unwrap(), runs), (1, 2));
    assert_eq!(route.numbers().await, [2]);
    assert_eq!(route.settlings(), [0, 2, 0]);
}

/// The old backend holds the lock on the row, so the rerun has to get past it.
async fn update_with_commit_withheld(route: &Route, delay: Option<Duration>) {
    const BUMP: &str = "UPDATE numbers SET n = n + 1 RETURNING n";
    route.cluster.sql("INSERT INTO numbers VALUES (0)").await;
    let db = route.pool(2).scope().exactly_once();
    let mut standby = None;
    let mut expected = 0_i64;
    for _without_then_with_a_standby in 0..2 {
        for part in [Withheld::FromNeedle, Withheld::WholePiece] {
            let bump = db.transaction(async |tx| {
                let row = tx.query_one(BUMP, &[]).await?;
                Ok::<_, mendpool::Error>(row.get::<_, i64>(0))
            });
            route.link.withhold_request(COMMIT, part, delay);
            expected += 1;
            assert_eq!(ends(bump).await.unwrap(), expected);
        }
        if standby.is_none() {
            standby = Some(route.cluster.sync_standby().await);
        }
    }
    let none_open = "SELECT count(*) = 0 FROM pg_stat_activity WHERE state LIKE 'idle in%'";
    eventually("the old transactions end", || {
        route.cluster.value(none_open)
    })
    .await;
    assert_eq!(route.numbers().await, [4]);
    let [applied, not_applied, unknown] = route.settlings();
    assert_eq!((applied + not_applied, unknown), (4, 0));
}

async fn a_commit_that_arrives_late_is_applied_once(route: &Route) {
    update_with_commit_withheld(route, Some(Duration::from_secs(3))).await;
}

#[tokio::test]
async fn a_commit_that_never_arrives_is_applied_once() {
    update_with_commit_withheld(&Route::direct("never_arrives").await, None).await;
}

async fn a_settling_outlasts_cuts_and_waits_for_the_standby(route: &Route) {
    let (primary, standby) = (&route.cluster, route.cluster.sync_standby().await);
    let db = route
        .pool(8)
        .scope()
        .exactly_once()
        .timeout(Duration::from_secs(60));
    let call = insert(&db, 1, async || standby.stop(Shutdown::Fast).await).shared();
    let faults = async {
        // The writer's registration also waits for the standby, so look for the work's own commit.
        eventually("the commit waits", || primary.value(WORK_COMMITS)).await;
        route.link.cut();
        for _ in 0..3 {
            eventually("a fence waits", || primary.value(FENCE_WAITS)).await;
            let dials = route.link.attempts();
            route.link.cut();
            eventually("the pool dials", || async { route.link.attempts() > dials }).await;
        }
        // The write becomes visible without its copy, which must not pass for a success.
        primary
            .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE '%; COMMIT AND CHAIN'")
            .await;
        eventually("a fence waits for the standby", || {
            primary.value(FENCE_COMMITS)
        })
        .await;
        assert_eq!(route.numbers().await, [1]);
        assert!(call.peek().is_none());
        standby.start_again().await;
    };
    let ((result, runs), ()) = tokio::join!(call.clone(), faults);
    assert_eq!((result.unwrap(), runs), (1, 1));
    primary.stop(Shutdown::Immediate).await;
    standby.promote().await;
    assert_eq!(
        standby
            .value::<Vec<i64>>("SELECT array_agg(n) FROM numbers")
            .await,
        [1]
    );
}

const WORK_COMMITS: &str = "SELECT count(*) > 0 FROM pg_stat_activity \
    WHERE wait_event = 'SyncRep' AND query LIKE '%; COMMIT AND CHAIN'";
const FENCE_WAITS: &str = "SELECT count(*) > 0 FROM pg_stat_activity \
    WHERE wait_event_type = 'Lock' AND query LIKE '%SET fenced%'";
const FENCE_COMMITS: &str = "SELECT count(*) > 0 FROM pg_stat_activity \
    WHERE wait_event = 'SyncRep' AND query LIKE '%SET fenced%'";

async fn the_reply_to_a_fence_may_be_lost_too(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    let (result, runs) = insert(&db, 1, async || {
        route.link.drop_reply_to(COMMIT);
        route.address.drop_reply_to(FENCE);
    })
    .await;
    assert_eq!((result.unwrap(), runs), (1, 1));
    assert_eq!(route.numbers().await, [1]);
}

async fn a_deadline_that_passes_while_settling_leaves_it_unknown(route: &Route) {
    let pool = route.pool(1);
    let db = pool.scope().exactly_once();
    db.execute(INSERT, &[&1_i64]).await.unwrap();
    let (result, runs) = insert(&db.clone().timeout(Duration::from_secs(3)), 2, async || {
        route.link.drop_reply_to(COMMIT);
        route.link.on_connect(testkit::Mode::Refuse);
    })
    .await;
    assert_eq!(
        (told(result), runs),
        ((ErrorKind::TimedOut, Outcome::Unknown), 1)
    );
    route.link.on_connect(testkit::Mode::Forward);
    db.execute(INSERT, &[&3_i64]).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2, 3]);
    assert_eq!(
        (route.settlings(), pool.status().unknown_outcomes),
        ([0, 0, 1], 1)
    );
}

async fn a_proxys_own_error_is_settled_apart_from_the_next_call(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    // The second call is first in the queue when the first has to settle.
    let ((first, first_runs), (second, second_runs)) = tokio::join!(
        insert(&db, 1, async || route
            .link
            .replace_reply_to(COMMIT, "XX000")),
        insert(&db, 2, async || route.link.withhold_request(
            COMMIT,
            Withheld::WholePiece,
            Some(Duration::from_secs(1))
        )),
    );
    assert_eq!(
        (first.unwrap(), first_runs, second.unwrap(), second_runs),
        (1, 1, 1, 2)
    );
    assert_eq!(route.numbers().await, [1, 2]);
    assert_eq!(route.settlings(), [1, 1, 0]);
}

async fn a_proxy_that_refuses_the_mark_or_a_setting_costs_a_rerun(route: &Route) {
    let role = "CREATE ROLE tenant; GRANT ALL ON numbers TO tenant";
    route.cluster.sql(role).await;
    let db = route.pool(1).scope().exactly_once().set("role", "tenant");
    // The proxy swallows the mark, and with it COMMIT. It may also lose the transaction.
    for (n, instead) in [(1, "ROLLBACK"), (2, "SET LOCAL app.x = 1")] {
        let refuse = async || route.link.refuse_first_request_with(COMMIT, instead);
        let (result, runs) = insert(&db, n, refuse).await;
        assert_eq!((result.unwrap(), runs), (1, 2), "{n}");
    }
    assert_eq!(route.settlings(), [0, 2, 0]);

    route.link.replace_reply_to(b"set_config($1", "XX000");
    assert_eq!(db.execute(INSERT, &[&3_i64]).await.unwrap(), 1);
    assert_eq!(route.numbers().await, [1, 2, 3]);
    assert_eq!(route.settlings(), [0, 2, 0]);
}

async fn a_long_rerun_leaves_time_to_settle(route: &Route) {
    const WAIT: Duration = Duration::from_secs(5);
    let pool = crate::support::pool(&route.link.url(), route.config().acquire_timeout(WAIT));
    let (db, is_rerun) = (pool.scope().exactly_once(), AtomicBool::new(false));
    let work = db.transaction(async |tx| {
        if !is_rerun.swap(true, SeqCst) {
            tx.batch_execute("DO $$BEGIN RAISE SQLSTATE '40001'; END$$")
                .await?;
        }
        tokio::time::sleep(WAIT).await;
        route.link.drop_reply_to(COMMIT);
        tx.execute(INSERT, &[&1_i64]).await
    });
    assert_eq!(ends(work).await.unwrap(), 1);
    assert_eq!(route.numbers().await, [1]);
}

async fn a_row_deleted_before_the_settling_leaves_it_unknown(route: &Route) {
    let deletes = "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS \
        $$BEGIN DELETE FROM mendpool_commits; RETURN NULL; END$$; \
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON numbers INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION f()";
    route.cluster.sql(deletes).await;
    let db = route.pool(1).scope().exactly_once();
    let (result, runs) = insert(&db, 1, async || route.link.drop_reply_to(COMMIT)).await;
    assert_eq!((told(result), runs), (UNKNOWN, 1));
    assert_eq!(route.numbers().await, [1]);
    assert_eq!(route.settlings(), [0, 0, 1]);
}

async fn assert_unknown_if_settled_on(route: &Route, other: &Cluster, prepare: impl AsyncFn()) {
    let db = route.pool(1).scope().exactly_once();
    let (result, runs) = insert(&db, 1, async || {
        prepare().await;
        route.link.drop_reply_to(COMMIT);
        route.link.point_to(other.addr());
    })
    .await;
    assert_eq!((told(result), runs), (UNKNOWN, 1));
    assert_eq!(count_numbers(other).await, 0);
}

#[tokio::test]
async fn an_old_primary_that_is_still_writable_cannot_settle() {
    let route = Route::direct("old_primary").await;
    let successor = route.cluster.standby().await;
    successor.promote().await;
    route.address.point_to(successor.addr());
    let config = route
        .config()
        .max_size(1)
        .acquire_timeout(Duration::from_secs(5));
    let db = crate::support::pool(&route.link.url(), config)
        .scope()
        .exactly_once();
    let (result, runs) = insert(&db, 1, async || {
        route.link.drop_reply_to(COMMIT);
        route.address.point_to(route.cluster.addr());
    })
    .await;
    assert_eq!((told(result), runs), (UNKNOWN, 1));
    assert!(route.numbers().await.is_empty());
}

async fn another_cluster_cannot_settle_even_with_a_copy_of_the_row(route: &Route) {
    let other = Cluster::builder().unrelated().start().await;
    other.sql(CREATE_TABLE).await;
    other.sql(&route.pool(1).commit_table_sql()).await;
    assert_unknown_if_settled_on(route, &other, async || ()).await;

    route.link.point_to(route.cluster.addr());
    assert_unknown_if_settled_on(route, &other, async || {
        let rows: String = route.cluster.value("SELECT json_agg(c)::text FROM mendpool_commits c").await;
        let copy = format!("INSERT INTO mendpool_commits SELECT * FROM json_populate_recordset(NULL::mendpool_commits, '{rows}')");
        other.sql(&copy).await;
    })
    .await;
}

async fn a_read_only_savepoint_leaves_the_commit_marked(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    db.execute(INSERT, &[&1_i64]).await.unwrap();
    route.link.drop_reply_to(b"COMMIT");
    let work = db.transaction(async |tx| {
        let read = tx.savepoint(async |tx| tx.batch_execute("SET TRANSACTION READ ONLY").await);
        read.await?;
        tx.execute(INSERT, &[&2_i64]).await
    });
    work.await.unwrap();
    assert_eq!(route.numbers().await, [1, 2]);
}
