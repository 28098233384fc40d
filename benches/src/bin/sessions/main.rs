//! Times the listener and the advisory lock through faults, and prints Markdown.

mod flood;
mod listening;
mod locking;

use std::time::Duration;

use anyhow::Result;
use bench::report::Samples;
use clap::Parser;
use futures_util::future::try_join_all;

/// Both probe this often, so the moment of a fault within it matters.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Whatever takes longer is shown as ✗.
const WATCH: Duration = Duration::from_secs(40);

/// Times the listener and the advisory lock through faults. Fails if a listener gives no gap, or a
/// lock has two holders on a silent link.
#[derive(Parser)]
struct Options {
    /// Runs only these of `listener`, `flood` and `lock`.
    filters: Vec<String>,
    /// The rounds of a fault run at once, each with a server of its own.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    for &part in bench::select(
        &["listener", "flood", "lock"],
        |part| part,
        &options.filters,
    )? {
        match part {
            "listener" => listening::run(options.rounds).await?,
            "flood" => flood::run().await?,
            _ => locking::run(options.rounds).await?,
        }
    }
    Ok(())
}

/// Runs `round` that often, each with another delay before its fault. Gives a cell for each time.
async fn cells<const N: usize>(
    rounds: u32,
    round: impl AsyncFn(Duration) -> Result<[Option<Duration>; N]>,
) -> Result<[String; N]> {
    let rounds = try_join_all((0..rounds).map(|n| round(PROBE_INTERVAL * n / rounds))).await?;
    Ok(std::array::from_fn(|column| {
        let times: Option<Vec<_>> = rounds.iter().map(|times| times[column]).collect();
        let show = |times: Vec<_>| Samples::of(&times, Duration::as_secs_f64).show(2);
        times.map_or("✗".to_owned(), show)
    }))
}
