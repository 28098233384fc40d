//! The memory rows of `speed`, which runs this. It is a program of its own because counting
//! allocations would slow the other rows down.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::bulk::Bulk;
use bench::in_memory::InMemory;
use bench::peer::{ECHO, Kind, Peer};
use bench::report::table;
use clap::{Parser, ValueEnum};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

#[derive(Parser)]
struct Options {
    row: Row,
    url: String,
    pools: Vec<Kind>,
    #[arg(long)]
    prometheus: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    Idle,
    Bulk,
    Waiters,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if options.prometheus {
        mendpool::prometheus::install()?;
    }
    match options.row {
        Row::Idle => idle(&options).await,
        Row::Bulk => bulk(&options).await,
        Row::Waiters => waiters().await,
    }
}

/// The bytes in use, once background tasks have had time to finish.
async fn settled() -> f64 {
    tokio::time::sleep(Duration::from_millis(300)).await;
    HEAP.current_usage() as f64
}

async fn idle(options: &Options) -> Result<()> {
    const CONNECTIONS: usize = 50;
    let mut costs = Vec::new();
    for &kind in &options.pools {
        // The first connection pays for what the pool and the process set up once.
        let peer = kind.build(&options.url, 1 + CONNECTIONS)?;
        peer.warm(1, ECHO).await?;
        let before = settled().await;
        peer.warm(1 + CONNECTIONS, ECHO).await?;
        costs.push((kind, (settled().await - before) / CONNECTIONS as f64));
    }
    let ours = costs.iter().find(|(kind, _)| *kind == Kind::Mendpool);
    let rows = costs.iter().map(|(kind, cost)| {
        let ratio = ours.map_or("–".into(), |(_, ours)| format!("{:.2}", ours / cost));
        vec![kind.to_string(), format!("{cost:.0}"), ratio]
    });
    table(&["Pool", "Bytes per connection", "mendpool ÷ this"], rows);
    Ok(())
}

async fn bulk(options: &Options) -> Result<()> {
    let mut rows = Vec::new();
    for &kind in &options.pools {
        for work in Bulk::ALL {
            let peer = kind.build(&options.url, 1)?;
            peer.warm(1, ECHO).await?;
            let plain = async { work.run(peer.get().await?.client()?).await };
            rows.push(growth(kind, work, plain).await?);
            if let Peer::Mendpool(pool) = &peer {
                pool.create_commit_table().await?;
                let db = pool.scope().set("app.tenant", 1).exactly_once();
                let scoped = async { work.run(&*db.get().await?).await };
                rows.push(growth(format!("{kind}, a scope"), work, scoped).await?);
            }
        }
    }
    table(&["Pool", "Work", "Peak, KiB", "Kept, KiB"], rows);
    Ok(())
}

async fn growth(
    name: impl ToString,
    work: Bulk,
    transfer: impl Future<Output = Result<()>>,
) -> Result<Vec<String>> {
    let before = settled().await;
    HEAP.reset_peak_usage();
    transfer.await?;
    let kib = |bytes: f64| format!("{:.0}", (bytes - before) / 1024.0);
    let (peak, kept) = (kib(HEAP.peak_usage() as f64), kib(settled().await));
    Ok(vec![name.to_string(), format!("{work:?}"), peak, kept])
}

async fn waiters() -> Result<()> {
    let mut rows = Vec::new();
    for count in [1_000, 10_000] {
        let pool = InMemory::pool(1).await?;
        let _held = pool.get().await?;
        let mut waiters = Vec::with_capacity(count);
        let before = settled().await;
        for _ in 0..count {
            let mut waiter = Box::pin(tokio::task::unconstrained(pool.get()));
            _ = futures_util::poll!(&mut waiter);
            waiters.push(waiter);
        }
        let cost = (settled().await - before) / count as f64;
        ensure!(pool.status().waiting == count, "not all of them wait");
        rows.push(vec![count.to_string(), format!("{cost:.0}")]);
    }
    table(&["Waiters", "Bytes per waiter"], rows);
    Ok(())
}
