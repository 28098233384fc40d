//! Follows the tutorial, step by step, on real servers.

use std::net::SocketAddr;
use std::process::Stdio;

use axum::http::StatusCode;
use mendpool::{Error, ErrorKind, Outcome, PgPool, PoolConfig};
use testkit::{Cluster, Proxy, Scrape, Shutdown, eventually, free_port, http_get, http_post};
use tokio::process::Command;

#[expect(dead_code, reason = "its `main` runs as a process")]
mod page {
    include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
}

/// Makes the role and the database of the first page, and returns their URL.
async fn set_up(cluster: &Cluster, address: SocketAddr) -> String {
    cluster.sql("CREATE ROLE app LOGIN PASSWORD 'secret'").await;
    cluster.sql("CREATE DATABASE app OWNER app").await;
    format!("postgres://app:secret@{address}/app")
}

async fn run_sql(url: &str, blocks: &[&str]) {
    let pool = PgPool::new(url, PoolConfig::default()).unwrap();
    pool.scope().batch_execute(&blocks.concat()).await.unwrap();
    pool.close().await;
}

#[tokio::test]
async fn each_function_of_the_tutorial_does_what_it_says() {
    let cluster = Cluster::builder().with_templates().start().await;
    let url = set_up(&cluster, cluster.addr()).await;
    run_sql(&url, &page::SQL[..1]).await;
    assert_eq!(page::with_deadpool(&url).await.unwrap(), ["from deadpool"]);
    let both = ["from deadpool", "from mendpool"];
    assert_eq!(page::with_mendpool(&url).await.unwrap(), both);

    run_sql(&url, &page::SQL[1..]).await;
    let mut config = deadpool_postgres::Config::new();
    config.url = Some(url.clone());
    let pool = page::from_config(&config).unwrap();
    let [ann, first] = ["ann", "first"].map(|tenant| page::for_tenant(&pool, tenant));
    let id = page::three_ways(&ann).await.unwrap();
    assert_eq!(
        page::generic_code(&ann).await.unwrap(),
        [["two", "three"]; 3]
    );
    assert_eq!(page::with_diesel(&url, "first").await.unwrap(), both);
    assert_eq!(page::total_length(&pool.scope()).await.unwrap(), 0);
    assert_eq!(page::generated_code(&first, id).await.unwrap(), 0);
    assert_eq!(page::generated_code(&ann, id).await.unwrap(), 1);
    assert_eq!(page::total_length(&ann).await.unwrap(), "two".len());

    // The second run would list two drafts, had the first not rolled back.
    page::a_new_note_is_listed(&url).await.unwrap();
    page::a_new_note_is_listed(&url).await.unwrap();

    fn is_generic(_: &impl tokio_postgres::GenericClient) {}
    is_generic(&***pool.get().await.unwrap());

    let missing = pool.query_one("TABLE notes", &[]).await.unwrap_err();
    assert_eq!(page::status(missing), StatusCode::NOT_FOUND);
    let late = Error::from(ErrorKind::TimedOut);
    assert_eq!(page::status(late.clone()), StatusCode::SERVICE_UNAVAILABLE);
    let in_doubt = late.with_outcome(Outcome::Unknown);
    assert_eq!(page::status(in_doubt), StatusCode::INTERNAL_SERVER_ERROR);
}

#[tokio::test]
async fn the_service_stores_each_note_once_through_a_crash_and_a_promotion() {
    let primary = Cluster::builder().with_templates().start().await;
    let address = Proxy::start(primary.addr()).await;
    let url = set_up(&primary, address.addr()).await;
    run_sql(&url, page::SQL).await;
    let standby = primary.sync_standby().await;
    let service = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let _process = Command::new(env!("CARGO_BIN_EXE_tutorial"))
        .env_clear()
        .envs([("DATABASE_URL", url), ("LISTEN", service.to_string())])
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let list = async |tenant: &str| http_get(service, &format!("/notes/{tenant}")).await;
    eventually("it listens", || async { list("ann").await.0 == 200 }).await;
    let add = async |body| assert_eq!(http_post(service, "/notes/ann", body).await.0, 200);

    add("before").await;
    primary.stop(Shutdown::Immediate).await;
    tokio::join!(primary.start_again(), add("in the crash"));
    // This note is committed, but the reply is lost, and then its primary dies.
    address.drop_reply_to(b"COMMIT AND CHAIN");
    address.point_to(standby.addr());
    let failover = async {
        let stored = "SELECT count(*) = 3 FROM notes";
        let copy = format!("postgres://postgres@{}/app", standby.addr());
        let copy = PgPool::new(&copy, PoolConfig::default()).unwrap();
        eventually("the standby has it", || async {
            copy.query_one(stored, &[]).await.unwrap().get(0)
        })
        .await;
        primary.stop(Shutdown::Immediate).await;
        standby.promote().await;
    };
    tokio::join!(failover, add("in the failover"));

    assert_eq!(list("ann").await.1, "before\nin the crash\nin the failover");
    assert_eq!(list("bob").await, (200, String::new()));
    eventually("the metrics show it", || async {
        let metrics = Scrape::parse(&http_get(service, "/metrics").await.1);
        let applied = [("pool", "notes"), ("result", "applied")];
        metrics.sum("mendpool_settlings_total", &applied) >= 1.0
            && metrics.sum("mendpool_resets_total", &[("pool", "notes")]) >= 1.0
    })
    .await;
}
