//! Where the manual lets a call fail though the bare driver would not, or leave its outcome unknown.

use mendpool::{Error, ErrorKind, Outcome};

use crate::finding::Observation;
use crate::program::{Call, Fault, Method, Step, Term, Way};
use crate::sql::Sql;
use crate::transcript::{Reply, numbers_taken};

pub fn step_may_differ(seen: &Observation, step: &Step, got: &Reply, expected: &Reply) -> bool {
    // Joined steps run in no set order, and in a transaction the first error fails the rest.
    let is_aborted = [got.code(), expected.code()].contains(&Some("25P02"));
    let has_join = seen.call.has_step(|step| matches!(step, Step::Join(_)));
    let is_stale = |(step, reply): &(Step, Reply)| {
        reply.code() == Some("0A000") && may_be_refused(seen, reply.code(), step.sql())
    };
    let has_refusal = seen.call.is_read_only() && seen.call.has_sql(Sql::needs_primary)
        || seen.got.replies.values().any(is_stale);
    // The bare driver takes the COMMIT of a failed transaction for a success.
    let is_failed_commit =
        got.code() == Some("25P02") && step.sql().iter().any(Sql::is_transaction_boundary);
    // Only a lone statement of the pool's is spared an enum's old list of labels.
    let has_old_labels = seen.is_after("ADD VALUE")
        && (seen.call.way != Way::Statement
            || seen.call.has(Term::ExactlyOnce)
            || seen.call.has(Term::Shared))
        && !got.is_err()
        && step.sql().iter().any(|sql| sql.0.contains("people"));
    has_old_labels
        || is_aborted && has_join && (seen.expected.has_failed_step() || has_refusal)
        || is_failed_commit && seen.expected.has_failed_step()
        || got.is_err() && (may_be_hit(seen, got) || may_be_refused(seen, got.code(), step.sql()))
}

fn may_be_hit(seen: &Observation, got: &Reply) -> bool {
    match seen.fault {
        Some(Fault::Conflict) => matches!(got.code(), Some("40001" | "25P02") | None),
        fault => fault.is_some(),
    }
}

/// Whether the call has ended on a fault's own error, though the pool should have repeated it.
pub fn is_left_unrepeated(seen: &Observation, error: &Error) -> bool {
    let is_faults = matches!(code(error), Some("40001" | "58000"))
        || error.to_string().contains("connection closed");
    // Of joined requests, the last that failed is the cause.
    let has_other_cause = error.to_string().contains("left a transaction open")
        || seen.call.has_step(|step| matches!(step, Step::Join(_)));
    let would_fail_again = has_other_cause && matches!(seen.expected.result, Some(Err(_)));
    seen.fault.is_some() && is_faults && !would_fail_again && !call_may_fail(seen, error)
}

pub fn call_may_fail(seen: &Observation, error: &Error) -> bool {
    let call = &seen.call;
    let by_fault = match seen.fault {
        None => false,
        Some(_) if call.way.is_get() || call.has(Term::MaxAttempts(1)) => true,
        Some(Fault::Cancel) => true,
        Some(_) if has_copy(call) && !call.has(Term::Idempotent) => true,
        // It would be refused again.
        Some(_) if seen.is_pooled() && call.has_sql(Sql::is_session_state) => true,
        // The pool repeats whatever these have stopped, if it is sure to have had no effect.
        Some(_) => error.outcome() != Outcome::NotApplied,
    };
    let has_join = call.has_step(|step| matches!(step, Step::Join(_)));
    by_fault
        || has_join && error.to_string().contains("beside its closure")
        || matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Busy) && may_time_out(call)
        || call.has_step(|step| may_be_refused(seen, code(error), step.sql()))
}

fn may_time_out(call: &Call) -> bool {
    call.has_term(|term| matches!(term, Term::TimeoutMillis(_)))
}

fn has_copy(call: &Call) -> bool {
    call.has_step(|step| matches!(step, Step::Copy(_) | Step::Driver(Method::CopyOut, _)))
}

fn commits_by_itself(call: &Call) -> bool {
    !matches!(call.way, Way::ScopeTransaction | Way::PoolTransaction)
        && !call.has(Term::ExactlyOnce)
}

/// A write that has raced a migration may store what a fresh one would not, if it says so, or
/// if a fault or a timeout has taken its reply.
pub fn has_run_stale(seen: &Observation, write: &Step) -> bool {
    let of_step = (seen.got.errors.iter()).filter(|(step, _)| step == write);
    let mut errors = of_step.map(|(_, error)| error).chain(seen.error());
    let is_unheard = |error: &Error| {
        (seen.fault.is_some() || error.kind() == ErrorKind::TimedOut)
            && error.outcome() == Outcome::Unknown
    };
    errors.any(|error| error.to_string().contains("the statement ran") || is_unheard(error))
        && may_be_refused(seen, Some("08007"), write.sql())
}

/// The errors that need no fault.
fn may_be_refused(seen: &Observation, code: Option<&str>, statements: &[Sql]) -> bool {
    let call = &seen.call;
    let is_migrated = seen.is_after("ALTER");
    let may_be_repeated = match call.way {
        Way::Get | Way::ScopeGet => false,
        _ if has_copy(call) && !call.has(Term::Idempotent) => false,
        _ if call.way.is_run() && has_run_several(seen) => false,
        _ => !call.has(Term::MaxAttempts(1)) && !may_time_out(call),
    };
    let may_be_ignored = call.has_step(|step| matches!(step, Step::Ignore(_)));
    let has_join = call.has_step(|step| matches!(step, Step::Join(_)));
    let has_neighbours = seen.program.rounds[seen.round].callers.len() > 1;
    call.is_enclosed() && call.has_sql(Sql::is_transaction_boundary)
        || call.encloses_each() && call.has_step(|step| leaves_terms(call, step))
        // A standby refuses these, and the rules would not have them dropped in silence elsewhere.
        || call.is_read_only() && statements.iter().any(Sql::needs_primary)
        || match code {
            Some("0A000") if seen.is_pooled() && statements.iter().any(Sql::is_session_state) => {
                true
            }
            // The closure of `run` decides what an error means, and the last that failed is the cause.
            Some("0A000") => is_migrated && (!may_be_repeated || call.way.is_run() && (may_be_ignored || has_join)),
            Some("08007") => is_migrated && commits_by_itself(call) && statements.iter().any(Sql::is_write),
            Some("40001") => {
                has_neighbours && call.has(Term::Serializable) && (!may_be_repeated || may_be_ignored)
            }
            _ => false,
        }
}

pub fn leaves_terms(call: &Call, step: &Step) -> bool {
    step.sql().iter().any(|sql| {
        sql.is_transaction_boundary()
            && (step.sql().len() > 1
                || sql.0.ends_with("CHAIN")
                || sql.0.ends_with("READ WRITE") && call.is_read_only())
    })
}

/// For an error that `?` makes, which knows of nothing but its own statement.
pub fn step_may_be_unknown(seen: &Observation, error: &Error) -> bool {
    let db_error = error.as_db_error();
    let is_cut = matches!(seen.fault, Some(Fault::CutRequest | Fault::CutReply));
    if is_cut && code(error) == Some("08007") && is_settled(&seen.call) {
        // The settling may run out of time, and a type may be looked up after the commit.
        let is_typed = |step: &Step| matches!(step, Step::Driver(Method::QueryTyped, _));
        return may_time_out(&seen.call) || seen.call.has_step(is_typed);
    }
    db_error.is_none_or(|error| error.where_().is_some())
        || code(error) == Some("08007")
        || seen.fault.is_some()
        || seen.call.has_sql(Sql::is_transaction_boundary)
        || seen.call.has_tight_timeout()
}

/// The table and the list in docs/retries.md, and the table of `Scope::timeout`.
pub fn call_may_be_unknown(seen: &Observation, error: &Error) -> bool {
    let call = &seen.call;
    let may_have_sent_commit = !call.is_enclosed() || seen.got.has_finished_work;
    let is_reply_in_doubt = match seen.fault {
        _ if call.is_read_only() => false,
        _ if error.kind() == ErrorKind::TimedOut => true,
        None | Some(Fault::Conflict) => false,
        Some(_) => !is_settled(call),
    };
    let may_commit_midway = |sql: &Sql| sql.is_transaction_boundary() || sql.is_procedure();
    let has_committed_a_part = !call.is_enclosed() && call.has_sql(may_commit_midway)
        || call.way.is_run() && has_run_several(seen);
    let is_behind_proxy_error = seen.fault == Some(Fault::ProxyError) && sends_behind_errors(call);
    may_have_sent_commit && is_reply_in_doubt
        || is_behind_proxy_error
        || has_committed_a_part
        // A timeout, like a cancel, may hit a commit.
        || call.has_tight_timeout()
        || code(error) == Some("08007") && call.has_step(|step| may_be_refused(seen, code(error), step.sql()))
}

/// A transaction that has turned read-only cannot be marked.
fn is_settled(call: &Call) -> bool {
    let turns_read_only =
        |sql: &Sql| sql.0.ends_with("READ ONLY") || sql.0.ends_with("read_only = on");
    call.has(Term::ExactlyOnce) && !call.has_sql(turns_read_only)
}

/// Whether the caller can send a statement behind a request that fails. The driver does not wait
/// when it closes a statement that it has prepared.
fn sends_behind_errors(call: &Call) -> bool {
    call.way == Way::PoolTransaction
        || call.has_step(|step| !matches!(step, Step::Own(..) | Step::Batch(_)))
}

/// `run` cannot tell what its closure had still to do, after a request that has committed.
fn has_run_several(seen: &Observation) -> bool {
    let replies = &seen.got.replies;
    let is_in_transaction = |n: i64| {
        let mut later = replies.range(n + 1..);
        later.any(|(last, (step, _))| step.is_atomic() && last - numbers_taken(step) < n)
    };
    replies.iter().any(|(n, (step, reply))| {
        !is_in_transaction(*n)
            && match step {
                Step::Ignore(_) | Step::Join(_) => false,
                Step::Atomic(_) => !reply.is_err(),
                Step::Driver(Method::FirstRow, _) => true,
                // With no word from the server it has run, and so has a write that raced a migration.
                _ => matches!(reply.code(), None | Some("08007")),
            }
    })
}

pub fn code(error: &Error) -> Option<&str> {
    error.code().map(|code| code.code())
}
