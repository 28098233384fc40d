//! Puts pools through the failovers of a real Patroni cluster, and prints Markdown.

mod app;
mod checks;
mod fault;
mod figures;
mod route;
mod stage;
mod style;
mod way;

use std::process::ExitCode;

use anyhow::Result;
use bench::report::table;
use clap::{Parser, ValueEnum};

use app::{CONNECTIONS, HANG, PACE, WRITERS};
use fault::Fault;
use figures::Figures;
use route::Route;
use stage::{COMMIT_DELAY, Played};
use style::Style;
use way::TIMEOUT;

/// Puts pools through the failovers of a Patroni cluster. Fails if mendpool loses, doubles or
/// misreports a write, hangs, or does not write again, if an exactly-once writer gets any error, or
/// if a borrowed-once writer gets one that does not say "not applied". Also fails on a stale read, a
/// notification that is missed without a gap, or two holders of a lock for longer than documented.
#[derive(Parser)]
struct Options {
    /// Runs only the cases with these words in their name, such as `kill`, `host-list` or
    /// `freeze-pgbouncer`.
    filters: Vec<String>,
    /// Runs only these pools.
    #[arg(long, value_delimiter = ',')]
    pools: Vec<Style>,
    /// Lists the errors that callers got, and the periods in which the locks were held.
    #[arg(long)]
    errors: bool,
}

struct Case {
    name: String,
    fault: Fault,
    route: Route,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut pools = Style::value_variants().to_vec();
    pools.retain(|style| options.pools.is_empty() || options.pools.contains(style));
    let cases = cases();
    let chosen = bench::select(&cases, |case| &case.name, &options.filters)?;
    print_legend();

    let mut misses = Vec::new();
    for cases in chosen.chunk_by(|a, b| a.fault == b.fault) {
        let fault = cases[0].fault;
        let routes = cases.iter().map(|case| case.route).collect();
        println!("### {fault}\n\n{}\n", fault.about());
        // A task, so that a panic of the test kit ends only this fault.
        let run = tokio::spawn(stage::play(fault, routes, pools.clone()));
        let Played {
            takeover,
            figures,
            findings,
        } = match run.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(played) => played,
            Err(error) => {
                println!("Could not be run.\n");
                misses.push(format!("{fault}: could not be run: {error:#}"));
                continue;
            }
        };
        println!("Another node led after {:.1} s.\n", takeover.as_secs_f64());
        table(&Figures::HEADER, figures.iter().map(Figures::row));
        if options.errors {
            figures.iter().for_each(Figures::print_errors);
            println!();
        }
        findings
            .iter()
            .for_each(|found| found.print(options.errors));
        let ours = figures
            .iter()
            .filter(|one| one.style != Style::DeadpoolTuned);
        let missed = ours.flat_map(Figures::misses);
        let missed = missed.chain(findings.into_iter().flat_map(|found| found.misses));
        misses.extend(missed.map(|miss| format!("{fault}: {miss}")));
    }
    misses.iter().for_each(|miss| eprintln!("{miss}"));
    Ok(u8::from(!misses.is_empty()).into())
}

fn cases() -> Vec<Case> {
    let of = |fault| {
        Route::ALL.map(|route| Case {
            name: format!("{fault}-{route}"),
            fault,
            route,
        })
    };
    Fault::ALL.into_iter().flat_map(of).collect()
}

fn print_legend() {
    println!(
        "Each fault gets a new cluster of three nodes, with Patroni's default times and strict synchronous replication.
It strikes just after the leader has renewed its lock, and all routes and pools meet it at once.
The standby applies each commit {COMMIT_DELAY:?} late and the leader waits for that, so that the fault finds writes that are stored but not yet answered.

- haproxy: the settings of Patroni's own `haproxy.cfg`, with `inter 3s fall 3 rise 2 on-marked-down shutdown-sessions`. Its limit on connections is raised, as is the nodes'.
- host-list: all three nodes in the connection string, the first leader first.
- pgbouncer: transaction mode and default times, in front of that HAProxy. It answers for a frozen server, so only `shutdown-sessions` ends those calls.

Pools of {CONNECTIONS}. {WRITERS} writers each start a write of a new number every {PACE:?}, into a table with no key, and never repeat one.
A borrowed connection uses a cached statement, or `execute_typed` behind PgBouncer.

- exactly-once: mendpool with default settings. The writers use `execute` and `transaction` on a scope with `exactly_once()` and a timeout of {TIMEOUT:?}.
- borrowed-once: the function of deadpool-tuned's writers, on a connection from `get()` of such a scope. Its error goes through `?`.
- mendpool: default settings, and no `target_session_attrs`. The writers are shared out among `execute`, `transaction`, and a borrowed connection whose error goes through `?`.
- deadpool-tuned: deadpool-postgres with mendpool's timeouts, `target_session_attrs=read-write`, a check for read-only at checkout, and the hosts in random order, so that a frozen one cannot block the list. All writers borrow.
  It reports no outcome, so a failed `get` or an ERROR from the server counts as not applied, and any other error as unknown.

What each caller was told is held against the table on the final leader.

- Not applied, Applied, Unknown: errors, by their `outcome()`.
- Lost: acknowledged or applied, and not stored. Doubled: stored more than once.
- Misreported: stored, though the error said not applied, or said unknown with a `kind()` other than `OutcomeUnknown`.
- Hung: calls that had not ended after {HANG:?}, which is beyond every pool's timeouts.
- Resumed: from the fault until the first write that the new leader acknowledged.
"
    );
    checks::print_legend();
}
