//! What Diesel's callers are told of their writes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use diesel::prelude::ExpressionMethods;
use diesel::result::Error as DieselError;
use diesel::sql_query;
use diesel_async::{AsyncConnection, RunQueryDsl, SimpleAsyncConnection};
use mendpool::Outcome;

use super::{Mood, insert, numbers, pool_of_one};
use crate::route::{Route, on_both_routes};
use crate::support::told;

on_both_routes!(
    the_look_up_of_a_custom_type_is_no_part_of_the_work,
    nothing_succeeds_whose_commit_fails,
);

async fn the_look_up_of_a_custom_type_is_no_part_of_the_work(route: &Route) {
    let schema = "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE moods (m mood UNIQUE); \
        CREATE SEQUENCE tries; CREATE FUNCTION conflict(m mood) RETURNS mood LANGUAGE plpgsql AS \
        $$BEGIN IF nextval('tries') = 1 THEN RAISE SQLSTATE '40001'; END IF; RETURN m; END$$";
    route.cluster.sql(schema).await;
    let runs = AtomicUsize::new(0);
    // Each pool is new, so Diesel has yet to look the type up.
    let add = async || {
        let add = sql_query("INSERT INTO moods VALUES (conflict($1))").bind::<Mood, _>(Mood);
        let pool = pool_of_one(route);
        let run = pool.run("add", async |connection| {
            runs.fetch_add(1, SeqCst);
            add.clone().execute(connection).await
        });
        run.await
    };
    assert_eq!((add().await.unwrap(), runs.load(SeqCst)), (1, 2));
    assert_eq!(told(add().await).1, Outcome::NotApplied);
}

async fn nothing_succeeds_whose_commit_fails(route: &Route) {
    let deferred = "ALTER TABLE numbers ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED";
    route.cluster.sql(deferred).await;
    let pool = pool_of_one(route);
    let mut connection = pool.get().await.unwrap();
    insert(&mut connection, 1).await.unwrap();
    // It returns at the first row.
    let twin = diesel::insert_into(numbers::table).values(numbers::n.eq(1));
    twin.get_result::<(i64,)>(&mut connection)
        .await
        .unwrap_err();

    let careless = connection.transaction(async |connection| {
        insert(connection, 2).await?;
        let _ = connection.batch_execute("SELECT 1 / 0").await;
        Ok::<_, DieselError>(())
    });
    careless.await.unwrap_err();
    let next = connection.transaction(async |connection| insert(connection, 3).await);
    next.await.unwrap();
    drop(connection);

    let open = pool.run("open", async |connection| {
        connection.begin_test_transaction().await?;
        insert(connection, 4).await
    });
    assert_eq!(told(open.await).1, Outcome::NotApplied);
    assert_eq!(route.numbers().await, [1, 3]);
}
