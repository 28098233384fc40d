//! Compares the speed of pools on a throwaway server, and prints Markdown.

mod calls;
mod growth;
mod load;
mod notes;
mod scopes;
mod transfers;

use crate::scopes::Job;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::bulk::Bulk;
use bench::peer::Kind::{self, *};
use clap::Parser;
use testkit::Cluster;

use calls::{Link, Path};

/// Compares the speed of pools on a throwaway server.
#[derive(Parser)]
struct Options {
    /// Runs only the rows with these words in their name, such as `delayed` or `cached-loopback-64`.
    filters: Vec<String>,
    /// Runs only these pools.
    #[arg(long, value_delimiter = ',')]
    pools: Vec<Kind>,
    /// How many turns each pool gets.
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// How long a turn of calls lasts.
    #[arg(long, default_value = "800ms", value_parser = humantime::parse_duration)]
    length: Duration,
    /// What the delayed link adds to a round trip.
    #[arg(long, default_value = "2ms", value_parser = humantime::parse_duration)]
    delay: Duration,
    /// How many tasks call at once, in the rows of scopes.
    #[arg(long, default_value = "64")]
    tasks: NonZeroUsize,
    /// Installs the Prometheus recorder.
    #[arg(long)]
    prometheus: bool,
}

#[derive(Clone, Copy)]
enum Work {
    Calls(Path, Link, usize),
    Scopes(Job, Link),
    Transfer(Bulk),
    Burst,
    Fill,
    Scale,
    /// A row of the `memory` program, and what it shows.
    Memory(&'static str, &'static str),
}

const ALL: &[Kind] = &[
    Mendpool,
    MendpoolHooked,
    MendpoolUncleaned,
    Deadpool,
    DeadpoolVerified,
    DeadpoolClean,
    Bb8,
    Sqlx,
];
const DEFAULTS: &[Kind] = &[Mendpool, Deadpool, Bb8, Sqlx];
const PAIR: &[Kind] = &[Mendpool, Deadpool];

#[rustfmt::skip]
const ROWS: &[(&str, &[Kind], Work)] = &[
    ("cached-delayed-1", ALL, Work::Calls(Path::Cached, Link::Delayed, 1)),
    ("cached-delayed-64", ALL, Work::Calls(Path::Cached, Link::Delayed, 64)),
    ("cached-delayed-1000", ALL, Work::Calls(Path::Cached, Link::Delayed, 1000)),
    ("cached-loopback-1", ALL, Work::Calls(Path::Cached, Link::Loopback, 1)),
    ("cached-loopback-64", ALL, Work::Calls(Path::Cached, Link::Loopback, 64)),
    ("cached-loopback-1000", ALL, Work::Calls(Path::Cached, Link::Loopback, 1000)),
    ("text-delayed-64", PAIR, Work::Calls(Path::Text, Link::Delayed, 64)),
    ("text-loopback-64", PAIR, Work::Calls(Path::Text, Link::Loopback, 64)),
    ("pooler-delayed-1", PAIR, Work::Calls(Path::Pooler, Link::Delayed, 1)),
    ("pooler-delayed-8", PAIR, Work::Calls(Path::Pooler, Link::Delayed, 8)),
    ("pooler-delayed-64", PAIR, Work::Calls(Path::Pooler, Link::Delayed, 64)),
    ("pooler-loopback-64", PAIR, Work::Calls(Path::Pooler, Link::Loopback, 64)),
    ("scope-read-delayed", PAIR, Work::Scopes(Job::TenantRead, Link::Delayed)),
    ("scope-read-loopback", PAIR, Work::Scopes(Job::TenantRead, Link::Loopback)),
    ("scope-write-delayed", PAIR, Work::Scopes(Job::TenantWrite, Link::Delayed)),
    ("scope-write-loopback", PAIR, Work::Scopes(Job::TenantWrite, Link::Loopback)),
    ("scope-transaction-delayed", PAIR, Work::Scopes(Job::Transaction, Link::Delayed)),
    ("scope-transaction-loopback", PAIR, Work::Scopes(Job::Transaction, Link::Loopback)),
    ("borrowed-read-delayed", PAIR, Work::Scopes(Job::GeneratedRead, Link::Delayed)),
    ("borrowed-read-loopback", PAIR, Work::Scopes(Job::GeneratedRead, Link::Loopback)),
    ("borrowed-transaction-delayed", PAIR, Work::Scopes(Job::BorrowedTransaction, Link::Delayed)),
    ("borrowed-transaction-loopback", PAIR, Work::Scopes(Job::BorrowedTransaction, Link::Loopback)),
    ("shared-delayed", PAIR, Work::Scopes(Job::SharedRead, Link::Delayed)),
    ("shared-loopback", PAIR, Work::Scopes(Job::SharedRead, Link::Loopback)),
    ("bulk-rows", PAIR, Work::Transfer(Bulk::Rows)),
    ("bulk-copy-out", PAIR, Work::Transfer(Bulk::CopyOut)),
    ("bulk-copy-in", PAIR, Work::Transfer(Bulk::CopyIn)),
    ("burst", DEFAULTS, Work::Burst),
    ("fill", DEFAULTS, Work::Fill),
    ("scale", &[Mendpool], Work::Scale),
    ("memory-bulk", PAIR, Work::Memory("bulk", "The heap's growth during and after each transfer.")),
    ("memory-waiters", &[Mendpool], Work::Memory("waiters", "Heap per waiting `get()`, with its future.")),
    ("memory-idle", DEFAULTS, Work::Memory("idle", "Heap per idle connection, with one cached statement.")),
];

/// What a row runs with.
struct Bench<'a> {
    options: &'a Options,
    cluster: &'a Cluster,
    pools: Vec<Kind>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let rows = bench::select(ROWS, |row| row.0, &options.filters)?;
    if options.prometheus {
        mendpool::prometheus::install()?;
    }
    let cluster = Cluster::builder().setting("max_connections", 300);
    let cluster = cluster.start().await;
    println!(
        "PostgreSQL {}, {} cores, {} the Prometheus recorder. \
         Medians of {} alternating rounds, with the lowest and the highest in brackets.\n",
        cluster.value::<String>("SHOW server_version").await,
        std::thread::available_parallelism()?,
        if options.prometheus {
            "with"
        } else {
            "without"
        },
        options.rounds,
    );
    for &(name, pools, work) in rows {
        let mut pools = pools.to_vec();
        pools.retain(|kind| options.pools.is_empty() || options.pools.contains(kind));
        if !pools.is_empty() {
            println!("### {name}\n");
            let bench = Bench {
                options: &options,
                cluster: &cluster,
                pools,
            };
            bench.run(work).await.context(name)?;
        }
    }
    Ok(())
}

impl Bench<'_> {
    async fn run(&self, work: Work) -> Result<()> {
        match work {
            Work::Calls(path, link, tasks) => calls::compare(self, path, link, tasks).await,
            Work::Scopes(job, link) => scopes::compare(self, job, link).await,
            Work::Transfer(bulk) => transfers::compare(self, bulk).await,
            Work::Burst => growth::burst(self).await,
            Work::Fill => growth::fill(self).await,
            Work::Scale => calls::scale(self).await,
            Work::Memory(row, about) => self.memory(row, about).await,
        }
    }

    /// Measures each subject once per round, starting one further along each time.
    /// Returns the rounds of each subject.
    async fn alternate<S, T>(
        &self,
        subjects: &[S],
        measure: impl AsyncFn(&S) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
        for round in 0..self.options.rounds.get() {
            for turn in 0..subjects.len() {
                let index = (round + turn) % subjects.len();
                results[index].push(measure(&subjects[index]).await?);
            }
        }
        Ok(results)
    }

    fn position(&self, kind: Kind) -> Option<usize> {
        self.pools.iter().position(|&other| other == kind)
    }

    async fn memory(&self, row: &str, about: &str) -> Result<()> {
        println!("{about}\n");
        let program = std::env::current_exe()?.with_file_name("memory");
        let status = tokio::process::Command::new(&program)
            .args([row, &plain(self.cluster.url())])
            .args(self.pools.iter().map(Kind::to_string))
            .args(self.options.prometheus.then_some("--prometheus"))
            .status()
            .await
            .with_context(|| format!("cannot run {}", program.display()))?;
        ensure!(status.success(), "{}: {status}", program.display());
        Ok(())
    }
}

/// The peers are built without TLS, so no pool may spend a round trip asking for it.
fn plain(url: String) -> String {
    url + "?sslmode=disable"
}
