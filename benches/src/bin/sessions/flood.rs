//! What notifications cost that the app does not read.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::report::table;
use mendpool::postgres::ListenEvent;
use mendpool::{PgPool, PoolConfig};
use peak_alloc::PeakAlloc;
use sqlx::postgres::PgListener;
use testkit::Cluster;
use tokio::time::sleep;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// A megabyte is the payload of one transaction.
const MEGABYTES: usize = 280;
const QUEUE_BYTES: f64 = 8.0 * 1024.0 * 1024.0 * 1024.0;

pub async fn run() -> Result<()> {
    println!("{MEGABYTES} MB of notifications that nobody reads.\n");
    let mut rows = Vec::new();
    for payload in [7000, 100] {
        let cluster = Cluster::start().await;
        let pool = PgPool::new(&cluster.url(), PoolConfig::default())?;
        let mut ours = pool.listen(["a"]).await?;
        rows.push(flood(&cluster, "mendpool", payload).await?);
        ensure!(matches!(ours.recv().await?, ListenEvent::Gap), "no gap");
        pool.close().await;

        let mut theirs = PgListener::connect(&cluster.url()).await?;
        theirs.listen("a").await?;
        rows.push(flood(&cluster, "sqlx", payload).await?);
    }
    let header = [
        "Listener",
        "Payload, bytes",
        "Peak heap, MB",
        "Peak queue, MB",
        "Left in it, MB",
    ];
    table(&header, rows);
    Ok(())
}

async fn flood(cluster: &Cluster, listener: &str, payload: usize) -> Result<Vec<String>> {
    let client = cluster.client().await;
    let queued = async || -> Result<f64> {
        let sql = "SELECT pg_notification_queue_usage()";
        Ok(client.query_one(sql, &[]).await?.get::<_, f64>(0) * QUEUE_BYTES)
    };
    let count = 1_000_000_usize.div_ceil(payload);
    let send = format!(
        "SELECT count(pg_notify('a', rpad(n::text, {payload}))) FROM generate_series(1, {count}) n"
    );
    let (before, mut peak) = (HEAP.current_usage(), 0.0_f64);
    HEAP.reset_peak_usage();
    for _ in 0..MEGABYTES {
        client.batch_execute(&send).await?;
        peak = peak.max(queued().await?);
    }
    sleep(Duration::from_secs(2)).await;
    let grown = HEAP.peak_usage().saturating_sub(before) as f64;
    let figures = [grown, peak, queued().await?].map(|bytes| format!("{:.1}", bytes / 1e6));
    Ok([
        [listener.to_owned(), payload.to_string()].as_slice(),
        &figures,
    ]
    .concat())
}
