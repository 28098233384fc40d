//! diesel-async's connection heals like the pool's own.

mod freshness;
mod outcomes;
mod scopes;

use std::io::Write;
use std::task::Poll;
use std::time::Duration;

use diesel::dsl::sql;
use diesel::pg::Pg;
use diesel::prelude::{ExpressionMethods, QueryDsl, QueryResult};
use diesel::result::{DatabaseErrorKind, Error as DieselError};
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_query;
use diesel::sql_types::Text;
use diesel_async::{
    AsyncConnection, AsyncMigrationHarness, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
};
use diesel_migrations::{FileBasedMigrations, MigrationHarness};
use mendpool::postgres::{Diesel, DieselPool};
use mendpool::tokio_postgres::NoTls;
use mendpool::{ErrorKind, Outcome, PoolConfig, Postgres};
use testkit::{Cluster, Proxy, Shutdown};

use crate::cleaning::hooks::with_parameters;
use crate::cleaning::{HOOK, LEFTOVERS, SCHEMA};
use crate::route::{Route, on_both_routes};
use crate::sessions::{SLEEP, hooked, sleeps};
use crate::support::{
    NEEDLE, cluster, config, drop_at, ends, told, waiting_in, warm, within_polls,
};

diesel::table! {
    numbers (n) { n -> BigInt }
}

diesel::table! {
    names (name) { name -> Text }
}

on_both_routes!(
    a_leaked_transaction_is_rolled_back,
    a_transaction_dropped_at_any_point_leaves_a_clean_connection,
    a_dropped_query_is_cancelled,
    run_repeats_only_what_took_no_effect,
    a_migration_by_someone_else_costs_run_no_error,
);

fn pool(url: &str, config: PoolConfig) -> DieselPool {
    let backend = Diesel::new(Postgres::new(url).unwrap()).unwrap();
    DieselPool::with_backend(backend, config).unwrap()
}

fn pool_of_one(route: &Route) -> DieselPool {
    pool(&route.link.url(), route.config().max_size(1))
}

async fn insert(connection: &mut AsyncPgConnection, n: i64) -> QueryResult<usize> {
    let insert = diesel::insert_into(numbers::table).values(numbers::n.eq(n));
    insert.execute(connection).await
}

async fn names(connection: &mut AsyncPgConnection) -> QueryResult<Vec<String>> {
    names::table.select(names::name).load(connection).await
}

#[tokio::test]
async fn a_restart_resets_the_pool_and_costs_no_error() {
    let route = Route::direct("diesel_restart").await;
    let pool = pool(&route.cluster.url(), route.config());
    warm(&pool, 4).await;
    assert_eq!(pool.status().available, 4);
    for (n, shutdown) in [(1, Shutdown::Fast), (2, Shutdown::Immediate)] {
        route.cluster.stop(shutdown).await;
        let write = async { insert(&mut pool.get().await.unwrap(), n).await };
        let (written, ()) = tokio::join!(write, route.cluster.start_again());
        assert_eq!(written, Ok(1));
    }
    assert!(pool.status().resets >= 1);
    assert_eq!(route.numbers().await, [1, 2]);
    pool.close().await;
    route.cluster.wait_for_backends(0).await;
}

#[tokio::test]
async fn a_demoted_primary_is_left_with_its_sessions_open() {
    let old = cluster().await;
    let new = old.standby().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("diesel_demoted"));
    warm(&pool, 4).await;
    assert_eq!(pool.status().available, 4);
    let mut borrowed = pool.get().await.unwrap();
    new.promote().await;
    address.point_to(new.addr());
    old.set("default_transaction_read_only", "on").await;

    let refused = insert(&mut borrowed, 1).await;
    let kind = DatabaseErrorKind::ReadOnlyTransaction;
    assert!(matches!(refused, Err(DieselError::DatabaseError(it, _)) if it == kind));
    let written = pool.run("insert", async |connection| insert(connection, 2).await);
    assert_eq!(written.await.unwrap(), 1);
    drop(borrowed);
    old.wait_for_backends(0).await;
    assert_eq!(pool.status().resets, 1);
    let stored = "SELECT ARRAY(TABLE numbers)";
    assert_eq!(new.value::<Vec<i64>>(stored).await, [2]);
}

#[tokio::test]
async fn a_write_in_a_read_only_transaction_resets_nothing() {
    let route = Route::direct("diesel_own_read_only").await;
    let pool = pool_of_one(&route);
    let refused = pool.run("insert", async |connection| {
        let mut read_only = connection.build_transaction().read_only();
        read_only.run(async |tx| insert(tx, 1).await).await
    });
    let told = told(refused.await);
    assert_eq!(told, (ErrorKind::Statement, Outcome::NotApplied));
    assert_eq!((pool.status().resets, pool.status().retries), (0, 0));
}

async fn a_leaked_transaction_is_rolled_back(route: &Route) {
    let pool = pool_of_one(route);
    for (n, leak) in [(1, "BEGIN"), (2, "BEGIN; SELECT 1/0")] {
        let mut connection = pool.get().await.unwrap();
        let _ = connection.batch_execute(leak).await;
        let _ = insert(&mut connection, -n).await;
        drop(connection);
        insert(&mut pool.get().await.unwrap(), n).await.unwrap();
    }
    assert_eq!(route.numbers().await, [1, 2]);
    assert_eq!(pool.status().opened, 1);
}

async fn a_transaction_dropped_at_any_point_leaves_a_clean_connection(route: &Route) {
    let mut expected = Vec::new();
    for is_exercised in [true, false] {
        let config = route.config().exercise_on_return(is_exercised);
        let pool = pool(&route.link.url(), config.max_size(1));
        for polls in 1.. {
            let mut connection = pool.get().await.unwrap();
            let dropped = connection.transaction(async |tx| insert(tx, -1).await);
            let ended = within_polls(polls, dropped).await;
            // With its reply read, a COMMIT leaves the pool nothing to tidy. Diesel still misses it.
            connection.batch_execute("").await.unwrap();
            drop(connection);

            let n = expected.len() as i64;
            let mut connection = pool.get().await.unwrap();
            let next = connection.transaction(async |tx| insert(tx, n).await);
            assert_eq!(next.await, Ok(1), "after {polls} polls");
            expected.push(n);
            if ended == Poll::Ready(Ok(1)) {
                break;
            }
        }
    }
    let mut stored = route.numbers().await;
    stored.retain(|&n| n >= 0);
    assert_eq!(stored, expected);
}

async fn a_dropped_query_is_cancelled(route: &Route) {
    let pool = pool_of_one(route);
    let mut connection = pool.get().await.unwrap();
    let slow = sql_query("INSERT INTO numbers SELECT -1 FROM pg_sleep(600)");
    let sleeps = waiting_in(&route.cluster, "PgSleep", 1);
    drop_at(slow.execute(&mut connection), sleeps).await;
    drop(connection);
    let next = async { insert(&mut pool.get().await.unwrap(), 1).await };
    assert_eq!(ends(next).await, Ok(1));
    waiting_in(&route.cluster, "PgSleep", 0).await;
    assert_eq!(route.numbers().await, [1]);
}

#[tokio::test]
async fn a_cancel_handle_reaches_the_server() {
    let route = Route::direct("diesel_cancel").await;
    let pool = pool_of_one(&route);
    let mut connection = pool.get().await.unwrap();
    let handle = connection.cancel_handle();
    let cancel = async {
        waiting_in(&route.cluster, "PgSleep", 1).await;
        handle.cancel().await.unwrap();
    };
    let slow = connection.batch_execute("SELECT pg_sleep(600)");
    assert!(ends(async { tokio::join!(slow, cancel) }).await.0.is_err());
}

async fn run_repeats_only_what_took_no_effect(route: &Route) {
    let pool = pool_of_one(route);
    let in_transaction = tokio::spawn({
        let (pool, link) = (pool.clone(), &route.link);
        link.drop_reply_to(&NEEDLE.to_be_bytes());
        async move {
            let work = async |tx: &mut AsyncPgConnection| insert(tx, NEEDLE).await;
            (pool.run("insert", async |it| (**it).transaction(work).await)).await
        }
    });
    assert_eq!(in_transaction.await.unwrap().unwrap(), 1);
    assert_eq!(route.numbers().await, [NEEDLE]);

    route.link.drop_reply_to(&NEEDLE.to_be_bytes());
    let alone = pool.run("insert", async |it| insert(it, NEEDLE).await);
    let told = told(alone.await);
    assert_eq!(told, (ErrorKind::OutcomeUnknown, Outcome::Unknown));
    assert_eq!(route.numbers().await, [NEEDLE, NEEDLE]);
    assert_eq!(pool.status().retries, 1);
}

const CREATE_NAMES: &str = "CREATE TABLE names (name varchar(5)); INSERT INTO names VALUES ('Ada')";
const RETYPE_NAMES: &str = "ALTER TABLE names ALTER name TYPE text";

async fn a_migration_by_someone_else_costs_run_no_error(route: &Route) {
    route.cluster.sql(CREATE_NAMES).await;
    let pool = pool_of_one(route);
    // A pooler's server parses it afresh, so it has run by the time that the change shows.
    let read = async || match route.is_pooled() {
        true => {
            pool.idempotent()
                .run("names", async |it| names(it).await)
                .await
        }
        false => pool.run("names", async |it| names(it).await).await,
    };
    assert_eq!(read().await.unwrap(), ["Ada"]);
    route.cluster.sql(RETYPE_NAMES).await;
    assert_eq!(read().await.unwrap(), ["Ada"]);
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn diesels_own_migration_clears_the_statements_of_every_connection() {
    let cluster = cluster().await;
    cluster.sql(CREATE_NAMES).await;
    let pool = pool(&cluster.url(), config("diesel_migration"));
    let (mut reader, migrator) = tokio::try_join!(pool.get(), pool.get()).unwrap();
    assert_eq!(names(&mut reader).await.unwrap(), ["Ada"]);

    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("1_retype")).unwrap();
    std::fs::write(folder.path().join("1_retype/up.sql"), RETYPE_NAMES).unwrap();
    let migrations = FileBasedMigrations::from_path(&folder).unwrap();
    let mut harness = AsyncMigrationHarness::new(migrator);
    assert_eq!(harness.run_pending_migrations(migrations).unwrap().len(), 1);

    assert_eq!(names(&mut reader).await.unwrap(), ["Ada"]);
    assert_eq!(pool.status().opened, 2);
}

#[derive(Clone, Debug, diesel::sql_types::SqlType, diesel::query_builder::QueryId)]
#[diesel(postgres_type(name = "mood"))]
struct Mood;

impl ToSql<Mood, Pg> for Mood {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        out.write_all(b"calm")?;
        Ok(IsNull::No)
    }
}

#[tokio::test]
async fn a_connection_that_knows_a_dropped_type_is_replaced() {
    const CREATE: &str = "DROP TYPE IF EXISTS mood; CREATE TYPE mood AS ENUM ('calm')";
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("diesel_type").max_size(1));
    let uses_mood = async || {
        let query = sql_query("SELECT $1::text").bind::<Mood, _>(Mood);
        query.execute(&mut pool.get().await.unwrap()).await
    };
    cluster.sql(CREATE).await;
    assert_eq!(uses_mood().await, Ok(1));
    cluster.sql(CREATE).await;
    assert!(uses_mood().await.is_err());
    assert_eq!(uses_mood().await, Ok(1));
}

#[tokio::test]
async fn each_borrower_finds_the_session_as_the_hook_and_diesel_left_it() {
    let cluster = Cluster::builder()
        .setting("timezone", "Asia/Tokyo")
        .start()
        .await;
    cluster.sql(SCHEMA).await;
    let postgres = hooked(&(cluster.url() + "?application_name=given"), HOOK);
    let backend = Diesel::new(postgres).unwrap();
    let pool = DieselPool::with_backend(backend, config("diesel_hook").max_size(1)).unwrap();
    let zone = (
        "SET TIME ZONE 'Europe/Rome'",
        "current_setting('TimeZone')",
        "UTC",
    );
    for (deed, expression, when_clean) in [zone].into_iter().chain(LEFTOVERS) {
        assert!(pool.status().opened <= 1, "{deed}");
        pool.get().await.unwrap().batch_execute(deed).await.unwrap();
        let seen = diesel::select(sql::<Text>(&format!("({expression})::text")));
        let seen = seen
            .get_result::<String>(&mut pool.get().await.unwrap())
            .await;
        assert_eq!(seen.unwrap(), when_clean, "{deed}");
    }
}

#[tokio::test]
async fn a_hook_with_parameters_is_replayed() {
    let cluster = cluster().await;
    let backend = Diesel::new(with_parameters(&cluster.url())).unwrap();
    let pool = DieselPool::with_backend(backend, config("diesel_replay").max_size(1)).unwrap();
    for _ in 0..3 {
        let copy = diesel::select(sql::<Text>("current_setting('app.copy')"));
        let copy = copy
            .get_result::<String>(&mut pool.get().await.unwrap())
            .await;
        assert_eq!(copy.unwrap(), "s3cret{1}");
    }
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn diesels_cancel_token_cancels() {
    let cluster = cluster().await;
    let mut connection = pool(&cluster.url(), config("diesel_token"))
        .get()
        .await
        .unwrap();
    let token = connection.cancel_token();
    let (slept, ()) = tokio::join!(connection.batch_execute(SLEEP), async {
        sleeps(&cluster, 1).await;
        token.cancel_query(NoTls).await.unwrap();
    });
    assert!(
        slept
            .unwrap_err()
            .to_string()
            .contains("canceling statement")
    );
}

#[tokio::test]
async fn a_hook_may_make_the_session_read_only() {
    let cluster = cluster().await;
    let postgres = Postgres::new(&cluster.url()).unwrap().on_connect(|client| {
        let sql = "SET default_transaction_read_only = on";
        Box::pin(async { Ok(client.batch_execute(sql).await?) })
    });
    let config = config("diesel_reader").max_size(1);
    let pool = DieselPool::with_backend(Diesel::new(postgres).unwrap(), config).unwrap();
    for _ in 0..3 {
        let mut connection = pool.get().await.unwrap();
        connection.batch_execute("TABLE numbers").await.unwrap();
    }
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn the_apps_own_mistakes_cost_no_connection_and_leave_no_doubt() {
    let route = Route::direct("diesel_mistakes").await;
    let pool = pool_of_one(&route);
    for sql in [
        "INSERT INTO numbers VALUES ($1)",
        "INSERT INTO numbers VALUES (1) -- \0",
        "SELECT pg_temp.fails()",
    ] {
        let create = "CREATE OR REPLACE FUNCTION pg_temp.fails() RETURNS int LANGUAGE plpgsql \
            AS $$BEGIN RAISE internal_error; END$$";
        let mut connection = pool.get().await.unwrap();
        connection.batch_execute(create).await.unwrap();
        drop(connection);
        let failed = pool.run("mistake", async |it| sql_query(sql).execute(it).await);
        let told = told(failed.await);
        assert_eq!(told, (ErrorKind::Statement, Outcome::NotApplied), "{sql}");
    }
    drop(pool.get().await.unwrap());
    assert_eq!(pool.status().opened, 1);
}

#[tokio::test]
async fn a_pipelining_borrower_gets_no_stale_statement() {
    let cluster = cluster().await;
    cluster.sql(CREATE_NAMES).await;
    let config = config("diesel_pipelining").exercise_on_return(false);
    let config = config.check_after_idle(Duration::from_secs(600));
    let pool = pool(&cluster.url(), config);
    let mut migrator = pool.get().await.unwrap();
    let read = async || {
        let connection = pool.get().await.unwrap();
        let mut shared: &AsyncPgConnection = &connection;
        let names = names::table.select(names::name);
        names.load::<String>(&mut shared).await.unwrap()
    };
    assert_eq!(read().await, ["Ada"]);
    migrator.batch_execute(RETYPE_NAMES).await.unwrap();
    assert_eq!(read().await, ["Ada"]);
}
