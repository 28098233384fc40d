//! The commit table: making it, finding it, and the rights to it.

use futures_util::future::join_all;
use mendpool::postgres::Postgres;
use mendpool::{ErrorKind, Outcome, Pool};

use super::{COMMIT, insert};
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, as_app, ends, pool, pool_without_cleaning, within_polls};

on_both_routes![
    several_instances_may_create_it_at_once,
    a_table_of_format_1_is_used_as_it_is,
    a_missing_table_or_grant_names_its_cure_before_any_work,
    a_row_that_is_gone_or_fenced_costs_the_caller_nothing,
    callers_that_give_up_leave_no_rows_behind,
    its_name_is_a_setting_and_no_scope_changes_it,
    a_scopes_role_needs_no_grant_and_runs_its_deferred_triggers,
    a_role_changes_nothing_of_the_order_of_deferred_triggers,
    the_work_may_change_its_role_its_access_and_its_statements,
    a_scope_that_does_not_wait_for_the_standby_settles_without_it,
];

const FORMAT_1: &str = include_str!("../../fixtures/commit-table-1.sql");

async fn several_instances_may_create_it_at_once(route: &Route) {
    let pools = [(); 6].map(|()| route.pool(1));
    for _ in 0..5 {
        route.cluster.sql("DROP TABLE mendpool_commits").await;
        for created in join_all(pools.iter().map(Pool::create_commit_table)).await {
            created.unwrap();
        }
    }
    pools[0]
        .scope()
        .exactly_once()
        .execute(INSERT, &[&1_i64])
        .await
        .unwrap();
}

async fn a_table_of_format_1_is_used_as_it_is(route: &Route) {
    route
        .cluster
        .sql(&format!("DROP TABLE mendpool_commits; {FORMAT_1}"))
        .await;
    let pool = route.pool(1);
    assert!(FORMAT_1.contains(&pool.commit_table_sql()));
    pool.create_commit_table().await.unwrap();
    let db = pool.scope().exactly_once();
    let (result, runs) = insert(&db, 1, async || route.link.drop_reply_to(COMMIT)).await;
    assert_eq!((result.unwrap(), runs), (1, 1));
    let attempts = "SELECT array_agg(attempt ORDER BY attempt) FROM mendpool_commits";
    assert_eq!(route.cluster.value::<Vec<i64>>(attempts).await, [1, 7, 41]);
}

async fn a_missing_table_or_grant_names_its_cure_before_any_work(route: &Route) {
    route
        .cluster
        .sql("CREATE ROLE app LOGIN; GRANT ALL ON numbers TO app")
        .await;
    let url = as_app(route.link.url());
    let pool = pool(&url, route.config().max_size(1));
    let db = pool.scope().exactly_once();
    let assert_cure = async |cure| {
        let (result, runs) = insert(&db, 1, async || ()).await;
        let error = result.unwrap_err();
        assert!(error.to_string().contains(cure), "{error}");
        assert_eq!((error.outcome(), runs), (Outcome::NotApplied, 0));
    };
    for lacking in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
        let grants = format!(
            "GRANT ALL ON mendpool_commits TO app; REVOKE {lacking} ON mendpool_commits FROM app"
        );
        route.cluster.sql(&grants).await;
        assert_cure("GRANT SELECT, INSERT, UPDATE, DELETE ON mendpool_commits").await;
    }
    pool.create_commit_table().await.unwrap();
    route.cluster.sql("DROP TABLE mendpool_commits").await;
    assert_cure("create_commit_table()").await;
    assert_eq!(pool.status().opened, 1);
}

async fn a_row_that_is_gone_or_fenced_costs_the_caller_nothing(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    db.execute(INSERT, &[&0_i64]).await.unwrap();
    for (n, change) in [
        (1_i64, "DELETE FROM mendpool_commits"),
        (2, "UPDATE mendpool_commits SET fenced = true"),
    ] {
        route.cluster.sql(change).await;
        db.execute(INSERT, &[&n]).await.unwrap();
    }
    route.cluster.sql("DROP TABLE mendpool_commits").await;
    let error = db.execute(INSERT, &[&3_i64]).await.unwrap_err();
    assert!(
        error.to_string().contains("create_commit_table()"),
        "{error}"
    );
    assert_eq!(route.numbers().await, [0, 1, 2]);
}

async fn callers_that_give_up_leave_no_rows_behind(route: &Route) {
    let db = route.pool(1).scope().exactly_once();
    // They give up at every await: in a registration, in the work and in the commit.
    for polls in (1..=12).cycle().take(120) {
        let _ = ends(within_polls(polls, db.execute(INSERT, &[&1_i64]))).await;
    }
    db.execute(INSERT, &[&1_i64]).await.unwrap();
    let count = "SELECT count(*) FROM mendpool_commits";
    assert_eq!(route.cluster.value::<i64>(count).await, 1);
}

async fn its_name_is_a_setting_and_no_scope_changes_it(route: &Route) {
    route.cluster.sql("CREATE SCHEMA \"Odd \"\"one\"; CREATE SCHEMA tenant; CREATE TABLE tenant.numbers (n int8)").await;
    let postgres = || Postgres::new(&route.link.url()).unwrap();
    let named = postgres().commit_table("Odd \"one", "a.b'; --").unwrap();
    let named = Pool::with_backend(named, route.config()).unwrap();
    named.create_commit_table().await.unwrap();
    for (pool, table) in [
        (named, "\"Odd \"\"one\".\"a.b'; --\""),
        (route.pool(1), "mendpool_commits"),
    ] {
        let db = pool.scope().exactly_once().set("search_path", "tenant");
        let (result, _) = insert(&db, 1, async || route.link.drop_reply_to(COMMIT)).await;
        result.unwrap();
        assert_eq!(
            route
                .cluster
                .value::<i64>(&format!("SELECT attempt FROM {table}"))
                .await,
            1
        );
    }
    for bad in ["", "nul\0", &"x".repeat(64)] {
        assert_eq!(
            postgres().commit_table("public", bad).unwrap_err().kind(),
            ErrorKind::Config
        );
    }
}

async fn a_scopes_role_needs_no_grant_and_runs_its_deferred_triggers(route: &Route) {
    let schema = "CREATE ROLE tenant; CREATE TABLE fired (who text); GRANT ALL ON numbers, fired TO tenant; \
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS \
        $$BEGIN INSERT INTO fired SELECT current_user WHERE 1 / NEW.n >= 0; RETURN NULL; END$$; \
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON numbers INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION f()";
    route.cluster.sql(schema).await;
    let pool = route.pool(1);
    for setting in ["role", "session_authorization"] {
        let db = pool.scope().exactly_once().set(setting, "tenant");
        db.execute(INSERT, &[&1_i64]).await.unwrap();
        insert(&db, 2, async || route.link.drop_reply_to(COMMIT))
            .await
            .0
            .unwrap();
        let refused = db.execute(INSERT, &[&0_i64]).await.unwrap_err();
        assert_eq!(refused.as_db_error().unwrap().message(), "division by zero");
        assert_eq!(refused.outcome(), Outcome::NotApplied);
    }
    assert_eq!(
        route
            .cluster
            .value::<Vec<String>>("SELECT array_agg(who) FROM fired")
            .await,
        ["tenant"; 4]
    );
    assert_eq!(route.numbers().await, [1, 1, 2, 2]);
}

async fn a_role_changes_nothing_of_the_order_of_deferred_triggers(route: &Route) {
    let schema = "CREATE ROLE tenant; CREATE TABLE entries (n int8); GRANT ALL ON numbers, entries TO tenant; \
        CREATE FUNCTION post() RETURNS trigger LANGUAGE plpgsql AS \
        $$BEGIN INSERT INTO entries VALUES (NEW.n); INSERT INTO entries VALUES (-NEW.n); RETURN NULL; END$$; \
        CREATE FUNCTION balance() RETURNS trigger LANGUAGE plpgsql AS \
        $$BEGIN ASSERT sum(n) = 0 FROM entries; RETURN NULL; END$$; \
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON numbers INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION post(); \
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON entries INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION balance()";
    route.cluster.sql(schema).await;
    let db = route.pool(1).scope().exactly_once().set("role", "tenant");
    db.execute(INSERT, &[&1_i64]).await.unwrap();
    assert_eq!(route.numbers().await, [1]);
}

async fn the_work_may_change_its_role_its_access_and_its_statements(route: &Route) {
    route.cluster.sql("CREATE ROLE tenant").await;
    let db = route.pool(1).scope().exactly_once().max_attempts(1);
    for sql in [
        "SET LOCAL ROLE tenant",
        "SET TRANSACTION READ ONLY",
        "DEALLOCATE ALL",
    ] {
        let batch = format!("INSERT INTO numbers VALUES (1); {sql}");
        ends(db.batch_execute(&batch)).await.expect(sql);
    }
    // Without a mark, the row's number proves nothing.
    route.link.drop_reply_to(b"COMMIT\0");
    let unmarked = db.batch_execute("INSERT INTO numbers VALUES (2); SET TRANSACTION READ ONLY");
    assert_eq!(unmarked.await.unwrap_err().outcome(), Outcome::Unknown);
    assert_eq!(route.numbers().await, [1, 1, 1, 2]);
}

#[tokio::test]
async fn an_old_snapshot_does_not_make_each_mark_dearer() {
    const BLOCKS: &str = "SELECT heap_blks_hit + heap_blks_read FROM pg_statio_user_tables \
        WHERE relname = 'mendpool_commits'";
    const WRITES: i64 = 1500;
    let route = Route::direct("old_snapshot").await;
    let backup = route.cluster.client().await;
    let snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1";
    backup.batch_execute(snapshot).await.unwrap();
    let pool = pool_without_cleaning(&route.cluster.url(), route.config().max_size(1));
    let db = pool.scope().exactly_once();
    for n in 0..WRITES {
        db.execute(INSERT, &[&n]).await.unwrap();
    }
    // A backend reports its counts as it ends.
    pool.close().await;
    let blocks = async || route.cluster.value::<i64>(BLOCKS).await;
    testkit::eventually("the counts are in", || async { blocks().await > WRITES }).await;
    assert!(blocks().await < 5 * WRITES, "{}", blocks().await);
    let rows = "SELECT count(*) FROM mendpool_commits";
    assert_eq!(route.cluster.value::<i64>(rows).await, 1);
}

async fn a_scope_that_does_not_wait_for_the_standby_settles_without_it(route: &Route) {
    route
        .cluster
        .sync_standby()
        .await
        .stop(testkit::Shutdown::Fast)
        .await;
    let db = route
        .pool(1)
        .scope()
        .exactly_once()
        .set("synchronous_commit", "local");
    let (result, runs) = insert(&db, 1, async || route.link.drop_reply_to(COMMIT)).await;
    assert_eq!((result.unwrap(), runs), (1, 1));
}
