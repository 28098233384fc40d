//! An enum or a composite type is altered, which changes no description.

use futures_util::future::try_join_all;
use mendpool::postgres::Pooler;
use mendpool::tokio_postgres::Row;
use mendpool::tokio_postgres::types::{Kind, Type};
use mendpool::{Error, Outcome, PgPool, Pool, Postgres};
use testkit::{Logs, PgPoolII, eventually};

use super::migrate;
use crate::route::{Route, on_both_routes};
use crate::support::{cluster, config, ends, told};

on_both_routes![
    a_changed_type_is_seen_by_the_next_call,
    a_borrower_is_failed_over_fields_and_not_over_labels,
    a_new_label_neither_fails_nor_repeats_a_call,
    a_long_loan_heals_and_leaves_the_others_alone,
    a_transaction_may_alter_a_type_that_it_has_read,
    a_new_statement_knows_a_new_label,
    query_typed_is_never_given_old_fields,
];

const TYPES: &str = "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (a int, m mood)";
const PAIRS: &str = "SELECT NULL::pair[]";

/// All that the driver knows of a type.
fn outline(ty: &Type) -> String {
    let inner = match ty.kind() {
        Kind::Array(member) => return outline(member),
        Kind::Enum(labels) => labels.join(" "),
        Kind::Composite(fields) => (fields.iter())
            .map(|field| format!("{} {};", field.name(), outline(field.type_())))
            .collect(),
        _ => return ty.name().into(),
    };
    format!("{}({inner})", ty.name())
}

async fn a_changed_type_is_seen_by_the_next_call(route: &Route) {
    route.cluster.sql(TYPES).await;
    let pool = route.pool(2);
    for (change, known) in [
        ("", "pair(a int4;m mood(calm);)"),
        (
            "ALTER TYPE pair RENAME ATTRIBUTE a TO b",
            "pair(b int4;m mood(calm);)",
        ),
        (
            "ALTER TYPE mood ADD VALUE 'glad'",
            "pair(b int4;m mood(calm glad);)",
        ),
        (
            "ALTER TYPE mood RENAME TO state",
            "pair(b int4;m state(calm glad);)",
        ),
        ("ALTER TYPE pair DROP ATTRIBUTE m", "pair(b int4;)"),
    ] {
        migrate(&route.cluster, change).await;
        let rows = try_join_all((0..4).map(|_| pool.query_one(PAIRS, &[])));
        for row in rows.await.unwrap() {
            assert_eq!(outline(row.columns()[0].type_()), known);
        }
    }
    assert_eq!(pool.status().closed, 0);
}

async fn a_borrower_is_failed_over_fields_and_not_over_labels(route: &Route) {
    route.cluster.sql(TYPES).await;
    let pool = route.pool(1);
    // Not even a new statement has the driver look a type up again.
    let known = async || {
        let row = pool.get().await?.query_one(PAIRS, &[]).await?;
        Ok::<_, Error>(outline(row.columns()[0].type_()))
    };
    known().await.unwrap();
    migrate(&route.cluster, "ALTER TYPE mood ADD VALUE 'glad'").await;
    let has_healed = || async { known().await.unwrap().contains("glad") };
    eventually("the new label is known", has_healed).await;
    migrate(&route.cluster, "ALTER TYPE pair RENAME ATTRIBUTE a TO b").await;
    assert_eq!(told(known().await).1, Outcome::NotApplied);
    assert!(known().await.unwrap().starts_with("pair(b"));
}

async fn a_new_label_neither_fails_nor_repeats_a_call(route: &Route) {
    // Like a write to a foreign table, this has an effect and takes no transaction id.
    const COUNT: &str = "SELECT NULL::mood, nextval('runs')";
    let schema = format!("{TYPES}; CREATE SEQUENCE runs CACHE 1; SELECT nextval('runs')");
    route.cluster.sql(&schema).await;
    let db = route.pool(1).scope();
    for (n, db) in [db.clone(), db.max_attempts(1)].into_iter().enumerate() {
        let before: i64 = db.query_one(COUNT, &[]).await.unwrap().get(1);
        migrate(&route.cluster, &format!("ALTER TYPE mood ADD VALUE 'a{n}'")).await;
        db.query_one(COUNT, &[]).await.unwrap();
        db.query_one(COUNT, &[]).await.unwrap();
        migrate(&route.cluster, &format!("ALTER TYPE mood ADD VALUE 'b{n}'")).await;
        let last = db.transaction(async |tx| tx.query_one(COUNT, &[]).await);
        assert_eq!(last.await.unwrap().get::<_, i64>(1), before + 3);
    }
}

async fn a_long_loan_heals_and_leaves_the_others_alone(route: &Route) {
    let logs = Logs::of(route.name());
    route.cluster.sql(TYPES).await;
    let worker = route.pool(1).get().await.unwrap();
    let kept = worker.prepare("SELECT NULL::mood").await.unwrap();
    worker.query(PAIRS, &[]).await.unwrap();
    worker.query(&kept, &[]).await.unwrap();

    route
        .cluster
        .sql("ALTER TYPE pair ADD ATTRIBUTE b int")
        .await;
    let mut errors = 0;
    for _ in 0..5 {
        migrate(&route.cluster, "").await;
        errors += usize::from(worker.query(PAIRS, &[]).await.is_err());
    }
    route.cluster.sql("ALTER TYPE mood ADD VALUE 'glad'").await;
    for _ in 0..5 {
        migrate(&route.cluster, "").await;
        worker.query(&kept, &[]).await.unwrap();
    }
    let clearings = logs.all().concat().matches("is stale").count();
    assert_eq!((errors, clearings), (1, 2));
}

async fn a_transaction_may_alter_a_type_that_it_has_read(route: &Route) {
    route.cluster.sql(TYPES).await;
    let pool = route.pool(1);
    let work = pool.transaction(async |tx| {
        tx.query(PAIRS, &[]).await?;
        tx.batch_execute("ALTER TYPE pair DROP ATTRIBUTE m").await?;
        tx.query_one(PAIRS, &[]).await
    });
    let row = work.await.unwrap();
    assert_eq!(outline(row.columns()[0].type_()), "pair(a int4;)");
}

async fn a_new_statement_knows_a_new_label(route: &Route) {
    route.cluster.sql(TYPES).await;
    let pool = route.pool(1);
    pool.query(PAIRS, &[]).await.unwrap();
    migrate(&route.cluster, "ALTER TYPE mood ADD VALUE 'glad'").await;
    let row = pool.query_one("SELECT NULL::mood", &[]).await.unwrap();
    assert_eq!(outline(row.columns()[0].type_()), "mood(calm glad)");
}

async fn query_typed_is_never_given_old_fields(route: &Route) {
    route.cluster.sql(TYPES).await;
    typed_queries_heal(&route.pool(1), async |ddl| {
        migrate(&route.cluster, ddl).await
    })
    .await;
    assert_eq!(route.numbers().await, [1]);
}

async fn typed_queries_heal(pool: &PgPool, change: impl AsyncFn(&str)) {
    let known = |rows: Vec<Row>| outline(rows[0].columns()[0].type_());
    let client = pool.get().await.unwrap();
    let borrowed = async || client.query_typed(PAIRS, &[]).await.map(known).ok();
    borrowed().await.unwrap();
    change("ALTER TYPE pair DROP ATTRIBUTE m, ADD ATTRIBUTE b int").await;
    let right = Some("pair(a int4;b int4;)".to_owned());
    assert_eq!([borrowed().await, borrowed().await], [None, right]);

    // What does not return the type goes on undisturbed.
    change("ALTER TYPE pair DROP ATTRIBUTE a").await;
    for sql in ["VACUUM numbers", "INSERT INTO numbers VALUES (1)"] {
        client.query_typed(sql, &[]).await.unwrap();
    }
    assert_eq!(borrowed().await.unwrap(), "pair(b int4;)");
    drop(client);

    change("ALTER TYPE pair RENAME ATTRIBUTE b TO c").await;
    let work =
        pool.transaction(async |tx| Ok::<_, Error>(tx.client().query_typed(PAIRS, &[]).await?));
    assert_eq!(known(work.await.unwrap()), "pair(c int4;)");
}

/// It sends the look-ups to its primary, and the query to its standby.
#[tokio::test]
async fn pgpool_hides_no_changed_type() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let pgpool = PgPoolII::start(&[(&primary, 0), (&standby, 1)]).await;
    let change = async |ddl: &str| {
        primary.sql(ddl).await;
        standby.wait_for_replay(&primary).await;
        migrate(&primary, "").await;
    };
    for pooler in [Pooler::Session, Pooler::Transaction] {
        let postgres = Postgres::new(&pgpool.url()).unwrap().pooler(pooler);
        let pool = Pool::with_backend(postgres, config("pgpool_types").max_size(1)).unwrap();
        change(&format!("DROP TYPE IF EXISTS pair, mood; {TYPES}")).await;
        pool.query_one(PAIRS, &[]).await.unwrap();
        let mut field = String::from("a");
        let mut rename = async || {
            change(&format!(
                "ALTER TYPE pair RENAME ATTRIBUTE {field} TO {field}a"
            ))
            .await;
            field.push('a');
            format!("pair({field} int4;m mood(calm);)")
        };
        let known = |row: Row| outline(row.columns()[0].type_());

        for db in [pool.scope(), pool.scope().set("app.tenant", 1)] {
            let right = rename().await;
            assert_eq!(known(ends(db.query_one(PAIRS, &[])).await.unwrap()), right);
            // An error that is ignored fails the transaction, whether or not that has begun.
            for has_begun in [false, true] {
                let right = rename().await;
                let work = db.transaction(async |tx| {
                    if has_begun {
                        tx.batch_execute("SELECT 1").await?;
                    }
                    Ok::<_, Error>(tx.query_one(PAIRS, &[]).await.ok())
                });
                assert_eq!(ends(work).await.unwrap().map(known), Some(right));
            }
        }

        let right = rename().await;
        let client = pool.get().await.unwrap();
        let borrowed = async || ends(client.query_one(PAIRS, &[])).await.map(known).ok();
        assert_eq!([borrowed().await, borrowed().await], [None, Some(right)]);
        drop(client);

        change(&format!("DROP TYPE pair, mood; {TYPES}")).await;
        ends(typed_queries_heal(&pool, &change)).await;
        assert_eq!(pool.status().closed, 0);
    }
}
