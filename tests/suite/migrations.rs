//! Cached statements after someone else has changed the schema.

use futures_util::future::try_join_all;
use mendpool::tokio_postgres::types::{IsNull, Kind, ToSql, Type, to_sql_checked};
use mendpool::tokio_postgres::{self, Row};
use mendpool::{Error, PgConnection, PgPool};
use testkit::{Cluster, Logs};

use crate::support::{BoxError, borrow, cluster, config, pool};

const SCHEMA: &str = "DROP SCHEMA IF EXISTS app CASCADE; CREATE SCHEMA app; \
    CREATE TYPE app.mood AS ENUM ('calm'); \
    CREATE TABLE app.t (a int4, b int4, m app.mood); INSERT INTO app.t VALUES (1, 2, 'calm')";
const ALL: &str = "SELECT * FROM app.t";
const NEW_ENUM: &str = "DROP TYPE app.mood CASCADE; CREATE TYPE app.mood AS ENUM ('calm', 'glad'); \
    ALTER TABLE app.t ADD m app.mood DEFAULT 'glad'";

/// A migration, and a statement that is valid before and after it.
const CASES: [(&str, &str); 6] = [
    ("ALTER TABLE app.t ADD c int4", ALL),
    ("ALTER TABLE app.t DROP b", ALL),
    ("ALTER TABLE app.t ALTER b TYPE text", ALL),
    (
        "DROP TABLE app.t; CREATE TABLE app.t AS SELECT 'new' AS z",
        ALL,
    ),
    (NEW_ENUM, ALL),
    (NEW_ENUM, "SELECT 'calm'::app.mood"),
];

async fn cached(client: &PgConnection, sql: &str) -> Result<Vec<Row>, tokio_postgres::Error> {
    client.query(&client.prepare_cached(sql).await?, &[]).await
}

async fn migrate_under(pool: &PgPool, cluster: &Cluster, migration: &str, sql: &str) {
    cluster.sql(SCHEMA).await;
    for client in borrow(pool, 8).await {
        client.statement_cache.clear();
        client.clear_type_cache();
        cached(&client, sql).await.unwrap();
    }
    cluster.sql(migration).await;
}

#[tokio::test]
async fn borrowers_see_one_error_between_them() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("borrower_migrations"));
    for (migration, sql) in CASES {
        migrate_under(&pool, &cluster, migration, sql).await;
        let mut errors = Vec::new();
        for client in borrow(&pool, 8).await {
            errors.extend(cached(&client, sql).await.err());
        }
        assert!(errors.len() <= 1, "{migration}: {errors:#?}");
    }
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn the_pools_own_calls_see_none() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("own_migrations"));
    for (migration, sql) in CASES {
        migrate_under(&pool, &cluster, migration, sql).await;
        let calls = try_join_all((0..16).map(|_| pool.query_one(sql, &[])));
        calls.await.expect(migration);

        migrate_under(&pool, &cluster, migration, sql).await;
        let call = pool.transaction(async |tx| Ok::<_, Error>(tx.query(sql, &[]).await?));
        call.await.expect(migration);
    }
}

/// Any enum's label, as `postgres-derive` would send it.
#[derive(Debug)]
struct Label(&'static str);

impl ToSql for Label {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, BoxError> {
        out.extend(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(ty: &Type) -> bool {
        matches!(ty.kind(), Kind::Enum(_))
    }

    to_sql_checked!();
}

#[tokio::test]
async fn a_parameter_whose_type_changed_is_prepared_afresh() {
    const SET_B: &str = "UPDATE app.t SET b = $1";
    const SET_M: &str = "UPDATE app.t SET m = $1";
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    let pool = pool(&cluster.url(), config("parameters").max_size(1));

    pool.execute(SET_M, &[&Label("calm")]).await.unwrap();
    cluster.sql(NEW_ENUM).await;
    pool.execute(SET_M, &[&Label("glad")]).await.unwrap();

    pool.execute(SET_B, &[&1_i32]).await.unwrap();
    cluster.sql("ALTER TABLE app.t ALTER b TYPE int8").await;
    pool.execute(SET_B, &[&i64::MAX]).await.unwrap();
}

#[tokio::test]
async fn a_borrower_may_deallocate_everything() {
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    let pool = pool(&cluster.url(), config("deallocate").max_size(1));
    for forget in ["DEALLOCATE ALL", "DISCARD ALL"] {
        // The second makes the driver prepare statements of its own, to look up the enum.
        for sql in ["TABLE numbers", ALL] {
            pool.query(sql, &[]).await.unwrap();
            pool.get()
                .await
                .unwrap()
                .batch_execute(forget)
                .await
                .unwrap();
            cluster.sql(NEW_ENUM).await;
            cached(&pool.get().await.unwrap(), sql).await.unwrap();
        }
    }
}

#[tokio::test]
async fn plain_wrong_sql_clears_nothing() {
    let (logs, cluster) = (Logs::of("wrong_sql"), cluster().await);
    let pool = pool(&cluster.url(), config("wrong_sql").max_size(1));
    pool.query("TABLE numbers", &[]).await.unwrap();
    for sql in [
        "TABLE missing",
        "SELECT missing FROM numbers",
        "EXECUTE missing",
    ] {
        pool.query(sql, &[]).await.unwrap_err();
    }
    assert!(pool.get().await.unwrap().statement_cache.size() >= 1);
    assert!(
        !logs.all().join("\n").contains("stale"),
        "{:#?}",
        logs.all()
    );
}

#[tokio::test]
async fn fifty_thousand_statements_do_not_pile_up() {
    let cluster = cluster().await;
    let config = config("many_statements").max_size(1);
    let pool = pool(&cluster.url(), config.statement_cache_size(100));
    for thousand in 0..50 {
        let client = pool.get().await.unwrap();
        for hundred in 0..10 {
            let texts = (0..100).map(|n| format!("SELECT {thousand}, {hundred}, {n}"));
            let prepare = async |sql: String| client.prepare_cached(&sql).await.map(drop);
            try_join_all(texts.map(prepare)).await.unwrap();
        }
        let on_server = client.query("SELECT FROM pg_prepared_statements", &[]);
        let sizes = (
            client.statement_cache.size(),
            on_server.await.unwrap().len(),
        );
        assert!(sizes.0 <= 201 && sizes.1 <= 201, "{sizes:?}");
    }
}

#[tokio::test]
async fn tenants_who_share_a_statements_text_never_run_out_of_retries() {
    let cluster = cluster().await;
    for tenant in 0..16 {
        let schema = format!(
            "CREATE SCHEMA t{tenant}; SET search_path = t{tenant}; CREATE TYPE mood AS ENUM ('calm'); \
             CREATE TABLE t AS SELECT {tenant} AS tenant, 'calm'::mood AS m"
        );
        cluster.sql(&schema).await;
    }
    let pool = pool(&cluster.url(), config("tenants").max_size(2));
    let serve = async |tenant: i32| {
        for _ in 0..30 {
            let call = pool.transaction(async |tx| {
                tx.batch_execute(&format!("SET LOCAL search_path = t{tenant}"))
                    .await?;
                tx.query_one("TABLE t", &[]).await
            });
            assert_eq!(call.await?.get::<_, i32>(0), tenant);
        }
        Ok::<_, Error>(())
    };
    try_join_all((0..16).map(serve)).await.unwrap();
}

#[tokio::test]
async fn ddl_on_any_of_the_pools_connections_clears_every_cache_once_it_commits() {
    const FIND: &str = "SELECT FROM app.names WHERE name = $1";
    const RETYPE: &str = "ALTER TABLE app.names ALTER name TYPE citext";
    let cluster = cluster().await;
    cluster.sql("CREATE EXTENSION citext").await;
    let pool = pool(&cluster.url(), config("own_ddl"));
    let matches = async |client: &PgConnection| {
        let statement = client.prepare_cached(FIND).await.unwrap();
        client.query(&statement, &[&"ANN"]).await.unwrap().len()
    };
    for (migration, commits) in [
        (RETYPE.to_owned(), true),
        (format!("DO $$BEGIN {RETYPE}; END$$"), true),
        (format!("BEGIN; {RETYPE}; COMMIT"), true),
        (format!("BEGIN; {RETYPE}; ROLLBACK"), false),
        (
            "CREATE TEMP TABLE scratch () ON COMMIT DROP".to_owned(),
            false,
        ),
    ] {
        cluster
            .sql(&format!(
                "{SCHEMA}; CREATE TABLE app.names AS SELECT 'Ann'::text AS name"
            ))
            .await;
        let all = borrow(&pool, 8).await;
        for client in &all {
            client.statement_cache.clear();
            assert_eq!(matches(client).await, 0);
        }
        all[0].batch_execute(&migration).await.unwrap();
        assert_eq!(
            all[1].statement_cache.size(),
            usize::from(!commits),
            "{migration}"
        );
        for client in &all {
            assert_eq!(matches(client).await, usize::from(commits), "{migration}");
        }
    }
}
