//! In transaction mode a backend is shared with other apps, and nothing can be cleaned.

use mendpool::postgres::Executor;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{ErrorKind, Outcome, Postgres};
use testkit::{Cluster, PgBouncer};

use crate::cleaning::{LEFTOVERS, SCHEMA, Way};
use crate::sessions::{hooked, single, text};
use crate::support::{cluster, config, count_numbers, pool};

/// Every client gets the same backend.
async fn one_backend() -> (PgBouncer, Cluster) {
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    (
        PgBouncer::start(&cluster, "default_pool_size = 1").await,
        cluster,
    )
}

fn assert_names_the_cure(error: &mendpool::Error) {
    assert_eq!(
        error.code(),
        Some(&SqlState::FEATURE_NOT_SUPPORTED),
        "{error}"
    );
    assert_eq!(error.outcome(), Outcome::NotApplied, "{error}");
    for cure in ["SET LOCAL", "ALTER ROLE", "Pooler::Session", "Pooler::None"] {
        assert!(error.to_string().contains(cure), "{error}");
    }
}

#[tokio::test]
async fn a_hook_that_sets_a_role_fails_the_login_and_no_other_app_gets_it() {
    let (bouncer, _cluster) = one_backend().await;
    let limited = single(
        hooked(&bouncer.url(), "SET ROLE guest"),
        config("shared_hook"),
    );
    let error = limited.get().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LoginRefused);
    assert_names_the_cure(&error);

    let other_app = pool(&bouncer.url(), config("other_app"));
    assert_eq!(
        text(&other_app.get().await.unwrap(), "current_user").await,
        "postgres"
    );
}

#[tokio::test]
async fn a_callers_session_state_is_refused_and_harms_no_connection() {
    let (bouncer, _cluster) = one_backend().await;
    let pool = pool(&bouncer.url(), config("shared_state").max_size(1));
    let let_through = ["RESET", "application_name", "become"];
    for (deed, expression, _) in LEFTOVERS {
        if let_through.iter().any(|word| deed.contains(word)) {
            continue;
        }
        let before = text(&pool.get().await.unwrap(), expression).await;
        for way in Way::ALL {
            assert_names_the_cure(&way.run(&pool, deed).await.unwrap_err());
        }
        assert_eq!(text(&pool.get().await.unwrap(), expression).await, before);
    }
    assert_eq!((pool.status().opened, pool.status().retries), (1, 0));
}

#[tokio::test]
async fn a_refusal_fails_its_batch_and_its_transaction_like_any_error() {
    let (bouncer, cluster) = one_backend().await;
    let pool = pool(&bouncer.url(), config("shared_refusal").max_size(1));
    let batch = "INSERT INTO numbers VALUES (1); DO $$BEGIN END$$; COMMIT; SET ROLE guest";
    assert_names_the_cure(&pool.batch_execute(batch).await.unwrap_err());

    let db = pool.scope();
    let ignored = db.transaction(async |tx| {
        tx.execute("INSERT INTO numbers VALUES (2)", &[]).await?;
        let _ = tx.batch_execute("SET ROLE guest").await;
        tx.execute("INSERT INTO numbers VALUES (3)", &[]).await
    });
    assert_eq!(ignored.await.unwrap_err().outcome(), Outcome::NotApplied);
    assert_eq!(count_numbers(&cluster).await, 0);

    let local =
        "SET LOCAL ROLE guest; SELECT set_config('a.b', 'c', true), pg_advisory_xact_lock(1);
        CREATE TEMP TABLE t () ON COMMIT DROP";
    db.transaction(async |tx| tx.batch_execute(local).await)
        .await
        .unwrap();
}

#[tokio::test]
async fn settings_that_the_pooler_tracks_are_put_back() {
    let (bouncer, _cluster) = one_backend().await;
    let url = bouncer.url() + "?application_name=given";
    let pool = single(
        hooked(&url, "SET TIME ZONE 'Asia/Tokyo'"),
        config("tracked"),
    );
    let settings = "concat_ws(' ', current_setting('TimeZone'), current_setting('DateStyle'), \
        current_setting('application_name'))";
    let set_up = text(&pool.get().await.unwrap(), settings).await;
    assert!(set_up.starts_with("Asia/Tokyo"), "{set_up}");
    for deed in [
        "SET TIME ZONE 'Europe/Rome'",
        "SET DateStyle = German; SELECT set_config('application_name', 'x', false)",
        "RESET ALL",
    ] {
        let client = pool.get().await.unwrap();
        client.batch_execute(deed).await.unwrap();
        assert_ne!(text(&client, settings).await, set_up, "{deed}");
        drop(client);
        assert_eq!(
            text(&pool.get().await.unwrap(), settings).await,
            set_up,
            "{deed}"
        );
    }
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn with_cleaning_off_nothing_is_refused() {
    let (bouncer, _cluster) = one_backend().await;
    let postgres = Postgres::new(&bouncer.url())
        .unwrap()
        .clean_on_return(false);
    let pool = single(postgres, config("shared_uncleaned"));
    pool.batch_execute("SET ROLE guest").await.unwrap();
    assert_eq!(
        text(&pool.get().await.unwrap(), "current_user").await,
        "guest"
    );
}
