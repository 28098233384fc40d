//! Times reads on a replica, and through its outages, and prints Markdown.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::report::{Samples, millis, table};
use clap::Parser;
use futures_util::future::try_join_all;
use mendpool::postgres::Scope;
use mendpool::{PgPool, PoolConfig};
use testkit::{Cluster, Mode, Proxy};
use tokio::time::{Instant, sleep, timeout};

const READ: &str = "SELECT n, pg_is_in_recovery() FROM counter";
const WRITE: &str = "UPDATE counter SET n = n + 1 RETURNING n";
const REPLAY_DELAY: Duration = Duration::from_millis(30);
/// How long a silent dial takes. The rounds' outages end at moments spread over this time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LENGTH: Duration = Duration::from_secs(10);

/// Times reads on a replica, and through its outages. Fails if a read fails or is stale.
#[derive(Parser)]
struct Options {
    /// The rounds of an outage run at once, each with servers of its own.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[derive(Clone, Copy, Debug)]
enum Outage {
    Refuses,
    AcceptsAndStaysSilent,
    FreezesWithOpenConnections,
}

#[derive(Clone, Copy, Debug)]
enum Freshness {
    AnyLag,
    MaxLagOfOneSecond,
    AfterEachWriteAtOnce,
    AfterEachWriteOnceReplayed,
}

struct Stage {
    primary: PgPool,
    reads: Scope,
    link: Proxy,
    standby: Cluster,
    _cluster: Cluster,
}

#[tokio::main]
async fn main() -> Result<()> {
    let rounds = Options::parse().rounds;
    let mut rows = Vec::new();
    for outage in [
        Outage::Refuses,
        Outage::AcceptsAndStaysSilent,
        Outage::FreezesWithOpenConnections,
    ] {
        let round = |n| ride_out(outage, CONNECT_TIMEOUT * n / rounds);
        let times = try_join_all((0..rounds).map(round)).await?;
        let cell = |column: usize| Samples::of(&times, |times| times[column].as_secs_f64()).show(2);
        rows.push(vec![format!("{outage:?}"), cell(0), cell(1)]);
    }
    table(&["The replica", "20 reads, s", "Back after, s"], rows);

    let stage = Stage::new().await?;
    let delay = REPLAY_DELAY.as_millis();
    stage.standby.set("recovery_min_apply_delay", delay).await;
    let mut rows = Vec::new();
    for freshness in [
        Freshness::AnyLag,
        Freshness::MaxLagOfOneSecond,
        Freshness::AfterEachWriteAtOnce,
        Freshness::AfterEachWriteOnceReplayed,
    ] {
        rows.push(stage.write_and_read(freshness).await?);
    }
    table(&["Terms", "Reads", "On the replica, %", "Time, ms"], rows);
    Ok(())
}

/// The time of 20 reads in a row, and from the replica's return until it serves one.
async fn ride_out(outage: Outage, length: Duration) -> Result<[Duration; 2]> {
    let stage = Stage::new().await?;
    let db = stage.reads.clone().after(stage.primary.position().await?);
    until_served(&db).await?;
    match outage {
        Outage::Refuses => stage.refuse_or_hold(Mode::Refuse),
        Outage::AcceptsAndStaysSilent => stage.refuse_or_hold(Mode::Hold),
        Outage::FreezesWithOpenConnections => stage.standby.freeze(),
    }
    let began = Instant::now();
    for _ in 0..20 {
        read(&db).await?;
    }
    let twenty_reads = began.elapsed();
    ensure!(timeout(length, until_served(&db)).await.is_err());
    stage.link.on_connect(Mode::Forward);
    stage.standby.thaw();
    let returned = Instant::now();
    timeout(6 * CONNECT_TIMEOUT, until_served(&db)).await??;
    Ok([twenty_reads, returned.elapsed()])
}

/// The counter, and whether a replica served it.
async fn read(db: &Scope) -> Result<(i64, bool)> {
    let row = db.query_one(READ, &[]).await?;
    Ok((row.get(0), row.get(1)))
}

async fn until_served(db: &Scope) -> Result<()> {
    while !read(db).await?.1 {
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

impl Stage {
    async fn new() -> Result<Self> {
        let cluster = Cluster::start().await;
        let counter = "CREATE TABLE counter AS SELECT 0::int8 AS n";
        cluster.sql(counter).await;
        let standby = cluster.standby().await;
        let link = Proxy::start(standby.addr()).await;
        let primary = PgPool::new(&cluster.url(), PoolConfig::default())?;
        let replicas = PgPool::new(&link.url(), PoolConfig::default())?;
        Ok(Self {
            reads: primary.scope().replicas(&replicas),
            primary,
            link,
            standby,
            _cluster: cluster,
        })
    }

    fn refuse_or_hold(&self, mode: Mode) {
        self.link.on_connect(mode);
        self.link.cut();
    }

    async fn write_and_read(&self, freshness: Freshness) -> Result<Vec<String>> {
        let (began, mut reads) = (Instant::now(), Vec::new());
        while began.elapsed() < LENGTH {
            let written: i64 = self.primary.query_one(WRITE, &[]).await?.get(0);
            let (position, db) = (self.primary.position().await?, self.reads.clone());
            let (db, at_least, pause) = match freshness {
                Freshness::AnyLag => (db, 0, Duration::ZERO),
                Freshness::MaxLagOfOneSecond => {
                    (db.max_lag(Duration::from_secs(1)), 0, Duration::ZERO)
                }
                Freshness::AfterEachWriteAtOnce => (db.after(position), written, Duration::ZERO),
                Freshness::AfterEachWriteOnceReplayed => {
                    (db.after(position), written, 2 * REPLAY_DELAY)
                }
            };
            sleep(pause).await;
            let asked = Instant::now();
            let (seen, on_replica) = read(&db).await?;
            ensure!(seen >= at_least, "a stale read");
            reads.push((asked.elapsed(), on_replica));
        }
        let served = reads.iter().filter(|(_, on_replica)| *on_replica).count();
        Ok(vec![
            format!("{freshness:?}"),
            reads.len().to_string(),
            format!("{:.1}", 100.0 * served as f64 / reads.len() as f64),
            format!("{:.2}", Samples::of(&reads, |read| millis(read.0)).median()),
        ])
    }
}
