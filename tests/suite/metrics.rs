//! What Prometheus sees.

mod statsd;

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use mendpool::{ErrorKind, PoolConfig};
use testkit::{Cluster, Scrape, Shutdown, eventually, free_port, http_get};

use crate::support::{config, pool, scrape, warm};

async fn reaches(metric: &str, labels: &[(&str, &str)], expected: f64) {
    let what = format!("{metric}{labels:?} is {expected}");
    let (_, pool) = labels.iter().find(|(key, _)| *key == "pool").unwrap();
    eventually(&what, || async {
        scrape(pool).value(metric, labels) == Some(expected)
    })
    .await;
}

#[tokio::test]
async fn the_gauges_follow_the_pool() {
    let cluster = Cluster::start().await;
    let endpoint = cluster.addr().to_string();
    let labels = [("pool", "gauges"), ("endpoint", endpoint.as_str())];
    let pool = pool(
        &cluster.url(),
        config("gauges")
            .max_size(3)
            .reap_interval(Duration::from_millis(50)),
    );
    warm(&pool, 3).await;
    let held = pool.get().await.unwrap();
    for (metric, expected) in [
        ("mendpool_size", 3.0),
        ("mendpool_available", 2.0),
        ("mendpool_max_size", 3.0),
        ("mendpool_up", 1.0),
        ("mendpool_connections_opened_total", 3.0),
        ("mendpool_acquire_seconds_count", 4.0),
        ("mendpool_hold_seconds_count", 3.0),
    ] {
        reaches(metric, &labels, expected).await;
    }
    for metric in [
        "mendpool_connection_avg_age_seconds",
        "mendpool_connection_avg_idle_seconds",
    ] {
        eventually(metric, || async {
            scrape("gauges").value(metric, &labels) > Some(0.2)
        })
        .await;
    }

    drop(held);
    cluster.stop(Shutdown::Fast).await;
    reaches(
        "mendpool_resets_total",
        &[labels[0], ("reason", "shutdown")],
        1.0,
    )
    .await;
    reaches("mendpool_size", &labels, 0.0).await;
    pool.get_timeout(Duration::from_millis(10))
        .await
        .unwrap_err();
    let (served, ()) = tokio::join!(pool.get(), async {
        reaches("mendpool_waiting", &labels, 1.0).await;
        reaches("mendpool_up", &labels, 0.0).await;
        cluster.start_again().await;
    });
    reaches("mendpool_up", &labels, 1.0).await;
    drop(served.unwrap());

    pool.close().await;
    let (status, scrape) = (pool.status(), scrape("gauges"));
    for (metric, total) in [
        ("mendpool_connections_closed_total", status.closed),
        ("mendpool_connect_errors_total", status.connect_errors),
        ("mendpool_acquire_timeouts_total", status.acquire_timeouts),
    ] {
        assert!(total > 0, "{metric}");
        assert_eq!(scrape.sum(metric, &labels), total as f64, "{metric}");
    }
    for gauge in [
        "mendpool_size",
        "mendpool_max_size",
        "mendpool_up",
        "mendpool_connection_avg_age_seconds",
    ] {
        assert_eq!(scrape.value(gauge, &labels), Some(0.0), "{gauge}");
    }
}

#[tokio::test]
async fn two_pools_do_not_overwrite_each_other() {
    let cluster = Cluster::start().await;
    let [twin, other_twin, single] =
        ["twins", "twins", "single \"one\""].map(|name| pool(&cluster.url(), config(name)));
    for (pool, size) in [(&twin, 1), (&other_twin, 2), (&single, 4)] {
        warm(pool, size).await;
    }
    reaches("mendpool_size", &[("pool", "twins")], 3.0).await;
    reaches("mendpool_size", &[("pool", "single \"one\"")], 4.0).await;
    drop(twin);
    reaches("mendpool_size", &[("pool", "twins")], 2.0).await;
    reaches(
        "mendpool_connections_opened_total",
        &[("pool", "twins")],
        3.0,
    )
    .await;
}

/// A process has one recorder, so this test runs again in a process of its own.
#[tokio::test]
async fn serve_works_when_it_comes_after_the_pool() {
    const ALONE: &str = "MENDPOOL_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again
            .env(ALONE, "1")
            .arg("serve_works_when_it_comes_after_the_pool")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains("1 passed"), "{printed}");
    }
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), PoolConfig::default());
    warm(&pool, 2).await;

    let addr = SocketAddr::from(([127, 0, 0, 1], free_port()));
    assert_eq!(
        mendpool::prometheus::serve(cluster.addr())
            .unwrap_err()
            .kind(),
        ErrorKind::Config
    );
    mendpool::prometheus::serve(addr).unwrap();
    assert_eq!(
        mendpool::prometheus::install().unwrap_err().kind(),
        ErrorKind::Config
    );
    eventually("everything is exported", || async {
        drop(pool.get().await.unwrap());
        let (_, body) = http_get(addr, "/metrics").await;
        let scrape = Scrape::parse(&body);
        let labels = [("pool", "default")];
        body.contains("# HELP mendpool_size ")
            && scrape.value("mendpool_size", &labels) == Some(pool.status().size as f64)
            && scrape.value("mendpool_connections_opened_total", &labels) >= Some(2.0)
            && scrape.value("mendpool_hold_seconds_bucket", &[("le", "60")]) > Some(0.0)
    })
    .await;
}
