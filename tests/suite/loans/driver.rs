//! The driver's own features give the same results on a scoped loan as on a plain one.

use std::pin::pin;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{SinkExt, TryStreamExt};
use mendpool::tokio_postgres::binary_copy::{BinaryCopyInWriter, BinaryCopyOutStream};
use mendpool::tokio_postgres::types::Type;
use mendpool::tokio_postgres::{Client, Error, IsolationLevel, Row};

use super::code;
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, ends};

on_both_routes![
    each_feature_gives_the_result_of_a_plain_loan,
    some_statements_need_a_plain_loan
];

type Seen = Result<Vec<String>, Error>;

fn numbers(rows: &[Row]) -> String {
    format!(
        "{:?}",
        Vec::from_iter(rows.iter().map(|row| row.get::<_, i64>(0)))
    )
}

async fn queries(client: &Client) -> Seen {
    let error = client.simple_query("SELECT nothing").await.unwrap_err();
    let custom = client
        .query_one("SELECT 'sad'::mood, ARRAY[(1, 'sad')::pair]", &[])
        .await?;
    let typed = client.prepare_typed("SELECT $1", &[Type::INT8]).await?;
    let large = client.query_one("SELECT repeat('x', 3000000)", &[]).await?;
    Ok(vec![
        format!(
            "{:?}",
            error.as_db_error().map(|it| (it.position(), it.where_()))
        ),
        format!("{:?}", custom.columns()),
        format!(
            "{:?}",
            client.simple_query("SELECT 1; SELECT 'a', NULL").await?
        ),
        format!("{:?}", client.query("", &[]).await?),
        format!("{:?}", client.batch_execute("").await?),
        numbers(&client.query(&typed, &[&5_i64]).await?),
        numbers(
            &client
                .query_typed("SELECT $1", &[(&6_i64, Type::INT8)])
                .await?,
        ),
        large.get::<_, &str>(0).len().to_string(),
        code(client.query_one("SELECT generate_series(1, 2)", &[]).await),
        format!("{:?}", client.check_connection().await?),
    ])
}

async fn pipeline(client: &Client) -> Seen {
    let divide = client
        .prepare("INSERT INTO numbers VALUES (100 / $1::int8) RETURNING n")
        .await?;
    let run = async |n: i64| match client.query(&divide, &[&n]).await {
        Ok(rows) => numbers(&rows),
        error => code(error),
    };
    Ok(join_all((-2..3).map(run)).await)
}

async fn transactions(client: &mut Client) -> Seen {
    let mut tx = client.transaction().await?;
    let portal = tx.bind("SELECT generate_series(1, 5)::int8", &[]).await?;
    let mut seen = Vec::new();
    for n in 0..3_i64 {
        seen.push(numbers(&tx.query_portal(&portal, 2).await?));
        let savepoint = tx.savepoint("named").await?;
        savepoint.execute(INSERT, &[&n]).await?;
        match n {
            0 => seen.push(code(savepoint.batch_execute("SELECT 1 / 0").await)),
            1 => savepoint.rollback().await?,
            _ => savepoint.commit().await?,
        }
    }
    drop(portal);
    tx.commit().await?;
    let dropped = client.transaction().await?;
    dropped.execute(INSERT, &[&3_i64]).await?;
    drop(dropped);
    client.transaction().await?.commit().await?;
    let builder = client
        .build_transaction()
        .isolation_level(IsolationLevel::Serializable);
    let read = builder.read_only(true).deferrable(true).start().await?;
    seen.push(
        read.query_one("SHOW transaction_deferrable", &[])
            .await?
            .get(0),
    );
    read.commit().await?;
    Ok(seen)
}

async fn copies(client: &Client) -> Seen {
    let sink = client.copy_in("COPY numbers FROM STDIN BINARY").await?;
    let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::INT8]));
    for n in 1000..6000_i64 {
        writer.as_mut().write(&[&n]).await?;
    }
    let copied = writer.finish().await?;
    let stream = client.copy_out("COPY numbers TO STDOUT BINARY").await?;
    let rows = BinaryCopyOutStream::new(stream, &[Type::INT8]);
    let sum = rows.try_fold(0, async |sum, row| Ok(sum + row.get::<i64>(0)));
    let sum = sum.await?;
    let mut bad = pin!(client.copy_in("COPY numbers FROM STDIN").await?);
    bad.send(Bytes::from("7\nx\n")).await?;
    Ok(vec![
        copied.to_string(),
        sum.to_string(),
        code(bad.finish().await),
    ])
}

async fn all(client: &mut Client) -> Seen {
    client.batch_execute("TRUNCATE numbers").await?;
    let mut seen = queries(client).await?;
    seen.extend(pipeline(client).await?);
    seen.extend(transactions(client).await?);
    seen.extend(copies(client).await?);
    Ok(seen)
}

async fn each_feature_gives_the_result_of_a_plain_loan(route: &Route) {
    let types = "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (n int, m mood)";
    route.cluster.sql(types).await;
    let pool = route.pool(1);
    let expected = all(&mut pool.get().await.unwrap()).await.unwrap();
    let stored = route.numbers().await;
    let tenant = pool.scope().set("app.tenant", 1);
    for db in [
        pool.scope(),
        pool.scope().exactly_once(),
        tenant
            .clone()
            .isolation_level(IsolationLevel::RepeatableRead),
        tenant.exactly_once(),
    ] {
        let seen = ends(db.run(async |client| Ok::<_, mendpool::Error>(all(client).await?))).await;
        assert_eq!(seen.unwrap(), expected, "{db:?}");
        assert_eq!(route.numbers().await, stored, "{db:?}");
    }
}

async fn some_statements_need_a_plain_loan(route: &Route) {
    let pool = route.pool(1);
    for sql in ["VACUUM numbers", "CREATE INDEX CONCURRENTLY ON numbers (n)"] {
        let scoped = pool.scope().set("app.tenant", 1).get().await.unwrap();
        assert_eq!(code(scoped.batch_execute(sql).await), "25001");
        drop(scoped);
        pool.scope()
            .get()
            .await
            .unwrap()
            .batch_execute(sql)
            .await
            .unwrap();
    }
}
