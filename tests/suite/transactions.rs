//! What `pool.transaction` commits, and when it runs its closure again.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{self, IsolationLevel};
use mendpool::{Error, ErrorKind, Outcome, PgPool};
use testkit::{Proxy, eventually};
use tokio::sync::Barrier;

use crate::support::{cluster, config, count_numbers, pool, version};

const WRITE: &str = "INSERT INTO numbers VALUES (1)";
const CONFLICT: &str = "DO $$BEGIN RAISE SQLSTATE '40001'; END$$";

#[derive(Debug)]
enum AppError {
    Declined,
    Pool(Error),
}

impl From<Error> for AppError {
    fn from(error: Error) -> Self {
        Self::Pool(error)
    }
}

impl From<tokio_postgres::Error> for AppError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Pool(error.into())
    }
}

/// Sends each batch and ignores its error. Returns the outcome, and how often the closure ran.
async fn carelessly(pool: &PgPool, batches: &[&str]) -> (Result<(), Error>, usize) {
    let runs = AtomicUsize::new(0);
    let outcome = pool.transaction(async |tx| {
        if runs.fetch_add(1, SeqCst) == 0 {
            for batch in batches {
                let _ = tx.batch_execute(batch).await;
            }
        }
        Ok(())
    });
    (outcome.await, runs.into_inner())
}

#[tokio::test]
async fn commits_on_ok_and_rolls_back_on_err() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("commits").max_size(1));
    let declined = pool.transaction(async |tx| {
        tx.execute(WRITE, &[]).await?;
        Err::<(), _>(AppError::Declined)
    });
    assert!(matches!(declined.await, Err(AppError::Declined)));
    let written = pool.transaction(async |tx| Ok::<_, Error>(tx.execute(WRITE, &[]).await?));
    assert_eq!(written.await.unwrap(), 1);
    assert_eq!(count_numbers(&cluster).await, 1);
}

#[tokio::test]
async fn options_apply_and_a_write_in_its_own_read_only_is_not_repeated() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("options"));
    let options = pool
        .scope()
        .isolation_level(IsolationLevel::RepeatableRead)
        .read_only();
    let outcome = options.transaction(async |tx| {
        let level = tx.query_one("SHOW transaction_isolation", &[]).await?;
        assert_eq!(level.get::<_, &str>(0), "repeatable read");
        tx.execute(WRITE, &[]).await
    });
    let error = outcome.await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::READ_ONLY_SQL_TRANSACTION));
    assert_eq!((pool.status().retries, pool.status().resets), (0, 0));
}

#[tokio::test]
async fn work_that_was_rolled_back_never_gets_ok() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("rolled_back").max_size(1));
    for ending in [
        &["SELECT 1/0"][..],
        &["SELECT 1/0", "COMMIT; BEGIN"],
        &["SELECT 1/0", "COMMIT AND CHAIN"],
        &["ROLLBACK"],
        &["ROLLBACK; BEGIN", WRITE],
        &["ABORT AND CHAIN", WRITE],
        &["ROLLBACK; SELECT 1"],
        &["SAVEPOINT s; ROLLBACK TO s; ROLLBACK; BEGIN"],
    ] {
        let (outcome, runs) = carelessly(&pool, &[&[WRITE], ending].concat()).await;
        let error = outcome.expect_err(ending[0]);
        assert_eq!((error.kind(), runs), (ErrorKind::Statement, 1));
        assert!(error.to_string().contains("rolled back"), "{error}");
    }
    let failed_outside = ["COMMIT", "INSERT INTO numbers VALUES (NULL)"];
    carelessly(&pool, &failed_outside).await.0.unwrap_err();
    assert_eq!(count_numbers(&cluster).await, 0);
}

#[tokio::test]
async fn an_error_handled_with_a_savepoint_is_no_failure() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("savepoints").max_size(1));
    let outcome = pool.transaction(async |tx| {
        tx.execute("DO $$BEGIN PERFORM 1; END$$", &[]).await?;
        tx.batch_execute("SAVEPOINT s; SELECT 1/0")
            .await
            .unwrap_err();
        tx.batch_execute("ROLLBACK TO SAVEPOINT s").await?;
        tx.execute("rollback work /* back */ to s", &[]).await?;
        tx.execute(WRITE, &[]).await
    });
    outcome.await.unwrap();
    assert_eq!(count_numbers(&cluster).await, 1);
}

#[tokio::test]
async fn a_conflict_that_the_closure_ignores_is_run_again() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("ignored_conflict"));
    let (outcome, runs) = carelessly(&pool, &[WRITE, CONFLICT]).await;
    assert_eq!((outcome.is_ok(), runs), (true, 2));
}

#[tokio::test]
async fn the_loser_of_a_deadlock_runs_again() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("deadlock"));
    let (both_hold_one, runs) = (Barrier::new(2), AtomicUsize::new(0));
    let lock_both = async |first: i64, second: i64| {
        const LOCK: &str = "SELECT pg_advisory_xact_lock($1)";
        pool.transaction(async |tx| {
            tx.execute(LOCK, &[&first]).await?;
            if runs.fetch_add(1, SeqCst) < 2 {
                both_hold_one.wait().await;
            }
            tx.execute(LOCK, &[&second]).await?;
            tx.execute(WRITE, &[]).await
        })
        .await
    };
    tokio::try_join!(lock_both(1, 2), lock_both(2, 1)).unwrap();
    assert!(runs.into_inner() > 2);
    assert_eq!(count_numbers(&cluster).await, 2);
}

#[tokio::test]
async fn a_connection_lost_before_commit_is_safe_and_after_it_unknown() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("lost_commit"));
    let write = || pool.transaction(async |tx| Ok::<_, Error>(tx.batch_execute(WRITE).await?));
    for lost in ["BEGIN\0", WRITE] {
        proxy.drop_reply_to(lost.as_bytes());
        write().await.unwrap();
    }
    assert_eq!(
        (count_numbers(&cluster).await, pool.status().retries),
        (2, 2)
    );

    proxy.drop_reply_to(b"COMMIT\0");
    assert_eq!(write().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(count_numbers(&cluster).await, 3);
}

#[tokio::test]
async fn a_failed_rerun_does_not_hide_that_the_first_run_may_have_committed() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("doubt_stays"));
    proxy.drop_reply_to(b"COMMIT\0");
    let outcome = pool.idempotent().transaction(async |tx| {
        if !tx.query("TABLE numbers", &[]).await?.is_empty() {
            return Err(AppError::Declined);
        }
        Ok(tx.execute(WRITE, &[]).await?)
    });
    match outcome.await {
        Err(AppError::Pool(error)) => assert_eq!(error.kind(), ErrorKind::OutcomeUnknown),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn an_earlier_borrowers_prepared_commit_changes_nothing() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("prepared_commit").max_size(1));
    pool.execute("COMMIT", &[]).await.unwrap();
    let outcome = pool.transaction(async |tx| {
        for sql in ["SAVEPOINT s", "ROLLBACK TO s", WRITE] {
            tx.execute(sql, &[]).await?;
        }
        Ok::<_, Error>(())
    });
    outcome.await.unwrap();
    let undone = pool.transaction(async |tx| {
        for sql in [WRITE, "ROLLBACK AND CHAIN", WRITE] {
            tx.execute(sql, &[]).await?;
        }
        Ok::<_, Error>(())
    });
    undone.await.unwrap_err();
    assert_eq!(count_numbers(&cluster).await, 1);
}

#[tokio::test]
async fn a_failed_copy_never_lets_another_answer_pass_for_that_of_commit() {
    let cluster = cluster().await;
    let slow_refusal = "CREATE TABLE guarded (n int); \
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql \
            AS $$BEGIN PERFORM pg_sleep(0.1); RAISE 'refused'; END$$; \
        CREATE TRIGGER refuse BEFORE INSERT ON guarded EXECUTE FUNCTION refuse()";
    cluster.sql(slow_refusal).await;
    let proxy = Proxy::start(cluster.addr()).await;
    proxy.latency(Duration::from_millis(20));
    let pool = pool(
        &proxy.url(),
        config("shifted_commit").acquire_timeout(Duration::from_secs(5)),
    );
    let outcome = pool.transaction(async |tx| {
        tx.batch_execute(WRITE).await?;
        // This COPY fails before it reads any data, so the server sends one ReadyForQuery too many.
        let copy = tx.prepare_cached("COPY guarded FROM STDIN").await?;
        drop(tx.copy_in::<_, Bytes>(&copy).await?);
        Ok::<_, Error>(())
    });
    assert_eq!(outcome.await.unwrap_err().kind(), ErrorKind::Statement);
    assert_eq!(count_numbers(&cluster).await, 0);

    let outcome = pool.transaction(async |tx| {
        let copy = tx.copy_in::<_, Bytes>("COPY guarded FROM STDIN").await?;
        Ok::<_, Error>(std::pin::pin!(copy).finish().await?)
    });
    let error = outcome.await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::RAISE_EXCEPTION));
    assert_eq!(error.outcome(), Outcome::NotApplied);
    assert_eq!((pool.status().retries, pool.status().closed), (0, 0));
}

#[tokio::test]
async fn a_copy_in_its_own_read_only_is_not_repeated() {
    let cluster = cluster().await;
    let config = config("read_only_copy").acquire_timeout(Duration::from_secs(5));
    let pool = pool(&cluster.url(), config);
    let reads = pool.scope().read_only();
    let outcome = reads.transaction(async |tx| {
        tx.copy_in::<_, Bytes>("COPY numbers FROM STDIN").await?;
        Ok::<_, Error>(())
    });
    let error = outcome.await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::READ_ONLY_SQL_TRANSACTION));
    assert_eq!((pool.status().retries, pool.status().resets), (0, 0));
}

#[tokio::test]
async fn a_transaction_that_outlasts_a_limit_of_the_servers_is_rerun_once() {
    let cluster = cluster().await;
    let mut limits = vec![("idle_in_transaction_session_timeout", "25P03", "SELECT 1")];
    if version(&cluster).await >= 17 {
        limits.push(("transaction_timeout", "25P04", "SELECT 1"));
        limits.push(("transaction_timeout", "25P04", "SELECT pg_sleep(600)"));
    }
    for (limit, code, sql) in limits {
        let url = format!("{}?options=-c%20{limit}%3D500", cluster.url());
        let pool = pool(
            &url,
            config("time_limit").acquire_timeout(Duration::from_secs(10)),
        );
        let runs = AtomicUsize::new(0);
        let call = pool.transaction(async |tx| {
            runs.fetch_add(1, SeqCst);
            tx.batch_execute(&format!("{WRITE}; {sql}")).await?;
            eventually("the server ends it", || async { tx.client().is_closed() }).await;
            tx.batch_execute(WRITE).await
        });
        let error = call.await.unwrap_err();
        assert_eq!(
            (runs.into_inner(), error.outcome()),
            (2, Outcome::NotApplied)
        );
        assert_eq!(error.code().map(SqlState::code), Some(code));
        assert!(error.to_string().contains("transaction timeout"), "{error}");
    }
    assert_eq!(count_numbers(&cluster).await, 0);
}
