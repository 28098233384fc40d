//! A scope's terms, under Diesel.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use diesel::dsl::sql;
use diesel::prelude::QueryDsl;
use diesel::result::{DatabaseErrorKind, Error as DieselError};
use diesel::sql_types::Bool;
use diesel_async::{AsyncConnection, AsyncPgConnection, RunQueryDsl};
use futures_util::future::join_all;
use testkit::eventually;

use super::{insert, numbers, pool, pool_of_one};
use crate::loans::TENANTS;
use crate::route::{Route, on_both_routes};
use crate::settling::COMMIT;
use crate::support::{BoxError, NEEDLE, as_app, config, ends};

diesel::table! {
    items (n) { tenant -> Integer, n -> Integer }
}

on_both_routes![
    each_tenant_sees_its_own_rows,
    a_lost_commit_is_settled,
    a_cut_is_a_serialization_failure_which_run_repeats,
    a_refused_write_costs_no_connection,
    a_replica_serves_after_a_position,
];

async fn tenants(connection: &mut AsyncPgConnection) -> Result<Vec<i32>, DieselError> {
    items::table
        .select(items::tenant)
        .distinct()
        .load(connection)
        .await
}

async fn each_tenant_sees_its_own_rows(route: &Route) {
    route.cluster.sql(TENANTS).await;
    let url = as_app(route.link.url());
    let pool = pool(&url, route.config().max_size(2));
    let task = |n: i32| {
        let (pool, tenant) = (pool.clone(), n % 3 + 1);
        tokio::spawn(async move {
            let db = pool.scope().set("app.tenant", tenant);
            assert_eq!(tenants(&mut *db.get().await?).await?, [tenant]);
            let db = db.exactly_once();
            let nested = db.run(async |connection| {
                let seen = connection
                    .transaction(async |tx| tx.transaction(async |tx| tenants(tx).await).await);
                Ok::<_, BoxError>(seen.await?)
            });
            assert_eq!(nested.await?, [tenant]);
            assert!(tenants(&mut *pool.get().await?).await?.is_empty());
            Ok::<_, BoxError>(())
        })
    };
    for ended in ends(join_all((0..30).map(task))).await {
        ended.unwrap().unwrap();
    }
}

async fn a_lost_commit_is_settled(route: &Route) {
    route.cluster.sql("DROP TABLE mendpool_commits").await;
    let pool = pool_of_one(route);
    pool.create_commit_table().await.unwrap();
    let db = pool.scope().exactly_once();
    route.link.drop_reply_to(COMMIT);
    let add =
        diesel::insert_into(numbers::table).values(diesel::ExpressionMethods::eq(numbers::n, 1));
    let row = add.get_result::<(i64,)>(&mut db.get().await.unwrap()).await;
    assert_eq!(row.unwrap(), (1,));
    route.link.drop_reply_to(COMMIT);
    let mut connection = db.get().await.unwrap();
    connection
        .transaction(async |tx| insert(tx, 2).await)
        .await
        .unwrap();
    assert_eq!(
        (route.numbers().await, route.settlings()),
        (vec![1, 2], [2, 0, 0])
    );
}

async fn a_cut_is_a_serialization_failure_which_run_repeats(route: &Route) {
    async fn nested(connection: &mut AsyncPgConnection) -> Result<usize, DieselError> {
        let work = connection
            .transaction(async |tx| tx.transaction(async |tx| insert(tx, NEEDLE).await).await);
        work.await
    }
    let db = pool_of_one(route).scope().exactly_once();
    route.link.drop_reply_to(&NEEDLE.to_be_bytes());
    let error = nested(&mut db.get().await.unwrap()).await.unwrap_err();
    let is_conflict = matches!(
        error,
        DieselError::DatabaseError(DatabaseErrorKind::SerializationFailure, _)
    );
    assert!(is_conflict, "{error:?}");

    route.link.drop_reply_to(&NEEDLE.to_be_bytes());
    let runs = AtomicUsize::new(0);
    let work = db.run(async |connection| {
        runs.fetch_add(1, SeqCst);
        Ok::<_, BoxError>(nested(connection).await?)
    });
    ends(work).await.unwrap();
    assert_eq!(
        (route.numbers().await, runs.into_inner()),
        (vec![NEEDLE], 2)
    );
}

async fn a_refused_write_costs_no_connection(route: &Route) {
    let pool = pool_of_one(route);
    let reads = pool.scope().read_only();
    insert(&mut reads.get().await.unwrap(), 1)
        .await
        .unwrap_err();
    insert(&mut pool.get().await.unwrap(), 2).await.unwrap();
    assert_eq!((route.numbers().await, pool.status().opened), (vec![2], 1));
}

async fn a_replica_serves_after_a_position(route: &Route) {
    let standby = route.cluster.standby().await;
    let (primary, replicas) = (pool_of_one(route), pool(&standby.url(), config("replicas")));
    insert(&mut primary.get().await.unwrap(), 1).await.unwrap();
    let db = primary
        .scope()
        .replicas(&replicas)
        .after(primary.position().await.unwrap());
    eventually("the replica serves", || async {
        let read = numbers::table.select(sql::<Bool>("pg_is_in_recovery()"));
        read.get_result(&mut db.get().await.unwrap()).await.unwrap()
    })
    .await;
}
