//! Row-level security, through the types that existing code takes.

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use mendpool::deadpool_postgres::GenericClient;
use mendpool::postgres::Scope;
use mendpool::tokio_postgres::Error;

use super::TENANTS;
use crate::route::{Route, on_both_routes};
use crate::support::{as_app, ends, pool};

on_both_routes![
    thirty_tasks_on_two_connections_each_see_their_own_rows,
    a_cached_statement_follows_the_search_path,
];

async fn tenants(client: &impl GenericClient) -> Result<Vec<i32>, Error> {
    let sql = "SELECT DISTINCT tenant FROM items WHERE n <= $1";
    let statement = client.prepare_cached(sql).await?;
    let rows = client.query(&statement, &[&9]).await?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

async fn in_transactions(client: &mut impl GenericClient) -> Result<[Vec<i32>; 3], Error> {
    let mut outer = client.transaction().await?;
    // The first request of the transaction is a savepoint, and undoing that must not undo the terms.
    let inner = outer.transaction().await?;
    let nested = tenants(&inner).await?;
    inner.rollback().await?;
    let (first, second) = tokio::try_join!(tenants(&outer), tenants(&outer))?;
    outer.commit().await?;
    Ok([nested, first, second])
}

async fn look(db: &Scope, expected: Vec<i32>) -> Result<(), Error> {
    let mut client = db.get().await.unwrap();
    let mut seen = Vec::from(in_transactions(&mut *client).await?);
    let (first, second) = tokio::try_join!(tenants(&*client), tenants(&*client))?;
    seen.extend([first, second]);
    assert_eq!(seen, vec![expected.clone(); 5]);

    let stream = client.query_raw("SELECT tenant FROM items", [0; 0]).await?;
    // A stream may outlive its handle.
    drop(client);
    let rows: Vec<i32> = stream
        .map_ok(|row| row.get::<_, i32>(0))
        .try_collect()
        .await?;
    assert!(rows == expected.repeat(10_000), "{} rows", rows.len());
    Ok(())
}

async fn thirty_tasks_on_two_connections_each_see_their_own_rows(route: &Route) {
    route.cluster.sql(TENANTS).await;
    let url = as_app(route.link.url());
    let pool = pool(&url, route.config().max_size(2));
    let task = |n: i32| {
        let (nobody, tenant) = (pool.scope(), n % 3 + 1);
        let db = nobody.clone().set("app.tenant", tenant);
        let db = match n % 4 {
            0 => db.exactly_once(),
            1 => db.read_only(),
            _ => db,
        };
        tokio::spawn(async move {
            look(&db, vec![tenant]).await.unwrap();
            look(&nobody, Vec::new()).await.unwrap();
        })
    };
    for ended in ends(join_all((0..30).map(task))).await {
        ended.unwrap();
    }
    assert_eq!(pool.status().opened, 2);
}

async fn a_cached_statement_follows_the_search_path(route: &Route) {
    for schema in ["a", "b", "public"] {
        let sql = format!(
            "CREATE SCHEMA IF NOT EXISTS {schema}; SET search_path = {schema}; \
             CREATE TYPE mood AS ENUM ('{schema}'); CREATE TABLE t AS SELECT '{schema}'::mood AS m; \
             RESET search_path"
        );
        route.cluster.sql(&sql).await;
    }
    let pool = route.pool(1);
    for schema in ["a", "b", "public", "a", "a", "public", "b"] {
        let client = match schema {
            "public" => pool.get().await,
            _ => pool.scope().set("search_path", schema).get().await,
        };
        let client = client.unwrap();
        let statement = client.prepare_cached("SELECT m::text, m FROM t").await;
        let row = client.query_one(&statement.unwrap(), &[]).await.unwrap();
        assert_eq!(
            (row.get(0), row.columns()[1].type_().schema()),
            (schema, schema)
        );
    }
}
