//! What the statement cache keeps on the server.

use mendpool::PgPool;

use crate::support::{backend_pid, cluster, config, pool, pool_without_cleaning};

/// About 17 kB of SQL, and over a megabyte once it is prepared.
fn bulk_insert(batch: usize) -> String {
    let rows: Vec<_> = (0..1000)
        .map(|row| format!("({batch}, {row}, 'text')"))
        .collect();
    format!("INSERT INTO bulk VALUES {}", rows.join(", "))
}

async fn prepared(pool: &PgPool, start: &str) -> usize {
    let sql = "SELECT FROM pg_prepared_statements WHERE starts_with(statement, $1)";
    pool.get()
        .await
        .unwrap()
        .query(sql, &[&start])
        .await
        .unwrap()
        .len()
}

/// Checks the count of statements and, on Linux, the backend's private memory.
async fn assert_backend_is_small(pool: &PgPool) {
    assert!(prepared(pool, "INSERT").await <= 40);
    if cfg!(target_os = "linux") {
        let pid = backend_pid(&pool.get().await.unwrap()).await;
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let field = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"));
        let kilobytes: usize = field
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse()
            .unwrap();
        println!("the backend holds {kilobytes} kB");
        assert!(kilobytes < 100_000);
    }
}

#[tokio::test]
async fn large_statements_do_not_pile_up_on_the_server() {
    let cluster = cluster().await;
    cluster
        .sql("CREATE UNLOGGED TABLE bulk (a int8, b int8, c text)")
        .await;
    let pool = pool(&cluster.url(), config("large_statements").max_size(1));
    pool.query("TABLE numbers", &[]).await.unwrap();
    for batch in 0..400 {
        pool.execute(&bulk_insert(batch), &[]).await.unwrap();
    }
    assert_backend_is_small(&pool).await;
    assert_eq!(
        (
            prepared(&pool, "INSERT").await,
            prepared(&pool, "TABLE").await
        ),
        (0, 1)
    );

    pool.execute(&bulk_insert(399), &[]).await.unwrap();
    assert_eq!(
        prepared(&pool, "INSERT").await,
        1,
        "one that comes again is kept"
    );

    for batch in 0..150 {
        let client = pool.get().await.unwrap();
        let statement = client.prepare_cached(&bulk_insert(batch)).await.unwrap();
        client.execute(&statement, &[]).await.unwrap();
    }
    assert_backend_is_small(&pool).await;
}

#[tokio::test]
async fn statements_that_are_not_cached_do_not_count() {
    let cluster = cluster().await;
    let pool = pool(
        &cluster.url(),
        config("uncached").max_size(1).statement_cache_size(4),
    );
    pool.query("TABLE numbers", &[]).await.unwrap();
    let huge = format!("SELECT '{}'", "x".repeat(1 << 20));
    let call = pool.transaction(async |tx| {
        // A kept row holds its statement open. Those statements must not count towards the cache's
        // limit.
        let mut kept = Vec::new();
        for _ in 0..100 {
            tx.execute("INSERT INTO numbers VALUES (1)", &[]).await?;
            kept.push(tx.query_one("SELECT 1", &[]).await?);
        }
        tx.execute(&huge, &[]).await
    });
    call.await.unwrap();
    assert_eq!(prepared(&pool, "TABLE").await, 1);
}

#[tokio::test]
async fn a_temporary_table_for_each_request_clears_no_cache() {
    let cluster = cluster().await;
    let pool = pool_without_cleaning(&cluster.url(), config("temporary").max_size(2));
    let other = pool.get().await.unwrap();
    for (sql, clears) in [
        ("DROP TABLE numbers", true),
        ("CREATE TEMP TABLE t (a int); DROP TABLE t", false),
        ("CREATE TEMP TABLE t (a int)", false),
        ("CREATE UNIQUE INDEX ON t (a)", false),
        ("DROP TABLE IF EXISTS t", false),
        ("DROP TABLE IF EXISTS t; CREATE TABLE t ()", true),
    ] {
        other.prepare_cached("SELECT 1").await.unwrap();
        let run = pool.run("ddl", async |client| client.batch_execute(sql).await);
        run.await.unwrap();
        assert_eq!(other.statement_cache.size() == 0, clears, "{sql}");
    }
}
