//! When `run` repeats its closure.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::TryStreamExt;
use mendpool::postgres::Scope;
use mendpool::{Error, Outcome, PgConnection, PgPool, tokio_postgres};

use crate::route::{Route, on_both_routes};
use crate::settling::COMMIT;
use crate::support::{INSERT, NEEDLE, ends};

on_both_routes![
    it_is_repeated_while_nothing_was_committed,
    it_is_not_repeated_after_a_commit,
    the_apps_own_error_comes_back,
    a_settled_commit_is_not_repeated,
    a_transaction_left_open_is_an_error,
    a_lone_statement_leaves_no_transaction_open,
];

const CONFLICT: &str = "DO $$BEGIN RAISE serialization_failure; END$$";

#[derive(Debug)]
enum AppError {
    Pool(Error),
    Driver(tokio_postgres::Error),
    SoldOut,
}

impl From<Error> for AppError {
    fn from(error: Error) -> Self {
        Self::Pool(error)
    }
}

impl From<tokio_postgres::Error> for AppError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Driver(error)
    }
}

/// Runs `first`, and then a transaction whose first run is cut or meets a conflict.
async fn fail_once(
    route: &Route,
    db: &Scope,
    first: &str,
    is_cut: bool,
) -> (Result<(), AppError>, usize) {
    let runs = AtomicUsize::new(0);
    let work = db.run(async |client: &mut PgConnection| {
        client.query(first, &[]).await?;
        let tx = client.transaction().await?;
        match (runs.fetch_add(1, SeqCst), is_cut) {
            (0, true) => route.link.drop_reply_to(&NEEDLE.to_be_bytes()),
            (0, false) => tx.batch_execute(CONFLICT).await?,
            _ => {}
        }
        tx.execute(INSERT, &[&NEEDLE]).await?;
        Ok(tx.commit().await?)
    });
    (ends(work).await, runs.into_inner())
}

fn scopes(pool: &PgPool) -> [Scope; 3] {
    let plain = pool.scope();
    [
        plain.clone().set("app.tenant", 1),
        plain.clone().exactly_once(),
        plain,
    ]
}

async fn it_is_repeated_while_nothing_was_committed(route: &Route) {
    for db in scopes(&route.pool(1)) {
        for (first, is_cut) in [
            ("TABLE numbers", true),
            ("SELECT abs(1)", true),
            ("SET TIME ZONE 'UTC'", false),
        ] {
            let (result, runs) = fail_once(route, &db, first, is_cut).await;
            assert_eq!((result.unwrap(), runs), ((), 2), "{db:?}");
        }
    }
    assert_eq!(route.numbers().await, [NEEDLE; 9]);
}

async fn it_is_not_repeated_after_a_commit(route: &Route) {
    let add = "CREATE FUNCTION add() RETURNS void LANGUAGE sql AS 'INSERT INTO numbers VALUES (1)'";
    route.cluster.sql(add).await;
    for db in scopes(&route.pool(1)) {
        for (first, is_cut) in [
            ("SELECT add()", true),
            ("INSERT INTO numbers VALUES (1)", false),
        ] {
            let (Err(AppError::Pool(error)), 1) = fail_once(route, &db, first, is_cut).await else {
                panic!("{db:?} does not say so");
            };
            assert!(
                error.to_string().contains("has committed a part"),
                "{error}"
            );
            assert_eq!(error.outcome(), Outcome::Unknown);
        }
    }
    assert_eq!(route.numbers().await, [1; 6]);
}

async fn the_apps_own_error_comes_back(route: &Route) {
    for db in scopes(&route.pool(1)) {
        let sold_out = db.run(async |client| {
            client.execute(INSERT, &[&1_i64]).await?;
            Err::<(), _>(AppError::SoldOut)
        });
        assert!(matches!(sold_out.await, Err(AppError::SoldOut)));
        let bad = db.run(async |client| Ok(client.batch_execute("SELECT 1 / 0").await?));
        assert!(matches!(bad.await, Err(AppError::Driver(error)) if error.code().is_some()));

        // The pool's type speaks of the whole closure.
        for (first, outcome) in [
            ("TABLE numbers", Outcome::NotApplied),
            ("DELETE FROM numbers", Outcome::Unknown),
        ] {
            let failed = db.run(async |client| {
                client.execute(first, &[]).await?;
                Ok::<_, Error>(client.batch_execute("SELECT 1 / 0").await?)
            });
            assert_eq!(failed.await.unwrap_err().outcome(), outcome, "{db:?}");
        }
    }
}

async fn a_settled_commit_is_not_repeated(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    route.link.drop_reply_to(COMMIT);
    let twice = db.run(async |client| {
        client.execute(INSERT, &[&1_i64]).await?;
        Ok::<_, Error>(client.execute(INSERT, &[&2_i64]).await?)
    });
    let error = ends(twice).await.unwrap_err();
    assert!(
        error.to_string().contains("has committed a part"),
        "{error}"
    );
    assert_eq!(route.numbers().await, [1]);
}

async fn a_transaction_left_open_is_an_error(route: &Route) {
    for db in scopes(&route.pool(1)) {
        let open = db.run(async |client| {
            client.batch_execute("BEGIN").await?;
            Ok::<_, Error>(client.execute(INSERT, &[&1_i64]).await?)
        });
        assert_eq!(open.await.unwrap_err().outcome(), Outcome::NotApplied);
    }
    assert!(route.numbers().await.is_empty());
}

async fn a_lone_statement_leaves_no_transaction_open(route: &Route) {
    let pool = route.pool(1);
    for db in scopes(&pool) {
        // The error arrives ahead of the status.
        let fail = async |client: &mut PgConnection| {
            Ok::<_, Error>(client.execute("UPDATE numbers SET n = 1 / 0", &[]).await?)
        };
        for _ in 0..50 {
            let handled = db.run(async |client| Ok::<_, Error>(fail(client).await.is_err()));
            assert!(handled.await.unwrap());
            db.run(fail).await.unwrap_err();
        }
        assert_eq!(pool.status().opened, 1);
    }
    // An unread stream may be cancelled, which costs its connection.
    for db in scopes(&pool) {
        let first_row = db.run(async |client| {
            let sql = "SELECT generate_series(1, 300000)";
            let mut rows = pin!(client.query_raw(sql, [0; 0]).await?);
            Ok::<_, Error>(rows.try_next().await?)
        });
        assert_eq!(ends(first_row).await.unwrap().unwrap().get::<_, i32>(0), 1);
    }
}
