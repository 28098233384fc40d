//! Trying many seeds, and reporting those that fail.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use crate::finding::Finding;
use crate::program::Program;
use crate::servers::Servers;
use crate::{draw, known, shrink, trial};

/// Each has servers of its own, and waits for them much of the time.
const WORKERS: usize = 3;
/// More are likely to be the same fault again.
const MOST_FAILURES: usize = 5;

#[derive(Default)]
struct Tally {
    programs: usize,
    calls: usize,
    known: BTreeMap<&'static str, usize>,
    failed_seeds: Vec<u64>,
}

/// Panics if any program breaks a rule in a way that is not known.
pub fn run(seeds: impl Iterator<Item = u64> + Send) {
    let (seeds, tally) = (Mutex::new(seeds), Mutex::new(Tally::default()));
    let next_seed = || {
        let goes_on = tally.lock().unwrap().failed_seeds.len() < MOST_FAILURES;
        seeds.lock().unwrap().next().filter(|_| goes_on)
    };
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| work(next_seed, &tally));
        }
    });
    let Tally {
        programs,
        calls,
        known,
        failed_seeds,
    } = tally.into_inner().unwrap();
    println!("{programs} programs made {calls} calls. Known failures: {known:#?}");
    assert!(programs > 0, "no program has run");
    assert!(
        failed_seeds.is_empty(),
        "these seeds fail: {failed_seeds:?}"
    );
}

#[tokio::main(flavor = "current_thread")]
async fn work(next_seed: impl Fn() -> Option<u64>, tally: &Mutex<Tally>) {
    let mut servers = Servers::start().await;
    while let Some(seed) = next_seed() {
        let program = draw::program(seed);
        let findings = trial::run(&mut servers, &program, trial::PATIENCE).await;
        let new = tally.lock().unwrap().add(seed, &program, findings);
        if let Some(found) = new {
            println!("Seed {seed} fails. {found}\n");
            let short = shortest(&mut servers, &found).await;
            println!("The shortest program of seed {seed} that still fails:\n{short}\n");
        }
    }
}

/// The same rule, broken by as short a program as can be found.
async fn shortest(servers: &mut Servers, found: &Finding) -> Program {
    // A program that hangs is tried many times over.
    let patience = match found.what.contains(trial::TIMED_OUT) {
        true => Duration::from_secs(2),
        false => trial::PATIENCE,
    };
    let is_same = |again: &Finding| again.rule == found.rule && known::find(again).is_none();
    let still_fails = async |program: &Program| {
        let findings = trial::run(servers, program, patience).await;
        findings.iter().any(is_same)
    };
    shrink::shrink(found.seen.program.clone(), still_fails).await
}

impl Tally {
    /// Returns the first finding that is not known.
    fn add(&mut self, seed: u64, program: &Program, findings: Vec<Finding>) -> Option<Finding> {
        self.programs += 1;
        self.calls += program.calls().count();
        for known in findings.iter().filter_map(known::find) {
            *self.known.entry(known.name).or_default() += 1;
        }
        let new = (findings.into_iter()).find(|found| known::find(found).is_none())?;
        self.failed_seeds.push(seed);
        Some(new)
    }
}
