//! The rules that each call is held to.

use mendpool::{Error, Outcome};

use crate::finding::{Finding, Observation, Rule};
use crate::manual;
use crate::program::{Step, Term, Way};
use crate::servers::{NOTIFICATION, Stored};
use crate::sql::Sql;
use crate::transcript::Reply;

type Verdict<T = ()> = Result<T, Box<Finding>>;

/// The first rule that the call has broken. Stored rows come first, since they matter most.
pub fn judge(seen: &Observation, stored: &Stored) -> Verdict {
    let agrees = compare_replies(seen);
    check_rows(seen, stored, matches!(agrees, Ok(true)))?;
    agrees?;
    check_unknowns(seen)
}

/// `agrees` says that the call has gone just as on the bare driver.
fn check_rows(seen: &Observation, stored: &Stored, agrees: bool) -> Verdict {
    let call = &seen.call;
    // Otherwise `Ok` promises nothing: the caller's own SQL decides what is committed.
    let ok_means_stored = !call.has_sql(Sql::is_transaction_control);
    let has_same_settings = agrees || !call.has_sql(Sql::is_state);
    let may_be_repeated =
        call.has(Term::Idempotent) && (seen.fault.is_some() || seen.is_after("ALTER"));
    if call.has(Term::MaxAttempts(1)) && seen.got.attempts > 1 {
        return Err(seen.finding(Rule::NotRepeated, None, "it had a second attempt".into()));
    }
    for (n, write) in &seen.got.writes {
        let (all, expected) = (rows_of(stored, *n), rows_of(&seen.expected_rows, *n));
        let mut rows = all.clone();
        rows.dedup();
        let is_applied = write.told == Outcome::Applied;
        let is_comparable = agrees && is_applied && seen.is_ok();
        let rule = if write.told == Outcome::NotApplied && !rows.is_empty() {
            Rule::NotMisreported
        } else if rows.len() < all.len() && !may_be_repeated {
            Rule::NotRepeated
        } else if is_applied && ok_means_stored && rows.len() < write.rows
            || is_comparable && rows.len() < expected.len()
        {
            Rule::NotLost
        } else if call.is_read_only() && rows.iter().any(|row| row != NOTIFICATION)
            || (is_comparable || has_same_settings && !expected.is_empty())
                && rows.iter().any(|row| !expected.contains(row))
                && !manual::has_run_stale(seen, &write.step)
        {
            Rule::SameRows
        } else {
            continue;
        };
        let told = write.told;
        let what =
            format!("a write is {told:?} and stored {all:?}, on the bare driver {expected:?}");
        return Err(seen.finding(rule, Some(&write.step), what));
    }
    Ok(())
}

fn rows_of(stored: &Stored, n: i64) -> Vec<String> {
    let mut rows = stored.get(&n).cloned().unwrap_or_default();
    rows.sort();
    rows
}

/// True if all replies are the same. False if the first difference is one that may be, after
/// which the two runs have nothing in common.
fn compare_replies(seen: &Observation) -> Verdict<bool> {
    let (Some(result), Some(expected_result)) = (&seen.got.result, &seen.expected.result) else {
        return Ok(false);
    };
    // SQL can release a savepoint that is not its own, and the pool names those in another way.
    let has_savepoints = seen.call.has_step(Step::is_atomic);
    if seen.call.has_tight_timeout()
        // The scope's terms come back in each transaction, and the reference's are the session's.
        || seen.call.encloses_each() && seen.call.has_sql(Sql::changes_settings)
        || has_savepoints && seen.call.has_sql(Sql::is_savepoint_control)
    {
        return Ok(false);
    }
    let differ = |step, got: &Reply, expected: &Reply| {
        let what = format!("it gave {got:?}, on the bare driver {expected:?}");
        Err(seen.finding(Rule::SameReply, step, what))
    };
    // The error of a lone statement may be that of its commit.
    let is_failure_of_call = seen.call.way == Way::Statement && result.is_err();
    for (n, (step, expected)) in seen.expected.replies.iter().filter(|_| !is_failure_of_call) {
        let got = match seen.got.replies.get(n) {
            Some((_, got)) => got,
            // The closure has ignored a transaction that failed before this step.
            None if result.is_ok() => continue,
            // The call has ended before this step, so its result must explain why.
            None => break,
        };
        let is_same = got.matches(expected) && got.code() == expected.code();
        if !is_same && manual::step_may_differ(seen, step, got, expected) {
            return match seen.error() {
                Some(error) if manual::is_left_unrepeated(seen, error) => {
                    differ(Some(step), got, expected)
                }
                _ => Ok(false),
            };
        } else if !got.matches(expected) {
            return differ(Some(step), got, expected);
        }
        // A refusal may have the code of the reference's error, but nothing of it has run.
        if seen.call.encloses_each() && manual::leaves_terms(&seen.call, step) && got.is_err() {
            return Ok(false);
        }
        // The driver can mix up the replies that follow.
        if matches!(step, Step::Copy(_)) && got.is_err() {
            return Ok(false);
        }
    }
    let (got, expected) = (Reply::of_result(result), Reply::of_result(expected_result));
    match result {
        _ if got.matches(&expected) => Ok(seen.got.replies.len() == seen.expected.replies.len()),
        Err(error) if manual::call_may_fail(seen, error) => Ok(false),
        _ => differ(None, &got, &expected),
    }
}

fn check_unknowns(seen: &Observation) -> Verdict {
    let is_unknown = |error: &Error| error.outcome() == Outcome::Unknown;
    let needless =
        |step, error| Err(seen.finding(Rule::NoNeedlessUnknown, step, format!("{error:?}")));
    for (step, error) in &seen.got.errors {
        if is_unknown(error) && !manual::step_may_be_unknown(seen, error) {
            return needless(Some(step), error);
        }
    }
    match seen.error().filter(|_| !seen.call.way.is_get()) {
        Some(error) if is_unknown(error) && !manual::call_may_be_unknown(seen, error) => {
            needless(None, error)
        }
        _ => Ok(()),
    }
}
