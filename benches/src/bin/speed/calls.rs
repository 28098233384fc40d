//! Throughput and latency of small calls.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::in_memory::InMemory;
use bench::peer::{ECHO, Kind, Peer};
use bench::report::{Samples, millis, table};
use testkit::{PgBouncer, Proxy};

use crate::load::turn;
use crate::{Bench, plain};

pub const CONNECTIONS: usize = 8;

#[derive(Clone, Copy)]
pub enum Path {
    Cached,
    Text,
    /// The same behind PgBouncer in transaction mode.
    Pooler,
}

#[derive(Clone, Copy)]
pub enum Link {
    Loopback,
    Delayed,
}

impl Link {
    /// The URL to use, given the server's and a relay to it, and the link in words.
    pub fn through(self, relay: &Proxy, url: String, delay: Duration) -> (String, String) {
        relay.latency(delay / 2);
        match self {
            Self::Loopback => (url, "on loopback".into()),
            Self::Delayed => (
                relay.url(),
                format!(
                    "through a relay that adds {delay:?} to a round trip. CPU includes the relay's"
                ),
            ),
        }
    }
}

pub async fn compare(bench: &Bench<'_>, path: Path, link: Link, tasks: usize) -> Result<()> {
    let bouncer = match path {
        Path::Pooler => Some(PgBouncer::start_1_24(bench.cluster, "").await),
        Path::Cached | Path::Text => None,
    };
    let (address, url) = match &bouncer {
        Some(bouncer) => (bouncer.addr(), bouncer.url()),
        None => (bench.cluster.addr(), bench.cluster.url()),
    };
    let relay = Proxy::start(address).await;
    let (url, over) = link.through(&relay, url, bench.options.delay);
    let work = match path {
        Path::Cached => "Get, cached statement, return",
        Path::Text => "`query(\"text\")`",
        Path::Pooler => "`query(\"text\")` against `query_typed`, through PgBouncer 1.24",
    };
    println!("{work}: {tasks} at a time on {CONNECTIONS} connections, {over}.\n");

    let mut peers = Vec::new();
    for kind in &bench.pools {
        let peer = kind.build(&plain(url.clone()), CONNECTIONS)?;
        peer.warm(CONNECTIONS, ECHO).await?;
        peers.push(Arc::new(peer));
    }
    let measure = async |peer: &Arc<Peer>| {
        let peer = peer.clone();
        turn(tasks, bench.options.length, move |n| {
            echo(peer.clone(), path, n)
        })
        .await
    };
    let results = bench.alternate(&peers, measure).await?;

    let mut header = vec![
        "Pool",
        "Calls/s",
        "p50, ms",
        "p99, ms",
        "Longest, ms",
        "CPU/call, µs",
    ];
    let mut ours = Vec::new();
    for (kind, title) in [
        (Kind::Mendpool, "mendpool ÷ this"),
        (Kind::MendpoolHooked, "hooked ÷ this"),
        (Kind::MendpoolUncleaned, "uncleaned ÷ this"),
    ] {
        if let Some(index) = bench.position(kind) {
            header.push(title);
            ours.push(&results[index]);
        }
    }
    let rows = bench.pools.iter().zip(&results).map(|(kind, turns)| {
        let mut row = vec![
            kind.to_string(),
            Samples::of(turns, |t| t.per_second).show(0),
            format!("{:.3}", Samples::of(turns, |t| millis(t.p50)).median()),
            format!("{:.3}", Samples::of(turns, |t| millis(t.p99)).median()),
            format!("{:.1}", Samples::of(turns, |t| millis(t.longest)).median()),
            format!("{:.1}", Samples::of(turns, |t| t.cpu_micros).median()),
        ];
        row.extend(
            ours.iter()
                .map(|ours| Samples::ratio(ours, turns, |t| t.per_second).show(2)),
        );
        row
    });
    table(&header, rows);
    Ok(())
}

async fn echo(peer: Arc<Peer>, path: Path, n: i64) -> Result<()> {
    let answer = match path {
        Path::Cached => peer.value(ECHO, n).await?,
        Path::Text => peer.value_from_text(ECHO, n).await?,
        Path::Pooler => peer.value_behind_pooler(ECHO, n).await?,
    };
    ensure!(answer == n, "task {n} got the answer of task {answer}");
    Ok(())
}

pub async fn scale(bench: &Bench<'_>) -> Result<()> {
    const SHAPES: [(usize, usize); 4] = [(1_000, 50), (10_000, 50), (1_000, 500), (10_000, 500)];
    println!("Get, yield, return, on an in-memory backend.\n");
    let measure = async |&(tasks, connections): &(usize, usize)| {
        let pool = InMemory::pool(connections).await?;
        let call = move |_| {
            let pool = pool.clone();
            async move {
                let _held = pool.get().await?;
                tokio::task::yield_now().await;
                Ok(())
            }
        };
        turn(tasks, bench.options.length, call).await
    };
    let results = bench.alternate(&SHAPES, measure).await?;
    let rows = SHAPES.iter().zip(&results).map(|(shape, turns)| {
        vec![
            format!("{} on {}", shape.0, shape.1),
            Samples::of(turns, |t| t.per_second).show(0),
            Samples::of(turns, |t| t.cpu_micros).show(2),
            Samples::ratio(turns, &results[0], |t| t.cpu_micros).show(2),
        ]
    });
    table(
        &[
            "Tasks on connections",
            "Calls/s",
            "CPU/call, µs",
            "CPU ÷ the first",
        ],
        rows,
    );
    Ok(())
}
