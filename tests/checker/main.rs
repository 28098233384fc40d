//! A checker that draws programs, runs them against a real PostgreSQL, and holds each call to a few
//! rules. See docs/testing.md.

mod draw;
mod finding;
mod handle;
mod known;
mod manual;
mod pools;
mod program;
mod reference;
mod rules;
mod search;
mod servers;
mod shrink;
mod sql;
mod steps;
mod transcript;
mod trial;

use std::ops::Range;
use std::time::Instant;
use std::{env, fs};

use known::KNOWN;
use program::{Program, Step};
use servers::Servers;

const FIXED_SEEDS: Range<u64> = 0..300;
const SAVED: &str = "tests/checker/programs";
/// A race may be lost: a cancel may miss the commit that it is meant for.
const TRIES: usize = 20;

/// `scripts/checker` passes its argument in `CHECKER_SEEDS`.
#[test]
fn drawn_programs_keep_the_rules() {
    let Ok(argument) = env::var("CHECKER_SEEDS") else {
        return search::run(FIXED_SEEDS);
    };
    let (first, end) = argument.split_once("..").unwrap_or((&argument, ""));
    match (
        first.parse(),
        end.parse(),
        humantime::parse_duration(&argument),
    ) {
        (Ok(first), Ok(end), _) => search::run(first..end),
        (Ok(seed), ..) if end.is_empty() => search::run(seed..=seed),
        (.., Ok(length)) => {
            let (start, first) = (Instant::now(), fastrand::u32(..).into());
            println!("The seeds start at {first}.");
            search::run((first..).take_while(|_| start.elapsed() < length));
        }
        _ => panic!("{argument:?} is not a time such as 30m, a seed, or a range such as 0..5000"),
    }
}

#[tokio::test]
async fn saved_programs_pass_and_known_failures_do_not() {
    let mut servers = Servers::start().await;
    let mut unseen: Vec<_> = KNOWN.iter().map(|known| known.name).collect();
    for entry in fs::read_dir(SAVED).expect(SAVED) {
        let path = entry.expect(SAVED).path();
        let program = Program::parse(&fs::read_to_string(&path).expect("read a program"));
        let is_named = |name: &&str| path.file_stem() == Some(name.as_ref());
        let is_known = unseen.iter().any(is_named);
        let has_race =
            (program.rounds.iter()).any(|round| round.fault.is_some() || round.callers.len() > 1);
        for _ in 0..TRIES {
            for found in trial::run(&mut servers, &program, trial::PATIENCE).await {
                let known = known::find(&found).filter(|_| is_known);
                let known = known.unwrap_or_else(|| panic!("{path:?} fails. {found}"));
                unseen.retain(|name| !(is_named(name) && *name == known.name));
            }
            if !has_race || is_known && !unseen.iter().any(is_named) {
                break;
            }
        }
    }
    assert!(
        unseen.is_empty(),
        "these no longer fail, so take them out of known.rs: {unseen:?}"
    );
}

#[test]
fn a_printed_program_reads_back_the_same() {
    for program in FIXED_SEEDS.map(draw::program) {
        assert_eq!(Program::parse(&program.to_string()), program);
    }
}

#[tokio::test]
async fn shrinking_leaves_only_what_the_failure_needs() {
    let copies = |program: &Program| {
        program
            .calls()
            .any(|call| call.has_step(|step| matches!(step, Step::Copy(_))))
    };
    let failing: Vec<_> = (0..30).map(draw::program).filter(copies).collect();
    assert!(!failing.is_empty());
    for program in failing {
        let short = shrink::shrink(program, async |program| copies(program)).await;
        let calls: Vec<_> = short.calls().collect();
        assert!(
            matches!(calls[..], [call] if matches!(call.steps[..], [Step::Copy(_)]) && call.terms.is_empty()),
            "{short}"
        );
    }
}
