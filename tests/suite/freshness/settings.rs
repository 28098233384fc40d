//! No statement carries one caller's settings to another.

use mendpool::deadpool_postgres::{GenericClient, Transaction};
use mendpool::{Error, PgPool, Postgres};
use testkit::{Cluster, PgBouncer, Rules, StandIn};

use crate::sessions::{hooked, single};
use crate::support::{cluster, config, pool, pool_without_cleaning};

const SCHEMA: &str = "CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql
        AS $$ SELECT current_setting('app.tenant', true) $$;
    CREATE TABLE letters AS SELECT n::text AS owner FROM generate_series(1, 2) n;
    ALTER TABLE letters ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON letters USING (owner = tenant());
    CREATE USER app; GRANT SELECT ON letters TO app; ALTER USER postgres SET role = app";
const LETTERS: &str = "SELECT coalesce(string_agg(owner, ''), '') FROM letters";
const NEW_YEAR: &str = "SELECT (timestamptz '2024-01-01 00:00' AT TIME ZONE 'UTC')::text";
const ZONES: [(&str, &str); 2] = [
    ("Asia/Tokyo", "2023-12-31 15:00:00"),
    ("America/New_York", "2024-01-01 05:00:00"),
];

/// On a pool of one connection: direct, and behind each kind of pooler that has one backend.
async fn on_every_route(test: impl AsyncFn(&PgPool)) {
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    let bouncer = PgBouncer::start_1_24(&cluster, "default_pool_size = 1").await;
    let odyssey = StandIn::start(cluster.addr(), Rules::Odyssey).await;
    for (url, is_tracked) in [
        (cluster.url(), false),
        (bouncer.url(), false),
        (bouncer.url(), true),
        (odyssey.url(), false),
    ] {
        println!("{url}, {is_tracked}");
        let postgres = Postgres::new(&url).unwrap();
        let postgres = postgres.pooler_supports_prepared_statements(is_tracked);
        let pool = single(postgres, config("settings"));
        test(&pool).await;
        assert_eq!((pool.status().opened, pool.status().retries), (1, 0));
    }
}

async fn cached(client: &impl GenericClient, sql: &str) -> Result<String, Error> {
    let statement = client.prepare_cached(sql).await?;
    Ok(client.query_one(&statement, &[]).await?.get(0))
}

#[tokio::test]
async fn a_policy_with_an_immutable_helper_shows_each_tenant_its_own_rows() {
    on_every_route(async |pool| {
        for tenant in ["1", "2", "1", "2", "", "2", "2", ""] {
            let db = match tenant {
                "" => pool.scope(),
                tenant => pool.scope().set("app.tenant", tenant),
            };
            let row = db.query_one(LETTERS, &[]).await.unwrap();
            assert_eq!(row.get::<_, &str>(0), tenant);
        }
    })
    .await;
}

#[tokio::test]
async fn a_helper_that_takes_deadpools_transaction_gets_its_own_time_zone() {
    on_every_route(async |pool| {
        let helper = async |tx: &Transaction<'_>| cached(tx, NEW_YEAR).await;
        for (zone, midnight) in ZONES.repeat(2) {
            let db = pool.scope().set("TimeZone", zone);
            let seen = db.transaction(async |tx| helper(tx).await).await;
            assert_eq!(seen.unwrap(), midnight);
        }
    })
    .await;
}

#[tokio::test]
async fn what_a_borrowers_own_sql_sets_counts_too() {
    on_every_route(async |pool| {
        for (zone, midnight) in ZONES.repeat(2) {
            let client = pool.get().await.unwrap();
            let set = format!("SET TIME ZONE '{zone}'");
            client.batch_execute(&set).await.unwrap();
            assert_eq!(cached(&*client, NEW_YEAR).await.unwrap(), midnight);
        }
        let mut client = pool.get().await.unwrap();
        for set in [
            "SET LOCAL app.tenant = '?'",
            "SELECT set_config('app.tenant', '?', true)",
            "SELECT pg_catalog.set_config('app.' || 'tenant', '?', true)",
            "DO $$ BEGIN SET LOCAL app.tenant = '?'; END $$",
        ] {
            let mut tx = client.transaction().await.unwrap();
            tx.batch_execute(&set.replace('?', "1")).await.unwrap();
            assert_eq!(cached(&tx, LETTERS).await.unwrap(), "1", "{set}");
            let inner = tx.transaction().await.unwrap();
            inner.execute(&set.replace('?', "2"), &[]).await.unwrap();
            assert_eq!(cached(&inner, LETTERS).await.unwrap(), "2", "{set}");
            drop(inner);
            assert_eq!(cached(&tx, LETTERS).await.unwrap(), "1", "{set}");
            tx.commit().await.unwrap();
            assert_eq!(cached(&*client, LETTERS).await.unwrap(), "", "{set}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_literal_now_is_not_that_of_the_first_run() {
    on_every_route(async |pool| {
        for _ in 0..2 {
            let row = pool.query_one("SELECT 'now'::timestamptz = now()", &[]);
            assert!(row.await.unwrap().get::<_, bool>(0));
        }
    })
    .await;
}

#[tokio::test]
async fn with_cleaning_off_a_statement_follows_the_session() {
    let cluster = cluster().await;
    let pool = pool_without_cleaning(&cluster.url(), config("uncleaned_plans").max_size(1));
    for (zone, midnight) in ZONES.repeat(2) {
        let set = format!("SET TIME ZONE '{zone}'");
        pool.execute(&set, &[]).await.unwrap();
        let row = pool.query_one(NEW_YEAR, &[]).await.unwrap();
        assert_eq!(row.get::<_, &str>(0), midnight);
    }
}

#[tokio::test]
async fn pools_with_other_time_zones_share_no_statement_of_a_pooler() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start_1_24(&cluster, "default_pool_size = 1").await;
    let hooks = [
        "SET TIME ZONE 'Asia/Tokyo'",
        "SET TIME ZONE 'America/New_York'",
    ];
    for (hook, (_, midnight)) in hooks.into_iter().zip(ZONES) {
        let postgres = hooked(&bouncer.url(), hook).pooler_supports_prepared_statements(true);
        let pool = single(postgres, config("zones"));
        let row = pool.query_one(NEW_YEAR, &[]).await.unwrap();
        assert_eq!(row.get::<_, &str>(0), midnight);
    }
}

#[tokio::test]
async fn a_plan_is_kept_for_as_long_as_the_settings_are() {
    const PREPARED_AT: &str = "SELECT prepare_time::text FROM pg_prepared_statements \
        WHERE starts_with(statement, 'SELECT prepare_time')";
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("kept_plans").max_size(1));
    for db in [pool.scope(), pool.scope().set("app.tenant", 1)] {
        let mut times = Vec::new();
        for timeout in ["5s", "6s"] {
            let db = db.clone().set("lock_timeout", timeout);
            let row = db.query_one(PREPARED_AT, &[]).await.unwrap();
            times.push(row.get::<_, String>(0));
        }
        assert_eq!(times[0], times[1]);
    }
}

#[tokio::test]
async fn a_time_zone_that_a_function_sets_stays_with_its_borrower() {
    let cluster = Cluster::builder()
        .setting("timezone", ZONES[1].0)
        .start()
        .await;
    let tokyo = "CREATE FUNCTION tokyo() RETURNS text LANGUAGE sql
        AS $$ SELECT set_config('TimeZone', 'Asia/Tokyo', false) $$";
    cluster.sql(tokyo).await;
    let pool = pool(&cluster.url(), config("reported").max_size(1));
    for (first, (_, midnight)) in ["SELECT tokyo()", ""].into_iter().zip(ZONES) {
        let client = pool.get().await.unwrap();
        client.batch_execute(first).await.unwrap();
        assert_eq!(cached(&*client, NEW_YEAR).await.unwrap(), midnight);
    }
}
