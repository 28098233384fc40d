//! refinery's migrations, into the schema that a scope names.

use std::error::Error as _;
use std::pin::pin;

use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{Client, Error};
use refinery::{Migration, Target};
use testkit::eventually;

use crate::route::{Route, on_both_routes, runner};

on_both_routes!(
    migrations_follow_the_scopes_search_path,
    a_migration_survives_a_lost_reply,
    a_migration_cut_before_its_commit_is_not_applied,
);

const CREATE_SCHEMA: &str = "CREATE SCHEMA shop AUTHORIZATION app";
const HISTORY: &str =
    "SELECT array_agg(version ORDER BY version) FROM shop.refinery_schema_history";
/// The second migration makes it.
const HAS_POLICY: &str = "SELECT EXISTS (SELECT FROM pg_policies WHERE schemaname = 'shop')";

/// Returns the versions that refinery says it has applied.
async fn migrate(route: &Route, target: Target) -> Result<Vec<i32>, refinery::Error> {
    let db = route.pool.scope().set("search_path", "shop").exactly_once();
    let mut connection = db.get().await.unwrap();
    let client: &mut Client = &mut connection;
    // Grouped, the migrations and their history are one transaction.
    let runner = runner().set_grouped(true).set_target(target);
    let report = runner.run_async(client).await?;
    let applied = report.applied_migrations().iter();
    Ok(applied.map(Migration::version).collect())
}

async fn assert_migrated(route: &Route, versions: &[i32]) {
    assert_eq!(route.cluster.value::<Vec<i32>>(HISTORY).await, versions);
    let has_policy = route.cluster.value::<bool>(HAS_POLICY).await;
    assert_eq!(has_policy, versions.contains(&2));
}

async fn migrations_follow_the_scopes_search_path(route: &Route) {
    route.cluster.sql(CREATE_SCHEMA).await;
    assert_eq!(migrate(route, Target::Latest).await.unwrap(), [1, 2]);
    assert!(migrate(route, Target::Latest).await.unwrap().is_empty());
    assert_migrated(route, &[1, 2]).await;

    let client = route.pool.get().await.unwrap();
    let unscoped = client.query("TABLE notes", &[]).await.unwrap_err();
    assert_eq!(unscoped.code(), Some(&SqlState::UNDEFINED_TABLE));
}

async fn a_migration_survives_a_lost_reply(route: &Route) {
    route.cluster.sql(CREATE_SCHEMA).await;
    migrate(route, Target::Version(1)).await.unwrap();

    // refinery commits twice before it migrates. A lock holds it until those are past.
    let blocker = route.cluster.client().await;
    let lock = "BEGIN; LOCK shop.notes";
    blocker.batch_execute(lock).await.unwrap();
    let mut migrating = pin!(migrate(route, Target::Latest));
    let waits = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)";
    tokio::select! {
        early = &mut migrating => panic!("it did not wait: {early:?}"),
        () = eventually("the migration waits", || route.cluster.value(waits)) => {}
    }
    let released = async {
        blocker.batch_execute("COMMIT").await.unwrap();
        migrating.await
    };
    let applied = route.losing_the_commit_reply(released).await;
    assert_eq!(applied.unwrap(), [2]);
    assert_migrated(route, &[1, 2]).await;
}

async fn a_migration_cut_before_its_commit_is_not_applied(route: &Route) {
    route.cluster.sql(CREATE_SCHEMA).await;
    migrate(route, Target::Version(1)).await.unwrap();

    route.link.drop_reply_to(b"CREATE POLICY");
    let error = migrate(route, Target::Latest).await.unwrap_err();
    let cause = error.source().and_then(|it| it.downcast_ref::<Error>());
    let code = Some(&SqlState::T_R_SERIALIZATION_FAILURE);
    assert_eq!(cause.and_then(Error::code), code, "{error:?}");
    assert_migrated(route, &[1]).await;

    assert_eq!(migrate(route, Target::Latest).await.unwrap(), [2]);
    assert_migrated(route, &[1, 2]).await;
}
