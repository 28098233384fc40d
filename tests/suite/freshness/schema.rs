//! Another process changes the type of a parameter, and the server raises no error.

use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, ErrorKind, Outcome, PgPool};

use super::{lull, migrate};
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, config, ends, pool, told};

on_both_routes![
    a_write_stores_the_time_that_a_fresh_one_would,
    a_lone_write_that_races_the_change_says_that_it_ran,
    a_borrowers_stale_write_stores_nothing,
    a_look_up_finds_the_row_that_a_fresh_one_would,
    a_read_that_has_written_is_not_run_again,
    a_write_that_waits_for_its_description_can_time_out,
    a_pipelined_read_shares_the_fate_of_the_first,
    varchar_may_become_text,
    a_failing_validation_leaves_the_driver_in_step,
    a_savepoint_does_not_hide_a_stale_statement,
];

const STAMP: &str = "INSERT INTO times VALUES ($1)";
const EPOCH: SystemTime = SystemTime::UNIX_EPOCH;
const FIND: &str = "SELECT FROM names WHERE name = $1";
const NAMES: &str = "CREATE EXTENSION IF NOT EXISTS citext; DROP TABLE IF EXISTS names;
    CREATE TABLE names AS SELECT 'Ann'::text AS name";
const TO_CITEXT: &str = "ALTER TABLE names ALTER name TYPE citext";

/// A pool that has cached [`STAMP`] for a column which has since been retyped.
async fn with_stale_stamp(route: &Route) -> PgPool {
    let times = "ALTER DATABASE postgres SET TimeZone = 'America/New_York';
        DROP TABLE IF EXISTS times; CREATE TABLE times (at timestamp)";
    route.cluster.sql(times).await;
    let pool = route.pool(1);
    pool.execute(STAMP, &[&EPOCH]).await.unwrap();
    let retype = "TRUNCATE times; ALTER TABLE times ALTER at TYPE timestamptz";
    migrate(&route.cluster, retype).await;
    pool
}

/// By how many hours each stored time is off.
async fn errors(route: &Route) -> Vec<i32> {
    let hours = "SELECT array(SELECT extract(epoch FROM at)::int / 3600 FROM times)";
    route.cluster.value(hours).await
}

async fn a_write_stores_the_time_that_a_fresh_one_would(route: &Route) {
    for tenant in [None, Some(1)] {
        let db = with_stale_stamp(route).await.scope();
        let db = tenant.into_iter().fold(db, |db, n| db.set("app.tenant", n));
        lull().await;
        db.execute(STAMP, &[&EPOCH]).await.unwrap();
        assert_eq!(errors(route).await, [0]);
    }

    let once = with_stale_stamp(route).await.scope().exactly_once();
    once.execute(STAMP, &[&EPOCH]).await.unwrap();
    assert_eq!(errors(route).await, [0]);

    let pool = with_stale_stamp(route).await;
    let pipelined = pool
        .transaction(async |tx| try_join_all((0..5).map(|_| tx.execute(STAMP, &[&EPOCH]))).await);
    pipelined.await.unwrap();
    assert_eq!(errors(route).await, [0; 5]);
    assert_eq!(pool.status().closed, 0);
}

#[tokio::test]
async fn a_pooler_that_answers_from_its_cache_hides_no_change() {
    let route = &Route::odyssey("cached_answers").await;
    a_write_stores_the_time_that_a_fresh_one_would(route).await;
    a_look_up_finds_the_row_that_a_fresh_one_would(route).await;
    varchar_may_become_text(route).await;
}

#[tokio::test]
async fn such_a_pooler_is_not_believed_about_a_new_statement() {
    let route = &Route::odyssey("cached_prepare").await;
    // The login has made one backend, which has kept the statement.
    let client = with_stale_stamp(route).await.get().await.unwrap();
    let error = client.execute(STAMP, &[&EPOCH]).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::FEATURE_NOT_SUPPORTED));
    client.execute(STAMP, &[&EPOCH]).await.unwrap();
    assert_eq!(errors(route).await, [0]);
}

async fn a_lone_write_that_races_the_change_says_that_it_ran(route: &Route) {
    let pool = with_stale_stamp(route).await;
    match pool.execute(STAMP, &[&EPOCH]).await {
        // On a slow machine it is no race.
        Ok(_) => assert_eq!(errors(route).await, [0]),
        Err(error) => {
            assert_eq!(error.outcome(), Outcome::Applied, "{error}");
            assert_eq!(errors(route).await, [5]);
        }
    }
    pool.execute(STAMP, &[&EPOCH]).await.unwrap();
    assert_eq!(errors(route).await[1..], [0]);
}

async fn a_borrowers_stale_write_stores_nothing(route: &Route) {
    for is_lone in [true, false] {
        let pool = with_stale_stamp(route).await;
        let client = pool.get().await.unwrap();
        let kept = client.prepare_cached(STAMP).await.unwrap();
        let error = if is_lone {
            lull().await;
            client.execute(&kept, &[&EPOCH]).await.unwrap_err()
        } else {
            let (_, written, committed) = tokio::join!(biased;
                client.batch_execute("BEGIN"),
                client.execute(&kept, &[&EPOCH]),
                client.batch_execute("COMMIT"),
            );
            committed.unwrap_err();
            written.unwrap_err()
        };
        assert_eq!(error.code(), Some(&SqlState::FEATURE_NOT_SUPPORTED));
        assert_eq!(Error::from(error).outcome(), Outcome::NotApplied);
        client.execute(&kept, &[&EPOCH]).await.unwrap_err();
        let fresh = client.prepare_cached(STAMP).await.unwrap();
        client.execute(&fresh, &[&EPOCH]).await.unwrap();
        assert_eq!(errors(route).await, [0]);
    }
}

async fn a_look_up_finds_the_row_that_a_fresh_one_would(route: &Route) {
    let plain = route.pool(4).scope();
    for db in [
        plain.clone(),
        plain.clone().set("app.tenant", 1),
        plain.clone().read_only(),
        plain.clone().shared(),
    ] {
        let found = async || {
            let calls = try_join_all((0..8).map(|_| db.query(FIND, &[&"ANN"])));
            Vec::from_iter(calls.await.unwrap().iter().map(Vec::len))
        };
        migrate(&route.cluster, NAMES).await;
        assert_eq!(found().await, [0; 8], "{db:?}");
        migrate(&route.cluster, TO_CITEXT).await;
        assert_eq!(found().await, [1; 8], "{db:?}");
    }
}

#[tokio::test]
async fn a_replica_is_asked_for_itself() {
    let primary = crate::support::cluster().await;
    primary.sql(NAMES).await;
    let standby = primary.standby().await;
    let writes = pool(&primary.url(), config("fresh_primary"));
    let replicas = pool(&standby.url(), config("fresh_replica"));
    let reads = writes.scope().replicas(&replicas);
    assert_eq!(reads.query(FIND, &[&"ANN"]).await.unwrap().len(), 0);
    // The primary's pool clears its own caches, and no others.
    writes.execute(TO_CITEXT, &[]).await.unwrap();
    standby.wait_for_replay(&primary).await;
    migrate(&primary, "").await;
    assert_eq!(reads.query(FIND, &[&"ANN"]).await.unwrap().len(), 1);
    assert_eq!(replicas.status().retries + writes.status().retries, 1);
}

async fn a_read_that_has_written_is_not_run_again(route: &Route) {
    const WRITES: &str = "SELECT store(), (SELECT count(*) FROM names WHERE name = $1)";
    let store = "CREATE FUNCTION store() RETURNS int8 LANGUAGE sql
        AS 'INSERT INTO numbers VALUES (1) RETURNING n'";
    route.cluster.sql(&format!("{NAMES}; {store}")).await;
    let pool = route.pool(1);
    pool.query(WRITES, &[&"ANN"]).await.unwrap();
    migrate(&route.cluster, TO_CITEXT).await;
    match pool.query_one(WRITES, &[&"ANN"]).await {
        // On a slow machine it is no race.
        Ok(row) => assert_eq!(row.get::<_, i64>(1), 1),
        Err(error) => assert_eq!(error.outcome(), Outcome::Applied),
    }
    assert_eq!(route.numbers().await, [1, 1]);

    // After a lull it waits for its description, like any write.
    pool.query(WRITES, &[&"ANN"]).await.unwrap();
    migrate(&route.cluster, "ALTER TABLE names ALTER name TYPE text").await;
    lull().await;
    let row = pool.query_one(WRITES, &[&"ANN"]).await.unwrap();
    assert_eq!((row.get(1), route.numbers().await.len()), (0_i64, 4));
}

async fn a_write_that_waits_for_its_description_can_time_out(route: &Route) {
    let pool = with_stale_stamp(route).await;
    let other = crate::support::pool(&route.cluster.url(), config("locker"));
    let locker = other.get().await.unwrap();
    locker.batch_execute("BEGIN; LOCK times").await.unwrap();
    lull().await;
    let impatient = pool.scope().set("lock_timeout", "20ms");
    let error = ends(impatient.execute(STAMP, &[&EPOCH])).await.unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::LOCK_NOT_AVAILABLE));
    assert_eq!(
        (error.outcome(), pool.status().closed),
        (Outcome::NotApplied, 0)
    );
    let hurried = pool.scope().timeout(Duration::from_millis(50));
    let timed_out = (ErrorKind::TimedOut, Outcome::NotApplied);
    assert_eq!(told(hurried.execute(STAMP, &[&EPOCH]).await), timed_out);
    drop(locker);
    pool.execute(STAMP, &[&EPOCH]).await.unwrap();
    assert_eq!(errors(route).await, [0]);
}

async fn a_savepoint_does_not_hide_a_stale_statement(route: &Route) {
    let pool = with_stale_stamp(route).await;
    let work = pool.transaction(async |tx| {
        let tried = tx.savepoint(async |tx| tx.execute(STAMP, &[&EPOCH]).await);
        Ok::<_, Error>(tried.await.is_ok())
    });
    assert!(work.await.unwrap());
    assert_eq!(errors(route).await, [0]);
}

#[tokio::test]
async fn a_statement_that_the_driver_refuses_to_send_heals_in_time() {
    const WIDE: &str = "INSERT INTO narrow VALUES ($1)";
    let cluster = crate::support::cluster().await;
    cluster.sql("CREATE TABLE narrow (n int4)").await;
    let pool = pool(&cluster.url(), config("unsent").max_size(1));
    let insert = async || {
        let client = pool.get().await.unwrap();
        let statement = client.prepare_cached(WIDE).await.unwrap();
        client.execute(&statement, &[&1_i64]).await.is_ok()
    };
    assert!(!insert().await);
    migrate(&cluster, "ALTER TABLE narrow ALTER n TYPE int8").await;
    for _ in 0..2 {
        // Nothing is outstanding as the clock jumps.
        let client = pool.get().await.unwrap();
        client.check_connection().await.unwrap();
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(30)).await;
        tokio::time::resume();
    }
    assert!(insert().await);
    assert_eq!(pool.status().opened, 1);
}

async fn a_pipelined_read_shares_the_fate_of_the_first(route: &Route) {
    route.cluster.sql(NAMES).await;
    let mut client = route.pool(1).get().await.unwrap();
    let find = client.prepare(FIND).await.unwrap();
    migrate(&route.cluster, TO_CITEXT).await;
    let tx = client.transaction().await.unwrap();
    let found = async || tx.query(&find, &[&"ANN"]).await;
    let (first, second) = tokio::join!(found(), found());
    assert!(first.is_err() && second.is_err());
}

async fn varchar_may_become_text(route: &Route) {
    const NOTE: &str = "INSERT INTO notes VALUES ($1)";
    route.cluster.sql("CREATE TABLE notes (a varchar(9))").await;
    let pool = route.pool(1);
    pool.execute(NOTE, &[&"short"]).await.unwrap();
    migrate(&route.cluster, "ALTER TABLE notes ALTER a TYPE text").await;
    pool.execute(NOTE, &[&"a longer one"]).await.unwrap();
}

async fn a_failing_validation_leaves_the_driver_in_step(route: &Route) {
    let client = route.pool(1).get().await.unwrap();
    let insert = client.prepare(INSERT).await.unwrap();
    let write = async |n: i64| client.execute(&insert, &[&n]).await;
    migrate(&route.cluster, "ALTER TABLE numbers RENAME TO gone").await;
    // It goes in front of the run, and then in a request of its own.
    for _ in 0..2 {
        let (first, batch, second, row) = tokio::join!(biased;
            write(1),
            client.batch_execute("SELECT 7"),
            write(2),
            client.query_one("SELECT 8", &[]),
        );
        assert!(first.is_err() && batch.is_ok() && second.is_err());
        assert_eq!(row.unwrap().get::<_, i32>(0), 8);
        lull().await;
    }
    migrate(&route.cluster, "ALTER TABLE gone RENAME TO numbers").await;
    write(3).await.unwrap();
    assert_eq!(route.numbers().await, [3]);
}
