//! Statements that sea-query builds, and sea-query-postgres binds.

use mendpool::tokio_postgres::{Client, Error};
use sea_query::{PostgresQueryBuilder, Query};
use sea_query_postgres::PostgresBinder;

use crate::route::{Route, assert_not_applied, note, on_both_routes};

on_both_routes!(
    built_queries_see_only_their_tenant,
    a_built_write_survives_a_lost_reply,
    a_built_write_cut_before_its_commit_is_not_applied,
);

async fn add(client: &Client, body: &str) -> Result<i64, Error> {
    let (sql, values) = Query::insert()
        .into_table("notes")
        .columns(["body"])
        .values_panic([body.into()])
        .returning_col("id")
        .build_postgres(PostgresQueryBuilder);
    Ok(client.query_one(&sql, &values.as_params()).await?.get(0))
}

async fn ids(client: &Client) -> Vec<i64> {
    let (sql, values) = Query::select()
        .column("id")
        .from("notes")
        .limit(10)
        .build_postgres(PostgresQueryBuilder);
    let rows = client.query(&sql, &values.as_params()).await.unwrap();
    rows.iter().map(|row| row.get(0)).collect()
}

async fn built_queries_see_only_their_tenant(route: &Route) {
    route.migrate().await;
    let mut told = Vec::new();
    for tenant in ["ann", "bob"] {
        let client = route.tenant(tenant).get().await.unwrap();
        let id = add(&client, "milk").await.unwrap();
        assert_eq!(ids(&client).await, [id]);
        told.push(note(id, tenant, "milk"));
    }
    assert_eq!(route.stored().await, told);
    assert!(ids(&route.pool.get().await.unwrap()).await.is_empty());
}

async fn a_built_write_survives_a_lost_reply(route: &Route) {
    route.migrate().await;
    let client = route.tenant("ann").get().await.unwrap();
    let id = route.losing_the_commit_reply(add(&client, "milk")).await;
    assert_eq!(route.stored().await, [note(id.unwrap(), "ann", "milk")]);
}

async fn a_built_write_cut_before_its_commit_is_not_applied(route: &Route) {
    route.migrate().await;
    let client = route.tenant("ann").get().await.unwrap();
    route.link.drop_reply_to(b"milk");
    assert_not_applied(add(&client, "milk").await.unwrap_err());
    assert_eq!(route.stored().await, []);
}
