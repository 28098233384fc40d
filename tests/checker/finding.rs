//! What the checker saw of a call, and which rule that breaks.

use std::fmt;

use mendpool::Error;

use crate::program::{Call, Fault, Program, Route, Step};
use crate::servers::Stored;
use crate::transcript::Transcript;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// `Ok` and `Applied` mean that the write is stored, whole.
    NotLost,
    /// Only idempotent work may be stored twice.
    NotRepeated,
    /// `NotApplied` means that nothing is stored.
    NotMisreported,
    /// `Unknown` comes only where the manual says that it can.
    NoNeedlessUnknown,
    /// A call returns what it would on a new connection of the bare driver.
    SameReply,
    /// It also stores the same, under the same settings.
    SameRows,
    /// Each call ends, and leaves no slot, lock, transaction or session state behind.
    NothingLeft,
}

/// One call, on the pool and on the bare driver.
#[derive(Clone, Default)]
pub struct Observation {
    pub program: Program,
    pub round: usize,
    pub call: Call,
    /// The round's fault, if it may have hit the call.
    pub fault: Option<Fault>,
    pub got: Transcript,
    pub expected: Transcript,
    pub expected_rows: Stored,
}

pub struct Finding {
    pub rule: Rule,
    pub what: String,
    /// `None` if it is about the whole call.
    pub step: Option<Step>,
    /// Without a call, if it is about the whole program.
    pub seen: Observation,
}

impl Observation {
    pub fn error(&self) -> Option<&Error> {
        self.got.result.as_ref()?.as_ref().err()
    }

    pub fn is_ok(&self) -> bool {
        matches!(self.got.result, Some(Ok(())))
    }

    pub fn is_pooled(&self) -> bool {
        self.program.route != Route::Direct
    }

    /// Whether DDL with these words has run by now.
    pub fn is_after(&self, words: &str) -> bool {
        let rounds = self.program.rounds[..=self.round].iter();
        rounds
            .flat_map(|round| &round.migration)
            .any(|ddl| ddl.contains(words))
    }

    pub fn finding(&self, rule: Rule, step: Option<&Step>, what: String) -> Box<Finding> {
        Box::new(Finding {
            rule,
            what,
            step: step.cloned(),
            seen: self.clone(),
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken: {}", self.rule, self.what)?;
        if let Some(step) = &self.step {
            write!(f, "\n  step: {step:?}")?;
        }
        let Observation {
            round, call, got, ..
        } = &self.seen;
        if !call.steps.is_empty() {
            write!(
                f,
                "\n  call, in round {round}: {call:?}\n  result: {:?}",
                got.result
            )?;
        }
        Ok(())
    }
}
