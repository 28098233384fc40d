//! Diesel's cached statements give the answers of fresh ones too.

use diesel::prelude::QueryDsl;
use diesel_async::{AsyncConnection, RunQueryDsl, SimpleAsyncConnection};

use super::{names, pool_of_one};
use crate::freshness::migrate;
use crate::route::{Route, on_both_routes};

on_both_routes![a_plan_keeps_no_tenant, a_new_label_or_field_fails_nothing,];

async fn a_plan_keeps_no_tenant(route: &Route) {
    let view = "CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql
            AS $$ SELECT current_setting('app.tenant') $$;
        CREATE VIEW names AS SELECT tenant() AS name";
    route.cluster.sql(view).await;
    let pool = pool_of_one(route);
    for tenant in ["1", "2", "1", "2"] {
        let mut connection = pool.get().await.unwrap();
        let seen = connection.transaction(async |tx| {
            let set = format!("SET LOCAL app.tenant = '{tenant}'");
            tx.batch_execute(&set).await?;
            names::table.select(names::name).load::<String>(tx).await
        });
        assert_eq!(seen.await.unwrap(), [tenant]);
    }
}

/// Diesel takes nothing but a type's id from the driver.
async fn a_new_label_or_field_fails_nothing(route: &Route) {
    let types = "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (a int, m mood)";
    route.cluster.sql(types).await;
    let pool = pool_of_one(route);
    for change in [
        "",
        "ALTER TYPE mood ADD VALUE 'glad'",
        "ALTER TYPE pair ADD ATTRIBUTE b int",
    ] {
        migrate(&route.cluster, change).await;
        let query = diesel::sql_query("SELECT NULL::pair");
        query.execute(&mut pool.get().await.unwrap()).await.unwrap();
    }
}
