//! Offers pools more calls than they can serve, and prints Markdown.

mod app;
mod arrivals;
mod chart;
mod figures;
mod stage;
mod style;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::report::{millis, table};
use clap::{Parser, ValueEnum};

use app::{CAPACITY, CONNECTIONS, PATIENCE, WORK};
use figures::Figures;
use style::Style;

/// As multiples of the capacity.
const LOADS: [f64; 5] = [0.5, 1.0, 2.0, 5.0, 10.0];

/// Offers pools more calls than they can serve. Fails if mendpool loses, doubles or misreports a
/// write.
#[derive(Parser)]
struct Options {
    /// Runs only these pools.
    #[arg(long, value_delimiter = ',')]
    pools: Vec<Style>,
    /// The offered loads, as multiples of the capacity.
    #[arg(long, value_delimiter = ',', default_values_t = LOADS)]
    loads: Vec<f64>,
    /// How long calls arrive at each load.
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    length: Duration,
    /// Picks the times of arrival.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Draws completed against offered load in this SVG file.
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let mut options = Options::parse();
    let is_valid = |load: &f64| (0.01..=100.0).contains(load);
    ensure!(
        options.loads.iter().all(is_valid),
        "a load must be from 0.01 to 100"
    );
    options.loads.sort_by(f64::total_cmp);
    options.loads.dedup();
    ensure!(
        options.chart.is_none() || options.loads.len() > 1,
        "a chart takes two loads or more"
    );
    let mut pools = Style::value_variants().to_vec();
    pools.retain(|style| options.pools.is_empty() || options.pools.contains(style));
    print_legend(options.length);

    let (mut figures, mut latest) = (Vec::new(), Duration::ZERO);
    for &load in &options.loads {
        eprintln!("Offering {load} times the capacity.");
        let arrivals = arrivals::poisson(load * CAPACITY, options.length, options.seed);
        ensure!(!arrivals.is_empty(), "no call arrives: raise --length");
        let played = stage::play(&pools, load, &arrivals).await?;
        figures.extend(played.figures);
        latest = latest.max(played.latest_arrival);
    }
    figures.sort_by_key(|point| point.style);
    table(&Figures::HEADER, figures.iter().map(Figures::row));
    println!("No call began more than {:.0} ms late.\n", millis(latest));
    if let Some(file) = &options.chart {
        chart::draw(&options.loads, &figures).save(file)?;
    }

    let ours = figures.iter().filter(|point| point.style.peer().is_none());
    let misses: Vec<_> = ours.flat_map(Figures::misses).collect();
    misses.iter().for_each(|miss| eprintln!("{miss}"));
    Ok(u8::from(!misses.is_empty()).into())
}

fn print_legend(length: Duration) {
    println!(
        "Pools of {CONNECTIONS}, with default settings. Each call inserts a new number and takes {WORK:?}, so the capacity is {CAPACITY} calls a second.
Calls arrive at random for {length:?}, whether or not earlier ones have ended. Callers give up after {PATIENCE:?}, and never repeat a call.
Each load gets a new server and warm pools, which run side by side and meet the same arrivals.

- scope-timeout: mendpool's `execute` on a scope with that `timeout`.
- execute: mendpool's `execute` under `tokio::time::timeout`.
- get: mendpool's `get()` and a cached statement, under `tokio::time::timeout`.
- acquire-timeout: mendpool's `execute` with that `acquire_timeout`. A call that has its connection runs to its end.
- deadpool, bb8, sqlx: a cached statement on a borrowed connection, under `tokio::time::timeout`.

The whole run counts, from its start until the pool's last call has ended.

- Offered: as a multiple of the capacity.
- Completed: calls that succeeded, as a share of the capacity in that time.
- Not applied: the share of calls whose error says so, such as `Busy`.
- Unknown: the share of calls whose error leaves the outcome open, or that `tokio::time::timeout` ended.
- Stored unacknowledged: rows whose caller was not told of success, once the server has run all that it was sent.
- Median: the time of the calls that succeeded.
"
    );
}
