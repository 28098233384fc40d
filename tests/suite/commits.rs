//! No `Ok` before the commit, and no `NotApplied` after it, whichever way the work came in.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, TryFutureExt, TryStreamExt};
use mendpool::deadpool_postgres::GenericClient;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{self, Client};
use mendpool::{Error, ErrorKind, Outcome};
use testkit::{Cluster, Level, Logs, eventually};

use crate::route::{Route, on_both_routes};
use crate::support::{CREATE_TABLE, INSERT, config, drop_at, ends, pool, told, waiting_in};

on_both_routes![
    nothing_succeeds_whose_commit_fails,
    the_commit_of_a_failed_transaction_is_an_error,
    a_batch_that_has_committed_a_part_says_so_through_the_question_mark,
    a_failed_copy_leaves_the_connection_in_step,
    a_closures_error_is_not_applied_once_the_pool_has_rolled_back,
    a_missing_row_is_told_from_a_surplus_one,
    a_transaction_that_has_copied_is_not_run_again,
];

const DEFERRED_KEY: &str = "ALTER TABLE numbers ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED";
pub const GUARDED: &str = "CREATE TABLE guarded (n int); \
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'refused'; END$$; \
    CREATE TRIGGER refuse BEFORE INSERT ON guarded EXECUTE FUNCTION refuse()";
const UNDONE: (ErrorKind, Outcome) = (ErrorKind::Statement, Outcome::NotApplied);

pub async fn copy(
    client: &Client,
    table: &str,
    data: &'static str,
) -> Result<u64, tokio_postgres::Error> {
    let mut sink = pin!(client.copy_in(&format!("COPY {table} FROM STDIN")).await?);
    sink.send(Bytes::from(data)).await?;
    sink.finish().await
}

async fn nothing_succeeds_whose_commit_fails(route: &Route) {
    const TWINS: &str = "INSERT INTO numbers SELECT 1 FROM generate_series(1, 9000) RETURNING n";
    route.cluster.sql(DEFERRED_KEY).await;
    let pool = route.pool(1);
    let run = pool.run("copy", async |client| {
        copy(client, "numbers", "1\n1\n").await
    });
    assert_eq!(told(run.await), UNDONE);

    let client = pool.get().await.unwrap();
    let first_row = async {
        let mut rows = pin!(client.query_raw(TWINS, [0_i64; 0]).await?);
        rows.try_next().await.map(drop)
    };
    let copy_out = async {
        let lines = client
            .copy_out(&format!("COPY ({TWINS}) TO STDOUT"))
            .await?;
        lines.try_for_each(async |_| Ok(())).await
    };
    let copy_in = copy(&client, "numbers", "1\n1\n").await.map(drop);
    for result in [copy_in, first_row.await, copy_out.await] {
        assert_eq!(
            result.unwrap_err().code(),
            Some(&SqlState::UNIQUE_VIOLATION)
        );
    }
    assert!(route.numbers().await.is_empty());
}

async fn the_commit_of_a_failed_transaction_is_an_error(route: &Route) {
    let careless = async |client: &mut mendpool::deadpool_postgres::Client| {
        let transaction = client.transaction().await?;
        transaction.execute(INSERT, &[&1_i64]).await?;
        transaction.batch_execute("SELECT 1 / 0").await.unwrap_err();
        transaction.commit().await
    };
    let pool = route.pool(1);
    assert_eq!(told(pool.run("careless", careless).await), UNDONE);
    let mut client = pool.get().await.unwrap();
    assert_eq!(
        told(careless(&mut client).await.map_err(Error::from)),
        UNDONE
    );
    client
        .batch_execute("BEGIN; SELECT 1 / 0")
        .await
        .unwrap_err();
    let goes_on = client.batch_execute("END; INSERT INTO numbers VALUES (2)");
    assert_eq!(
        Error::from(goes_on.await.unwrap_err()).outcome(),
        Outcome::Unknown
    );
    client.execute(INSERT, &[&3_i64]).await.unwrap();
    assert_eq!(route.numbers().await, [2, 3]);
}

async fn a_batch_that_has_committed_a_part_says_so_through_the_question_mark(route: &Route) {
    let client = route.pool(1).get().await.unwrap();
    for (between, outcome) in [("", Outcome::NotApplied), ("COMMIT;", Outcome::Unknown)] {
        let batch = format!("INSERT INTO numbers VALUES (1); {between} SELECT 1 / 0");
        let error = Error::from(client.batch_execute(&batch).await.unwrap_err());
        assert_eq!(
            (error.code(), error.outcome()),
            (Some(&SqlState::DIVISION_BY_ZERO), outcome)
        );
    }
    assert_eq!(route.numbers().await, [1]);
}

async fn a_failed_copy_leaves_the_connection_in_step(route: &Route) {
    route.cluster.sql(GUARDED).await;
    let pool = route.pool(1);
    // They fail before the server asks for data, before it reads any, and in the middle.
    let work = pool.transaction(async |tx| {
        for (n, table) in (1_i64..).zip(["missing", "guarded", "numbers"]) {
            let failed = tx.savepoint(async |tx| Ok(copy(tx.client(), table, "x\n").await?));
            assert_eq!(told(failed.await), UNDONE, "{table}");
            tx.execute(INSERT, &[&n]).await?;
        }
        let misused = tx.savepoint(async |tx| tx.execute("COPY numbers FROM STDIN", &[]).await);
        misused.await.unwrap_err();
        Ok::<_, Error>(copy(tx.client(), "numbers", "4\n").await?)
    });
    ends(work).await.unwrap();
    assert_eq!(route.numbers().await, [1, 2, 3, 4]);
}

async fn a_closures_error_is_not_applied_once_the_pool_has_rolled_back(route: &Route) {
    #[derive(Debug)]
    struct AppError(Error);

    impl<E: Into<Error>> From<E> for AppError {
        fn from(error: E) -> Self {
            Self(error.into())
        }
    }

    async fn helper(client: &impl GenericClient, sql: &str) -> Result<(), AppError> {
        Ok(client.query_one(sql, &[]).await.map(drop)?)
    }

    route.cluster.sql(GUARDED).await;
    let pool = route.pool(1);
    let two_rows = "INSERT INTO numbers VALUES (1), (1) RETURNING n";
    for sql in [
        "INSERT INTO guarded VALUES (1)",
        "SELECT WHERE false",
        two_rows,
    ] {
        let failed = pool.transaction(async |tx| helper(&**tx, sql).await).await;
        assert_eq!(told(failed.map_err(|error| error.0)), UNDONE, "{sql}");
    }
    // These have run, and the transaction commits.
    let goes_on = pool.transaction(async |tx| {
        let own = tx.query_one(two_rows, &[]).await.unwrap_err();
        Ok::<_, Error>([own, helper(&**tx, two_rows).await.unwrap_err().0])
    });
    for error in goes_on.await.unwrap() {
        assert_eq!(error.outcome(), Outcome::Unknown);
    }
    assert_eq!(route.numbers().await, [1; 4]);
}

async fn a_missing_row_is_told_from_a_surplus_one(route: &Route) {
    let pool = route.pool(1);
    let shared = pool.scope().shared();
    for (sql, is_missing) in [("TABLE numbers", true), ("VALUES (1), (2)", false)] {
        let inside = pool.transaction(async |tx| tx.query_one(sql, &[]).await);
        let alone = pool.query_one(sql, &[]).await;
        for result in [alone, inside.await, shared.query_one(sql, &[]).await] {
            let error = result.unwrap_err();
            assert_eq!(error.is_no_rows(), is_missing, "{error}");
            let cause = error
                .get_ref()
                .unwrap()
                .downcast_ref::<tokio_postgres::Error>();
            assert!(
                cause.unwrap().to_string().contains("number of rows"),
                "{error}"
            );
        }
    }
    let client = pool.get().await.unwrap();
    for (sql, is_missing) in [("TABLE numbers", true), ("SELECT 1 / 0", false)] {
        let error = Error::from(client.query_one(sql, &[]).await.unwrap_err());
        assert_eq!(error.is_no_rows(), is_missing);
    }
}

async fn a_transaction_that_has_copied_is_not_run_again(route: &Route) {
    let (pool, runs) = (route.pool(1), AtomicUsize::new(0));
    for db in [pool.scope(), pool.scope().exactly_once()] {
        route.link.drop_reply_to(b"4711\n");
        let work = db.transaction(async |tx| {
            runs.fetch_add(1, SeqCst);
            Ok(copy(tx.client(), "numbers", "4711\n").await?)
        });
        assert_eq!((told(work.await), runs.swap(0, SeqCst)), (UNDONE, 1));
    }
    assert!(route.numbers().await.is_empty());
}

/// The server notices a cancel that has hit a commit as it logs the statement.
#[tokio::test]
async fn a_cancel_that_comes_after_the_commit_is_never_not_applied() {
    let cluster = Cluster::builder()
        .setting("fsync", "on")
        .setting("commit_delay", 100_000)
        .setting("commit_siblings", 0)
        .setting("log_min_duration_statement", 0);
    let cluster = cluster.start().await;
    cluster.sql(CREATE_TABLE).await;
    let pool = pool(&cluster.url(), config("late_cancel"));
    let timely = |n| format!("SET statement_timeout = 50; INSERT INTO numbers VALUES ({n})");
    let mut told = Vec::new();
    for n in 0..4 {
        told.push((n, pool.scope().batch_execute(&timely(n)).await));
    }
    let mut client = pool.get().await.unwrap();
    let pid = crate::support::backend_pid(&client).await;
    let (canceller, cancel) = (
        cluster.client().await,
        format!("SELECT pg_cancel_backend({pid})"),
    );
    let cancel = async || {
        tokio::time::sleep(Duration::from_millis(30)).await;
        canceller.batch_execute(&cancel).await.unwrap();
    };
    for n in 4..8 {
        let insert = format!("INSERT INTO numbers VALUES ({n})");
        let (result, ()) = tokio::join!(client.batch_execute(&insert), cancel());
        told.push((n, result.map_err(Error::from)));
    }
    for n in 8..12 {
        let transaction = client.transaction().await.unwrap();
        transaction.execute(INSERT, &[&n]).await.unwrap();
        let (result, ()) = tokio::join!(transaction.commit(), cancel());
        told.push((n, result.map_err(Error::from)));
    }
    let stored = cluster.numbers().await;
    for (n, result) in told {
        match result.map_err(|error| error.outcome()) {
            Ok(()) => assert!(stored.contains(&n), "{n}"),
            Err(outcome) => assert!(outcome == Outcome::Unknown || !stored.contains(&n), "{n}"),
        }
    }
    // Some of the cancels have to come late, or this shows nothing.
    let cancelled = cluster.log().matches("canceling statement").count();
    assert!(cancelled + stored.len() > 12, "{cancelled} {stored:?}");
}

#[tokio::test]
async fn a_statement_behind_an_unread_stream_draws_a_warning() {
    const MANY: &str = "SELECT repeat('x', 100) FROM generate_series(1, 100000)";
    let (cluster, logs) = (Cluster::start().await, Logs::of("unread"));
    let config = config("unread").check_after_silence(Duration::from_millis(100));
    let pool = pool(&cluster.url(), config);
    let (client, line) = (pool.get().await.unwrap(), line!());
    let rows = client.query_raw(MANY, [0_i64; 0]).await.unwrap();
    waiting_in(&cluster, "ClientWrite", 1).await;
    tokio::time::sleep(Duration::from_millis(800)).await;
    assert!(logs.at(Level::WARN).is_empty());

    let mut statement = pin!(client.batch_execute("SELECT 1"));
    let warned = eventually("a warning", || async { !logs.at(Level::WARN).is_empty() });
    drop_at(&mut statement, warned).await;
    let warning = &logs.at(Level::WARN)[0];
    assert!(warning.contains("nobody reads"), "{warning}");
    assert!(warning.contains(&format!("commits.rs:{line}")), "{warning}");
    drop(rows);
    ends(statement).await.unwrap();

    // Here it is the COMMIT that waits.
    let returned =
        pool.transaction(async |tx| Ok::<_, Error>(tx.client().query_raw(MANY, [0_i64; 0]).await?));
    let warned = eventually("another", || async { logs.at(Level::WARN).len() == 2 });
    drop_at(returned.map_ok(drop), warned).await;
}
