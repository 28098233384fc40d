//! The one decision: from an attempt's requests to its outcome, whether to repeat it, and what to do
//! about its connection.

#[cfg(test)]
mod tests;

use super::event::WireError;
use super::outcome::Outcomes;
use super::server_error::ServerError;
use crate::error::Outcome;
use crate::verdict::{Action, Effect, Verdict, reason};

/// For an error that may be over, or may come from the work itself: a proxy's own error can be its
/// last word on a lost server, or its opinion of the statement.
const FEW_RERUNS: usize = 3;
const STALE: &str = "stale_statement";

/// What an attempt set out to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Work {
    /// One statement. If that committed, all of the work did.
    Single,
    /// A closure that failed on a number of rows. That of a write is likely its only statement.
    SingleIfWrite,
    /// A transaction or a closure. If it fails after a commit, that may have been of a part.
    Several,
    /// A read-only transaction, or the pool's own bookkeeping: none of the caller's work is stored.
    Harmless,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts<'a> {
    pub work: Work,
    /// `None` where nothing is known but the error.
    pub outcomes: Option<Outcomes>,
    pub error: Option<&'a WireError>,
    /// The server was writable when the connection opened.
    pub writable: bool,
}

impl<'a> Facts<'a> {
    pub fn of(error: Option<&'a WireError>) -> Self {
        Self {
            work: Work::Several,
            outcomes: None,
            error,
            writable: true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decision {
    pub outcome: Outcome,
    /// Whether to repeat the work. It carries no action.
    pub verdict: Verdict,
    /// It would be, if it had taken no effect.
    pub is_transient: bool,
    /// The session carries it out as it reads the error, whoever has the connection.
    pub response: Response,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Response {
    Nothing,
    Report(Action, &'static str),
    /// Close this connection on return. The others are not in doubt.
    MarkForClose(&'static str),
    /// Ask the server, outside any transaction, whether it has turned read-only.
    AskRole,
    SeekWritable,
    /// Clear the statement and type caches of every connection.
    ClearCaches,
}

pub(crate) fn decide(facts: &Facts<'_>) -> Decision {
    let outcome = outcome(facts);
    let (if_not_applied, response) = match facts.error {
        Some(error) => read(error, facts),
        None => (Verdict::failed(), Response::Nothing),
    };
    let verdict = match outcome {
        Outcome::NotApplied => if_not_applied,
        // `read` says "not run" of a lost or untrusted reply. Without that proof, it is unknown.
        Outcome::Unknown if if_not_applied.effect == Effect::NotRun => Verdict {
            effect: Effect::Unknown,
            ..if_not_applied
        },
        Outcome::Unknown | Outcome::Applied => Verdict::failed(),
    };
    Decision {
        outcome,
        verdict,
        is_transient: if_not_applied.effect != Effect::Failed,
        response,
    }
}

fn outcome(facts: &Facts<'_>) -> Outcome {
    if facts.work == Work::Harmless {
        return Outcome::NotApplied;
    }
    let Some(outcomes) = facts.outcomes.filter(|outcomes| !outcomes.any_unknown) else {
        return Outcome::Unknown;
    };
    match outcomes.commits {
        0 => Outcome::NotApplied,
        1 if facts.work != Work::Several && outcomes.all_committed() => Outcome::Applied,
        _ => Outcome::Unknown,
    }
}

/// The verdict on work that was not applied, and the response.
fn read(error: &WireError, facts: &Facts<'_>) -> (Verdict, Response) {
    let lost = Verdict::not_run(reason::CONNECTION_LOST);
    let report = Response::Report;
    match *error {
        WireError::Error { ref error, .. } if error.is_fatal() => match error.code().code() {
            "57P01" | "57P02" | "57P03" => (lost, report(Action::Reset, reason::SHUTDOWN)),
            // The transaction outlasted one of the server's limits, and is likely to again.
            "25P03" | "25P04" => (
                Verdict::not_run("time_limit").at_most(1),
                report(Action::Close, "fatal_error"),
            ),
            // A pooler uses class 08 even to close one idle connection, so only the server's counts.
            code if code.starts_with("08") && code != "08P01" && error.is_from_server() => {
                (lost, report(Action::Reset, reason::CONNECTION_LOST))
            }
            _ => (lost, report(Action::Close, "fatal_error")),
        },
        WireError::Error { ref error, .. } if !error.is_from_server() => (
            Verdict::not_run("proxy_error").at_most(FEW_RERUNS),
            Response::MarkForClose("proxy_error"),
        ),
        WireError::Error {
            ref error,
            rebinding,
        } => read_refusal(error, rebinding, facts),
        WireError::Lost {
            forewarned: true, ..
        } => (lost, report(Action::Reset, reason::SHUTDOWN)),
        WireError::Lost {
            outstanding: true, ..
        } => (lost, report(Action::Reset, reason::CONNECTION_LOST)),
        WireError::Lost { .. } => (lost, report(Action::Close, reason::CONNECTION_LOST)),
        WireError::Uncleaned(_) => (lost, Response::MarkForClose("cleaning_failed")),
        WireError::Aborted => (lost, Response::Nothing),
        // A rerun could find the row in place, and succeed without waiting for the standby.
        WireError::Unreplicated => (
            Verdict::not_run("unreplicated").at_most(0),
            Response::MarkForClose("unreplicated"),
        ),
    }
}

fn read_refusal(error: &ServerError, rebinding: bool, facts: &Facts<'_>) -> (Verdict, Response) {
    let stale = Verdict::new(Effect::Stale, STALE);
    let conflict = |reason| (Verdict::new(Effect::Conflict, reason), Response::Nothing);
    match error.code().code() {
        _ if error.has_run_stale() => (
            Verdict::not_run(STALE).at_most(FEW_RERUNS),
            Response::ClearCaches,
        ),
        _ if !error.is_refusal() => (Verdict::not_run("completion_unknown"), Response::Nothing),
        // Each rerun has a new row, so more would mean that something deletes them as they are made.
        _ if error.has_lost_row() => (
            Verdict::not_run("commit_row_lost").at_most(FEW_RERUNS),
            Response::Nothing,
        ),
        "40001" => conflict("serialization_failure"),
        "40P01" => conflict("deadlock"),
        _ if error.is_stale(rebinding) => (stale, Response::ClearCaches),
        _ if refuses_writes(error) && facts.writable => (
            Verdict::new(Effect::ReadOnly, reason::READ_ONLY),
            Response::AskRole,
        ),
        _ if refuses_writes(error) => (Verdict::failed(), Response::SeekWritable),
        _ => (Verdict::failed(), Response::Nothing),
    }
}

fn refuses_writes(error: &ServerError) -> bool {
    match error.code().code() {
        "25006" => true,
        // `BEGIN READ WRITE` on a standby. From elsewhere the code means any missing feature.
        "0A000" => error.routine() == "call_bool_check_hook",
        _ => false,
    }
}
