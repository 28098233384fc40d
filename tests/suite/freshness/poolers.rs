//! Poolers that keep statements, and share them among their clients.

use futures_util::future::try_join_all;
use mendpool::tokio_postgres::types::Type;
use mendpool::{PgPool, Pool, Postgres};
use testkit::{PgBouncer, Rules, StandIn};

use super::migrate;
use crate::route::Route;
use crate::support::{INSERT, cluster, config, pool};

#[tokio::test]
async fn a_tracked_statement_never_takes_a_float_for_an_integer() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start_1_24(&cluster, "server_round_robin = 1").await;
    let tracking = || {
        let postgres = Postgres::new(&bouncer.url()).unwrap();
        let postgres = postgres.pooler_supports_prepared_statements(true);
        Pool::with_backend(postgres, config("tracked").max_size(4)).unwrap()
    };
    let old = tracking();
    old.execute(INSERT, &[&1_i64]).await.unwrap();
    let retype = "TRUNCATE numbers; ALTER TABLE numbers ALTER n TYPE float8";
    migrate(&cluster, retype).await;
    let new = tracking();
    let sleeps = try_join_all((0..4).map(|_| new.execute("SELECT pg_sleep(0.1)", &[])));
    sleeps.await.unwrap();
    let inserts = try_join_all((0..100).map(|_| new.execute(INSERT, &[&1.5_f64])));
    inserts.await.unwrap();
    let right = "SELECT count(*) FROM numbers WHERE n = 1.5";
    assert_eq!(cluster.value::<i64>(right).await, 100);
}

#[tokio::test]
async fn a_pooler_that_keeps_unnamed_statements_is_given_a_new_text() {
    const BIG: i64 = 1 << 40;
    let cluster = cluster().await;
    let odyssey = StandIn::start(cluster.addr(), Rules::Odyssey).await;
    let pool = pool(&odyssey.url(), config("kept_unnamed").max_size(1));
    let widened = async |table: &str| {
        cluster.sql(&format!("CREATE TABLE {table} (n int4)")).await;
        let insert = format!("INSERT INTO {table} VALUES ($1)");
        pool.execute(&insert, &[&1_i32]).await.unwrap();
        let widen = format!("ALTER TABLE {table} ALTER n TYPE int8");
        migrate(&cluster, &widen).await;
        insert
    };
    let borrowed = async |pool: &PgPool, sql: &str| {
        let client = pool.get().await.unwrap();
        client.execute(sql, &[&BIG]).await.is_ok()
    };

    pool.execute(&widened("own").await, &[&BIG]).await.unwrap();

    let insert = widened("borrowed").await;
    let tries = [
        borrowed(&pool, &insert).await,
        borrowed(&pool, &insert).await,
    ];
    assert_eq!(tries, [false, true]);

    let insert = widened("reset").await;
    pool.reset();
    assert!(borrowed(&pool, &insert).await);

    for columns in 1..4 {
        let rows = pool.query("TABLE own", &[]).await.unwrap();
        assert_eq!(rows[0].len(), columns);
        migrate(&cluster, &format!("ALTER TABLE own ADD c{columns} int")).await;
    }
}

#[tokio::test]
async fn tenants_do_not_flood_such_a_pooler() {
    let cluster = cluster().await;
    let odyssey = StandIn::start(cluster.addr(), Rules::Odyssey).await;
    let pool = pool(&odyssey.url(), config("unflooded").max_size(1));
    for tenant in 0..100_i64 {
        let db = pool.scope().set("app.tenant", tenant);
        db.execute(INSERT, &[&tenant]).await.unwrap();
    }
    let kept = pool.query("SELECT FROM pg_prepared_statements", &[]).await;
    assert!((2..20).contains(&kept.unwrap().len()));
}

#[tokio::test]
async fn validating_behind_such_a_pooler_fails_no_sound_statement() {
    let route = Route::odyssey("sound").await;
    let procedure = "CREATE PROCEDURE take(a int8, b int8) LANGUAGE sql AS ''; CREATE ROLE guest";
    route.cluster.sql(procedure).await;
    let all_run = async |pool: PgPool, role: &str| {
        let mut client = pool.get().await.unwrap();
        let tx = client.transaction().await.unwrap();
        tx.batch_execute(&format!("SET LOCAL ROLE {role}"))
            .await
            .unwrap();
        for sql in [
            "SELECT $1 + $2::int8",
            "/* ( */ (VALUES ($1, $2::int8, '$$; ''%s', $a$'$a$)); -- é",
            "; SELECT $1, $2::int8",
            "SELECT $1 a, $2::int8 b INTO TEMP kept",
            "CALL take($1, $2)",
        ] {
            let statement = tx.prepare_typed(sql, &[Type::INT8]).await.unwrap();
            tx.execute(&statement, &[&1_i64, &2_i64]).await.expect(sql);
        }
    };
    let pool = || {
        let postgres = Postgres::new(&route.link.url()).unwrap();
        Pool::with_backend(postgres.clean_on_return(false), route.config()).unwrap()
    };
    all_run(pool(), "postgres").await;

    // As a cancel in the middle of a validation leaves it.
    let (left, db) = ("DO 'BEGIN PREPARE mendpool AS SELECT; END'", pool());
    let work = db.transaction(async |tx| {
        tx.batch_execute(left).await?;
        tx.execute(INSERT, &[&1_i64]).await?;
        let own = "SELECT FROM pg_prepared_statements WHERE from_sql";
        tx.execute(own, &[]).await
    });
    assert_eq!(work.await.unwrap(), 0);

    let revoke = "REVOKE USAGE ON LANGUAGE plpgsql FROM public";
    route.cluster.sql(revoke).await;
    all_run(pool(), "guest").await;
}
