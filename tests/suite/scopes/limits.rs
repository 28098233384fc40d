//! Timeouts, attempts, batches and row counts.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use mendpool::postgres::Executor;
use mendpool::tokio_postgres::IsolationLevel;
use mendpool::{Error, ErrorKind, Outcome};
use testkit::Mode;

use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, NEEDLE, ends, told, waiting_in, warm};

on_both_routes![
    a_timeout_cancels_the_statement_and_tells_the_truth,
    a_timeout_covers_waiting_and_retries,
    a_timeout_takes_the_place_of_acquire_timeout,
    the_work_runs_at_most_max_attempts_times,
    the_isolation_level_holds_for_every_call,
    a_batch_is_whole_or_an_error,
    a_wrong_row_count_says_what_became_of_the_write,
];

const SHORT: Duration = Duration::from_millis(700);
const CONFLICT: &str = "DO $$BEGIN RAISE SQLSTATE '40001'; END$$";
const NEVER_RAN: (ErrorKind, Outcome) = (ErrorKind::TimedOut, Outcome::NotApplied);

async fn a_timeout_cancels_the_statement_and_tells_the_truth(route: &Route) {
    let pool = route.pool(1);
    let sleeper = "INSERT INTO numbers SELECT 1 FROM pg_sleep(600)";
    let db = pool.scope().timeout(SHORT);

    warm(&pool, 1).await;
    let in_transaction = db.transaction(async |tx| tx.execute(sleeper, &[]).await);
    assert_eq!(told(ends(in_transaction).await), NEVER_RAN);
    waiting_in(&route.cluster, "PgSleep", 0).await;

    warm(&pool, 1).await;
    let read = db.clone().read_only();
    assert_eq!(
        told(ends(read.query("SELECT pg_sleep(600)", &[])).await),
        NEVER_RAN
    );
    waiting_in(&route.cluster, "PgSleep", 0).await;

    for db in [db.clone(), db.clone().set("app.tenant", 1).idempotent()] {
        warm(&pool, 1).await;
        let alone = ends(db.batch_execute(sleeper)).await;
        assert_eq!(told(alone), (ErrorKind::TimedOut, Outcome::Unknown));
        waiting_in(&route.cluster, "PgSleep", 0).await;
    }

    warm(&pool, 1).await;
    let stuck_in_the_app = db.transaction(async |tx| {
        tx.execute(INSERT, &[&2_i64]).await?;
        std::future::pending::<Result<(), Error>>().await
    });
    assert_eq!(told(ends(stuck_in_the_app).await), NEVER_RAN);
    pool.execute(INSERT, &[&3_i64]).await.unwrap();
    assert_eq!(route.numbers().await, [3]);
}

async fn a_timeout_covers_waiting_and_retries(route: &Route) {
    let pool = route.pool(1);
    let db = pool.scope().timeout(SHORT);
    let held = pool.get().await.unwrap();
    assert_eq!(told(ends(db.execute(INSERT, &[&1_i64])).await), NEVER_RAN);
    drop(held);

    let conflicts = db.transaction(async |tx| tx.execute(CONFLICT, &[]).await);
    assert_eq!(told(ends(conflicts).await), NEVER_RAN);

    warm(&pool, 1).await;
    let no_time = pool.scope().timeout(Duration::ZERO);
    assert_eq!(told(no_time.execute(INSERT, &[&2_i64]).await), NEVER_RAN);
    let all_time = pool.scope().timeout(Duration::MAX);
    all_time.execute(INSERT, &[&3_i64]).await.unwrap();

    route.link.on_connect(Mode::Refuse);
    pool.reset();
    let error = ends(db.execute(INSERT, &[&4_i64])).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), NEVER_RAN);
    assert!(error.to_string().contains("refused"), "{error}");
    assert_eq!(route.numbers().await, [3]);
}

async fn a_timeout_takes_the_place_of_acquire_timeout(route: &Route) {
    let config = route
        .config()
        .max_size(1)
        .acquire_timeout(Duration::from_millis(50));
    let pool = crate::support::pool(&route.link.url(), config);
    let held = pool.get_timeout(Duration::from_secs(60)).await.unwrap();
    let db = pool.scope().timeout(Duration::from_secs(60));
    let release = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        drop(held);
    };
    let (inserted, ()) = tokio::join!(db.execute(INSERT, &[&1_i64]), release);
    assert_eq!(inserted.unwrap(), 1);
}

async fn the_work_runs_at_most_max_attempts_times(route: &Route) {
    let pool = route.pool(2);
    for most in [0, 1, 3] {
        let (db, runs) = (pool.scope().max_attempts(most), AtomicUsize::new(0));
        let conflicts = db.transaction(async |tx| {
            runs.fetch_add(1, SeqCst);
            tx.batch_execute(CONFLICT).await
        });
        let kind = if most == 0 {
            ErrorKind::Config
        } else {
            ErrorKind::Statement
        };
        assert_eq!(told(conflicts.await), (kind, Outcome::NotApplied));
        assert_eq!(runs.into_inner(), most);
    }

    let db = pool.scope().idempotent();
    route.link.drop_reply_to(&NEEDLE.to_be_bytes());
    let once = db.clone().max_attempts(1).execute(INSERT, &[&NEEDLE]).await;
    assert_eq!(told(once), (ErrorKind::OutcomeUnknown, Outcome::Unknown));
    route.link.drop_reply_to(&NEEDLE.to_be_bytes());
    db.max_attempts(2)
        .execute(INSERT, &[&NEEDLE])
        .await
        .unwrap();
    assert_eq!(route.numbers().await, [NEEDLE; 3]);
}

async fn the_isolation_level_holds_for_every_call(route: &Route) {
    const SHOW: &str = "SHOW transaction_isolation";
    let pool = route.pool(1);
    for (level, name) in [
        (IsolationLevel::RepeatableRead, "repeatable read"),
        (IsolationLevel::Serializable, "serializable"),
    ] {
        let db = pool.scope().isolation_level(level);
        for db in [db.clone(), db.clone().read_only(), db.exactly_once()] {
            let inside = db
                .transaction(async |tx| tx.query_one(SHOW, &[]).await)
                .await;
            for row in [inside, db.query_one(SHOW, &[]).await] {
                assert_eq!(row.unwrap().get::<_, &str>(0), name);
            }
        }
    }
    let plain = pool.query_one(SHOW, &[]).await.unwrap();
    assert_eq!(plain.get::<_, &str>(0), "read committed");
}

async fn a_batch_is_whole_or_an_error(route: &Route) {
    let pool = route.pool(1);
    let open = pool
        .batch_execute("BEGIN; INSERT INTO numbers VALUES (1)")
        .await;
    assert_eq!(told(open), (ErrorKind::Statement, Outcome::NotApplied));
    let failing = pool
        .batch_execute("INSERT INTO numbers VALUES (2); SELECT 1 / 0")
        .await;
    assert_eq!(told(failing), (ErrorKind::Statement, Outcome::NotApplied));
    pool.batch_execute("BEGIN; INSERT INTO numbers VALUES (3); COMMIT")
        .await
        .unwrap();
    assert_eq!(route.numbers().await, [3]);
}

async fn a_wrong_row_count_says_what_became_of_the_write(route: &Route) {
    const TWO_ROWS: &str = "INSERT INTO numbers VALUES ($1), ($1) RETURNING n";
    let pool = route.pool(1);
    let sent_with_commit = pool.scope().set("app.tenant", 1);
    assert_eq!(
        told(sent_with_commit.query_one(TWO_ROWS, &[&1_i64]).await).1,
        Outcome::Applied
    );
    let marked = pool.scope().exactly_once();
    assert_eq!(
        told(marked.query_one(TWO_ROWS, &[&2_i64]).await).1,
        Outcome::NotApplied
    );
    assert_eq!(route.numbers().await, [1, 1]);
}
