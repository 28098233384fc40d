//! A connection is lost in a transaction, and its backend lives on with a row lock.

use std::time::Duration;

use mendpool::{Error, PgPool};
use testkit::{Cluster, Mode, Proxy, Withheld, eventually};
use tokio::time::sleep;

use crate::support::{cluster, config, ends, pool};

const UPDATE: &str = "UPDATE numbers SET n = n + 1";
const IS_LOCKED: &str =
    "SELECT count(*) = 0 FROM (SELECT FROM numbers FOR UPDATE SKIP LOCKED) free";

async fn start(name: &str) -> (Cluster, Proxy, PgPool) {
    let cluster = cluster().await;
    cluster.sql("INSERT INTO numbers VALUES (0)").await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config(name));
    (cluster, proxy, pool)
}

/// Loses a borrowed connection that holds the lock. `just_before` runs while it still works.
async fn strand(proxy: &Proxy, pool: &PgPool, just_before: impl FnOnce()) {
    let client = pool.get().await.unwrap();
    let locking = format!("BEGIN; {UPDATE}");
    client.batch_execute(&locking).await.unwrap();
    just_before();
    proxy.withhold_request(b"'lost'", Withheld::WholePiece, None);
    client.batch_execute("SELECT 'lost'").await.unwrap_err();
}

async fn until_unlocked(cluster: &Cluster) {
    eventually("the lock is free", || async {
        !cluster.value::<bool>(IS_LOCKED).await
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_is_lost_as_soon_as_it_opens_is_pursued() {
    let (cluster, proxy, pool) = start("orphan_young").await;
    for _ in 0..5 {
        // This one keeps the watchdog's task going, so the next is lost between two of its looks.
        let _older = pool.get().await.unwrap();
        strand(&proxy, &pool, || ()).await;
        until_unlocked(&cluster).await;
    }
}

#[tokio::test]
async fn a_terminate_that_is_cut_is_sent_again() {
    let (cluster, proxy, pool) = start("terminate_cut").await;
    let first_run = std::sync::Once::new();
    let call = pool.transaction(async |tx| {
        tx.execute(UPDATE, &[]).await?;
        first_run.call_once(|| {
            // Leaves time to set the second fault.
            proxy.connect_delay(Duration::from_millis(500));
            proxy.withhold_request(b"'lost'", Withheld::WholePiece, None);
        });
        let lost = tx.batch_execute("SELECT 'lost'").await;
        if lost.is_err() {
            proxy.withhold_request(b"pg_terminate_backend", Withheld::WholePiece, None);
        }
        lost?;
        Ok::<_, Error>(())
    });
    ends(call).await.unwrap();
    assert_eq!(cluster.numbers().await, [1]);
}

#[tokio::test]
async fn an_idle_pool_goes_on_trying_while_the_server_is_out_of_reach() {
    let (cluster, proxy, pool) = start("orphan_unreached").await;
    strand(&proxy, &pool, || proxy.on_connect(Mode::CloseMidHandshake)).await;
    eventually("a login fails", || async { proxy.attempts() > 1 }).await;
    sleep(Duration::from_secs(1)).await;
    assert!(cluster.value::<bool>(IS_LOCKED).await);
    proxy.on_connect(Mode::Forward);
    until_unlocked(&cluster).await;

    // With the backend gone, the pool is quiet again.
    let attempts = proxy.attempts();
    sleep(Duration::from_secs(5)).await;
    assert_eq!(proxy.attempts(), attempts);
}

#[tokio::test]
async fn another_server_at_the_address_does_not_end_the_pursuit() {
    let (cluster, proxy, pool) = start("orphan_elsewhere").await;
    let standby = cluster.standby().await;
    strand(&proxy, &pool, || proxy.point_to(standby.addr())).await;
    eventually("the standby is asked", || async { proxy.attempts() > 1 }).await;
    proxy.point_to(cluster.addr());
    until_unlocked(&cluster).await;
}

#[tokio::test]
async fn a_pool_that_is_dropped_stops_trying() {
    let (_cluster, proxy, pool) = start("orphan_dropped").await;
    strand(&proxy, &pool, || proxy.on_connect(Mode::CloseMidHandshake)).await;
    drop(pool);
    sleep(Duration::from_secs(5)).await;
    let attempts = proxy.attempts();
    sleep(Duration::from_secs(5)).await;
    assert_eq!(proxy.attempts(), attempts);
}
