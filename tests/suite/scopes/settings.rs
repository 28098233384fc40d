//! Settings that hold for one scope's calls.

use std::time::Duration;

use futures_util::future::join_all;
use mendpool::postgres::{Pooler, Postgres};
use mendpool::{Error, ErrorKind, Outcome, Pool};
use testkit::{Ledger, PgBouncer, Told, told_by};

use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, as_app, cluster, config, ends, pool};

on_both_routes![
    any_value_stays_a_value_and_no_other_call_sees_it,
    a_bad_setting_fails_the_call_and_is_named,
    each_schema_has_statements_of_its_own,
    a_literal_is_read_under_its_own_calls_settings,
    a_deadline_or_a_tenant_prepares_nothing_anew,
    a_write_that_is_cut_before_it_is_sent_is_repeated,
    a_migration_from_elsewhere_costs_no_error,
    each_tenant_sees_only_its_rows_through_timeouts_and_cuts,
];

const TWO_SCHEMAS: &str = "CREATE ROLE a SUPERUSER; CREATE SCHEMA a; CREATE TABLE a.t AS SELECT 1 AS v; \
    CREATE ROLE b SUPERUSER; CREATE SCHEMA b; CREATE TABLE b.t AS SELECT 'one' AS v, 2 AS more";

async fn any_value_stays_a_value_and_no_other_call_sees_it(route: &Route) {
    const LOOK: &str =
        "SELECT coalesce(current_setting('app.tenant', true), ''), current_user::text";
    route.cluster.sql("CREATE ROLE \"o'dd role\"").await;
    let pool = route.pool(1);
    for value in [
        "",
        "o'brien",
        "back\\slash\\",
        "'; RESET ALL; --",
        "$1 \"é\"\n",
    ] {
        let db = pool
            .scope()
            .set("app.tenant", "replaced")
            .set("role", "o'dd role")
            .set("App.Tenant", value);
        for db in [db.clone(), db.clone().read_only(), db.exactly_once()] {
            let inside = db
                .transaction(async |tx| tx.query_one(LOOK, &[]).await)
                .await;
            for row in [inside.unwrap(), db.query_one(LOOK, &[]).await.unwrap()] {
                assert_eq!((row.get(0), row.get(1)), (value, "o'dd role"));
            }
            let plain = pool.query_one(LOOK, &[]).await.unwrap();
            assert_eq!((plain.get(0), plain.get(1)), ("", "postgres"));
        }
    }
    let shown = format!("{:?}", pool.scope().set("app.token", "hunter2"));
    assert!(
        shown.contains("app.token") && !shown.contains("hunter2"),
        "{shown}"
    );
}

async fn a_bad_setting_fails_the_call_and_is_named(route: &Route) {
    let pool = route.pool(1);
    for (name, value) in [
        ("role", "nobody"),
        ("no_such", "1"),
        ("work_mem", "much"),
        ("app.x", "\0"),
    ] {
        let db = pool
            .scope()
            .set("app.before", 1)
            .set(name, value)
            .set("app.after", 1);
        for db in [db.clone(), db.clone().read_only(), db.exactly_once()] {
            for result in [
                db.execute(INSERT, &[&1_i64]).await,
                db.execute("SELECT 1", &[]).await,
                db.transaction(async |tx| tx.execute(INSERT, &[&1_i64]).await)
                    .await,
                db.transaction(async |_| Ok(0)).await,
            ] {
                let error = result.unwrap_err();
                assert!(
                    error
                        .to_string()
                        .starts_with(&format!("cannot set {name:?}")),
                    "{error}"
                );
                assert_eq!(
                    (error.kind(), error.outcome()),
                    (ErrorKind::Statement, Outcome::NotApplied)
                );
            }
        }
    }
    assert!(route.numbers().await.is_empty());
    assert_eq!((pool.status().opened, pool.status().retries), (1, 0));
}

/// The same text has other parameter types and other columns in each schema.
async fn assert_schemas_keep_apart(pool: &mendpool::PgPool) {
    const FIND: &str = "SELECT * FROM t WHERE v = $1";
    for setting in ["search_path", "role"] {
        let [a, b] = ["a", "b"].map(|name| pool.scope().set(setting, name));
        for _cold_then_warm in 0..2 {
            assert_eq!(a.query_one(FIND, &[&1]).await.unwrap().len(), 1);
            let read = b.clone().read_only().query_one(FIND, &[&"one"]).await;
            assert_eq!(read.unwrap().len(), 2);
            for (db, columns) in [(&a, 1), (&b, 2)] {
                let prepared =
                    db.transaction(async |tx| Ok::<_, Error>(tx.prepare_cached(FIND).await?));
                assert_eq!(prepared.await.unwrap().columns().len(), columns);
            }
            pool.query(FIND, &[&1]).await.unwrap_err();
        }
    }
    assert_eq!((pool.status().opened, pool.status().retries), (1, 0));
}

async fn each_schema_has_statements_of_its_own(route: &Route) {
    route.cluster.sql(TWO_SCHEMAS).await;
    assert_schemas_keep_apart(&route.pool(1)).await;
}

#[tokio::test]
async fn so_it_has_in_a_poolers_own_cache() {
    let cluster = cluster().await;
    cluster.sql(TWO_SCHEMAS).await;
    let bouncer = PgBouncer::start_1_24(&cluster, "default_pool_size = 1").await;
    let postgres = Postgres::new(&bouncer.url())
        .unwrap()
        .pooler(Pooler::Transaction);
    let postgres = postgres.pooler_supports_prepared_statements(true);
    let pool = Pool::with_backend(postgres, config("tracked_schemas").max_size(1)).unwrap();
    assert_schemas_keep_apart(&pool).await;
}

async fn a_literal_is_read_under_its_own_calls_settings(route: &Route) {
    const READ: &str = "SELECT extract(epoch FROM '01/02/1970'::timestamptz)::int8 / 3600";
    let pool = route.pool(1);
    let utc = pool.scope().set("TimeZone", "UTC");
    for (db, hours) in [
        (pool.scope().set("TimeZone", "Asia/Tokyo"), 15),
        (utc.clone(), 24),
        (utc.set("datestyle", "ISO, DMY"), 31 * 24),
        (pool.scope(), route.cluster.value::<i64>(READ).await),
    ] {
        assert_eq!(
            db.query_one(READ, &[]).await.unwrap().get::<_, i64>(0),
            hours
        );
    }
}

async fn a_deadline_or_a_tenant_prepares_nothing_anew(route: &Route) {
    let pool = route.pool(1);
    for n in 0..3 {
        let db = pool.scope().set("app.tenant", n).set("application_name", n);
        let db = db.set("Statement_Timeout", 60_000 + n);
        db.execute("SELECT 1", &[]).await.unwrap();
    }
    assert_eq!(pool.get().await.unwrap().statement_cache.size(), 1);
}

async fn a_write_that_is_cut_before_it_is_sent_is_repeated(route: &Route) {
    let db = route.pool(1).scope().set("app.tenant", 1);
    // It has to be prepared first.
    route.link.drop_reply_to(INSERT.as_bytes());
    db.execute(INSERT, &[&1_i64]).await.unwrap();

    let other = "INSERT INTO numbers VALUES ($1 + 1::int8)";
    route.link.hold_reply_to(other.as_bytes());
    let db = db.timeout(Duration::from_millis(700));
    let error = db.execute(other, &[&1_i64]).await.unwrap_err();
    assert_eq!(error.outcome(), Outcome::NotApplied);
    assert_eq!(route.numbers().await, [1]);
}

async fn a_migration_from_elsewhere_costs_no_error(route: &Route) {
    const ADD: &str = "INSERT INTO numbers VALUES ($1) RETURNING *";
    let pool = route.pool(1);
    let db = pool.scope().set("app.tenant", 1);
    let (reads, marked) = (db.clone().read_only(), db.clone().exactly_once());
    let calls = [
        (&db, ADD),
        (&marked, ADD),
        (&reads, "SELECT * FROM numbers WHERE n <> $1 LIMIT 1"),
    ];
    route
        .cluster
        .sql("ALTER TABLE numbers ADD extra int4 DEFAULT 1")
        .await;
    for (n, (db, sql)) in (0_i64..).zip(calls) {
        for (change, columns) in [
            ("ALTER extra TYPE int4 USING 1", 2),
            ("ALTER extra TYPE text", 2),
            ("ADD more int4", 3),
            ("DROP more", 2),
        ] {
            route
                .cluster
                .sql(&format!(
                    "ALTER TABLE numbers ALTER extra DROP DEFAULT, {change}"
                ))
                .await;
            assert_eq!(
                db.query_one(sql, &[&n]).await.unwrap().len(),
                columns,
                "{change}"
            );
        }
    }
    assert_eq!(route.numbers().await, [0, 0, 0, 0, 1, 1, 1, 1]);
}

async fn each_tenant_sees_only_its_rows_through_timeouts_and_cuts(route: &Route) {
    const ADD: &str = "INSERT INTO numbers VALUES ($1, current_setting('app.tenant'))";
    const SEEN: &str = "SELECT DISTINCT tenant FROM numbers, pg_sleep(0.002)";
    let schema = "ALTER TABLE numbers ADD tenant text, ENABLE ROW LEVEL SECURITY; \
        CREATE POLICY own ON numbers USING (tenant = current_setting('app.tenant', true)); \
        CREATE ROLE app LOGIN; GRANT ALL ON numbers, mendpool_commits TO app";
    route.cluster.sql(schema).await;
    let url = as_app(route.link.url());
    let (pool, ledger) = (pool(&url, route.config().max_size(3)), Ledger::default());
    let tenant = async |seed: u64| {
        let (name, mut random) = (
            format!("o'tenant\\{seed}\\'"),
            fastrand::Rng::with_seed(seed),
        );
        let own = pool.scope().set("app.tenant", &name);
        let mut round = async || {
            // The short limits end calls at any step. The long one lets some end on a busy machine too.
            let limit = match random.u32(0..12) {
                power @ ..7 => Duration::from_millis(1 << power),
                _ => Duration::from_secs(15),
            };
            let db = [own.clone(), own.clone().exactly_once()][random.usize(..2)]
                .clone()
                .timeout(limit);
            let add = async |n| {
                let added = db.execute(ADD, &[&n]).await;
                added.map_err(|error| match (error.kind(), error.outcome()) {
                    (ErrorKind::TimedOut, Outcome::Unknown) => (Told::Unknown, error),
                    _ => (told_by!(error), error),
                })
            };
            ledger.write(add).await;
            if random.u8(..20) == 0 {
                route.link.cut();
            }
            let seen = match random.bool() {
                true => db.read_only().query(SEEN, &[]).await,
                false => db.transaction(async |tx| tx.query(SEEN, &[]).await).await,
            };
            let seen = seen.unwrap_or_default();
            for row in &seen {
                assert_eq!(row.get::<_, &str>(0), name);
            }
            assert!(pool.idempotent().query(SEEN, &[]).await.unwrap().is_empty());
            seen.len()
        };
        let mut reads = 0;
        for _ in 0..500 {
            reads += ends(round()).await;
            if reads >= 15 {
                return;
            }
        }
        panic!("{name} has read its rows only {reads} times");
    };
    join_all((0..10).map(tenant)).await;
    ledger.assert_agrees_with(&route.cluster).await;
}
