//! Puts pools through the same faults on throwaway servers, and prints Markdown.

mod app;
mod chart;
mod outcome;
mod scenarios;
mod servers;
mod stage;

use std::num::NonZeroU8;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use bench::peer::Kind::{self, *};
use bench::report::{count_errors, table};
use clap::Parser;
use tokio::sync::Semaphore;

use app::{PACE, WRITERS};
use outcome::{HANG, Outcome};
use stage::{CONNECTIONS, Need};

const POOLS: [Kind; 8] = [
    Mendpool,
    Deadpool,
    DeadpoolVerified,
    DeadpoolTuned,
    Bb8,
    Bb8Tuned,
    Sqlx,
    SqlxTuned,
];
const CHARTED: &str = "stale-dns";

/// Puts pools through the same faults. Fails if mendpool misses what is expected of it.
#[derive(Parser)]
struct Options {
    /// Runs only the scenarios with these words in their name, such as `paused-15` or `black-hole`.
    filters: Vec<String>,
    /// Runs only these pools.
    #[arg(long, value_delimiter = ',')]
    pools: Vec<Kind>,
    /// How many of the scenarios that mostly wait run at once.
    #[arg(long, default_value = "3")]
    jobs: NonZeroU8,
    /// Where `stale-dns` draws its chart, if all pools run.
    #[arg(long, default_value = "docs/failover.svg")]
    chart: PathBuf,
    /// Lists the errors that callers got.
    #[arg(long)]
    errors: bool,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut pools = POOLS.to_vec();
    pools.retain(|kind| options.pools.is_empty() || options.pools.contains(kind));
    let all = scenarios::all();
    let mut chosen = bench::select(&all, |scenario| &scenario.name, &options.filters)?;
    let is_linux_root = std::fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0);
    for skipped in chosen.extract_if(.., |s| s.needs(Need::Cable) && !is_linux_root) {
        println!("Skipping {}: it needs Linux and root.\n", skipped.name);
    }
    print_legend();

    let jobs = Arc::new(Semaphore::new(options.jobs.get().into()));
    let mut runs = Vec::new();
    for &scenario in &chosen {
        let (scenario, pools, jobs) = (scenario.clone(), pools.clone(), jobs.clone());
        let share = if scenario.runs_alone() {
            options.jobs.get()
        } else {
            1
        };
        runs.push(tokio::spawn(async move {
            let _job = jobs.acquire_many(share.into()).await?;
            stage::play(&scenario, &pools).await
        }));
    }

    let mut misses = Vec::new();
    for (scenario, run) in chosen.into_iter().zip(runs) {
        let name = &scenario.name;
        println!("### {name}\n\n{}\n", scenario.about);
        let (timeline, outcomes) = match run.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(played) => played,
            Err(error) => {
                println!("Could not be run.\n");
                misses.push(format!("{name}: could not be run: {error:#}"));
                continue;
            }
        };
        table(&Outcome::HEADER, outcomes.iter().map(|o| o.row(&timeline)));
        if options.errors {
            print_errors(&outcomes);
        }
        if let Some(ours) = outcomes.iter().find(|outcome| outcome.kind == Mendpool) {
            let missed = ours.misses(&timeline, &scenario.promises);
            misses.extend(
                missed
                    .iter()
                    .map(|miss| format!("{name}: mendpool: {miss}")),
            );
        }
        if name == CHARTED
            && let Some(svg) = chart::draw(&timeline, &outcomes)
        {
            svg.save(&options.chart)?;
        }
    }
    misses.iter().for_each(|miss| eprintln!("{miss}"));
    Ok(u8::from(!misses.is_empty()).into())
}

fn print_legend() {
    println!(
        "Pools of {CONNECTIONS}. Unless a scenario names its callers, {WRITERS} writers each start a write every {PACE:?}.
Every write is a cached statement on a borrowed connection, and is not retried. `--help` has the pools' settings.

- Hung: calls that took longer than {HANG:?}, which is beyond every pool's timeouts.
- Lost: writes that were acknowledged and not stored. Not checked after a promotion.
- First error: counted from the fault.
- Recovery: from when a new connection would work, until writes succeed and no more fail, or until all callers are served.
- Attempts: to connect, from the fault on. Where no proxy sees them, only mendpool's own count is known.
"
    );
}

fn print_errors(outcomes: &[Outcome]) {
    for outcome in outcomes {
        for line in count_errors(&outcome.kind.to_string(), outcome.errors()) {
            println!("- {line}");
        }
    }
    println!();
}
