//! Cutting a failing program down to what it needs to fail.

use std::time::{Duration, Instant};

use crate::program::{Call, Method, Program, Round, Route, Step, Style, Way};
use crate::sql::{PLAIN_WRITE, Sql};

/// Each step makes the program simpler, but one that hangs takes long to try.
const LIMIT: Duration = Duration::from_secs(120);

pub async fn shrink(mut program: Program, mut fails: impl AsyncFnMut(&Program) -> bool) -> Program {
    let deadline = Instant::now() + LIMIT;
    // What was of no use at one step is seldom of use at the next, so each goes on from there.
    let mut start = 0;
    'simpler: loop {
        let candidates = simpler_programs(&program);
        start = start.min(candidates.len());
        for index in (start..candidates.len()).chain(0..start) {
            if Instant::now() < deadline && fails(&candidates[index]).await {
                (program, start) = (candidates[index].clone(), index);
                continue 'simpler;
            }
        }
        return program;
    }
}

fn simpler_programs(program: &Program) -> Vec<Program> {
    let mut simpler = Changes::of(program);
    for rounds in simpler_lists(&program.rounds, simpler_rounds) {
        simpler.add(|program| program.rounds = rounds);
    }
    simpler.add(|program| program.route = Route::Direct);
    simpler.add(|program| program.extra_connections = 0);
    simpler.add(|program| program.hook = None);
    simpler.add(|program| program.style = Style::Plain);
    // With fewer steps, the message that the fault must hit has a lower number.
    for (index, round) in program.rounds.iter().enumerate() {
        let Some((fault, skip)) = round.fault else {
            continue;
        };
        for callers in fewer_calls(round) {
            for fault in (0..skip).rev().map(|skip| Some((fault, skip))) {
                simpler.add(|program| {
                    (program.rounds[index].callers, program.rounds[index].fault) =
                        (callers.clone(), fault)
                });
            }
        }
    }
    simpler.all
}

fn fewer_calls(round: &Round) -> Vec<Vec<Vec<Call>>> {
    let fewer_steps = |call: &Call| {
        let lists = simpler_lists(&call.steps, |_| Vec::new()).into_iter();
        lists
            .map(|steps| Call {
                steps,
                ..call.clone()
            })
            .collect()
    };
    simpler_lists(&round.callers, |calls| simpler_lists(calls, fewer_steps))
}

fn simpler_rounds(round: &Round) -> Vec<Round> {
    let mut simpler = Changes::of(round);
    simpler.add(|round| round.fault = None);
    simpler.add(|round| round.migration = None);
    simpler.add(|round| round.slow_commits = false);
    for callers in simpler_lists(&round.callers, |calls| simpler_lists(calls, simpler_calls)) {
        simpler.add(|round| round.callers = callers);
    }
    simpler.all
}

fn simpler_calls(call: &Call) -> Vec<Call> {
    let mut simpler = Changes::of(call);
    simpler.add(|call| call.polls = None);
    for index in 0..call.terms.len() {
        simpler.add(|call| _ = call.terms.remove(index));
    }
    for steps in simpler_sequences(&call.steps) {
        simpler.add(|call| call.steps = steps);
    }
    if let [Step::Own(..) | Step::Batch(_)] = call.steps[..] {
        simpler.add(|call| call.way = Way::Statement);
    }
    simpler.all
}

/// Also with the inside of a step in place of that step.
fn simpler_sequences(steps: &[Step]) -> Vec<Vec<Step>> {
    let nested = (0..steps.len()).filter(|&index| !steps[index].children().is_empty());
    let unwrapped = nested.map(|index| {
        [
            &steps[..index],
            steps[index].children(),
            &steps[index + 1..],
        ]
        .concat()
    });
    simpler_lists(steps, simpler_steps)
        .into_iter()
        .chain(unwrapped)
        .collect()
}

fn simpler_steps(step: &Step) -> Vec<Step> {
    let plain = |sql: &Sql| Vec::from_iter((sql.0 != PLAIN_WRITE).then(|| PLAIN_WRITE.into()));
    let mut simpler = match step {
        Step::Own(method, sql) => vec![
            Step::Own(Method::Execute, sql.clone()),
            Step::Own(*method, PLAIN_WRITE.into()),
        ],
        Step::Driver(method, sql) => vec![
            Step::Own(Method::Execute, sql.clone()),
            Step::Driver(*method, PLAIN_WRITE.into()),
        ],
        Step::Batch(statements) => simpler_lists(statements, plain)
            .into_iter()
            .map(Step::Batch)
            .collect(),
        Step::Copy(_) => vec![Step::Own(Method::Execute, PLAIN_WRITE.into())],
        Step::Atomic(steps) => simpler_sequences(steps)
            .into_iter()
            .map(Step::Atomic)
            .collect(),
        Step::Join(steps) => simpler_sequences(steps)
            .into_iter()
            .map(Step::Join)
            .collect(),
        Step::Ignore(step) => simpler_steps(step)
            .into_iter()
            .map(Box::new)
            .map(Step::Ignore)
            .collect(),
    };
    simpler.retain(|other| other != step);
    simpler
}

/// With one item fewer, or one item simpler. None is empty.
fn simpler_lists<T: Clone + PartialEq>(
    list: &[T],
    simpler_items: impl Fn(&T) -> Vec<T>,
) -> Vec<Vec<T>> {
    let mut simpler = Changes::of(&list.to_vec());
    for index in (0..list.len()).rev().filter(|_| list.len() > 1) {
        simpler.add(|list| _ = list.remove(index));
    }
    for (index, item) in list.iter().enumerate() {
        for item in simpler_items(item) {
            simpler.add(|list| list[index] = item);
        }
    }
    simpler.all
}

/// Copies of a value, each with one change.
struct Changes<T> {
    original: T,
    all: Vec<T>,
}

impl<T: Clone + PartialEq> Changes<T> {
    fn of(original: &T) -> Self {
        Self {
            original: original.clone(),
            all: Vec::new(),
        }
    }

    fn add(&mut self, change: impl FnOnce(&mut T)) {
        let mut copy = self.original.clone();
        change(&mut copy);
        self.all.extend((copy != self.original).then_some(copy));
    }
}
