//! A read's attempt on a replica, which it leaves for the primary at the first sign of trouble.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use futures_util::future::Either::Left;
use tokio_postgres::IsolationLevel;

use super::destination::{Destination, Reason};
use super::lsn_check::{LsnCheck, LsnStatus};
use super::position::Bounds;
use super::samples::{DEFAULT_LAG, PATIENCE};
use super::standing::Standing;
use super::wanted::Wanted;
use crate::error::{ErrorKind, Outcome};
use crate::pool::{Checkout, Failure, Pool, Pooled, patiently};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::Context;
use crate::postgres::protocol::{is_of, is_serializable_on_standby};
use crate::verdict::{Effect, Verdict};

/// Errors that the primary may not give: what a standby cannot do, a name or a grant that it has
/// not replayed yet, and its own lack of resources or damage.
const OF_THE_REPLICA: [&str; 7] = ["0A", "55", "3F", "42", "53", "58", "XX"];

/// `Ok(None)` if no replica could be tried. `alone` and `shared` are as for `Reads::run`.
pub(super) async fn attempt<B: PgBackend, T, E>(
    bounds: Bounds,
    context: Context<'_, B>,
    checkout: Checkout,
    replicas: &Pool<B>,
    destination: &Destination,
    alone: impl AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>>,
    shared: impl AsyncFnOnce(&Context<'_, B>, Checkout) -> Result<Option<T>, Failure<E>>,
) -> Result<Option<T>, Failure<E>> {
    let pass_over = |reason| {
        destination.set(reason);
        Ok(None)
    };
    if let Some(IsolationLevel::Serializable) = context.terms.isolation_level {
        return pass_over(Reason::Serializable);
    }
    let standing = Standing::of(replicas);
    if standing.is_out() {
        standing.try_again(replicas);
        return pass_over(Reason::Unavailable);
    }
    // The primary needs its share of a short timeout.
    let patience = (context.limits.timeout).map_or(PATIENCE, |all| PATIENCE.min(all / 4));
    let Some(wanted) = Wanted::of_replica(context.pool, bounds, patience).await else {
        return pass_over(Reason::LagUnknown);
    };
    destination.set(match wanted.is_required() {
        true => Reason::CaughtUp,
        false => Reason::AnyLag,
    });

    let is_wary = standing.is_wary();
    let check = LsnCheck::for_replicas(context.pool, replicas, bounds, wanted, is_wary);
    let context = Context {
        pool: replicas,
        check: Some(&check),
        ..context
    };
    let checkout = checkout.elsewhere();
    let work = async {
        match shared(&context, checkout).await? {
            // A shared read that was checked has had its one try on a replica.
            None if check.status().is_none() => {
                run_alone(&context, checkout, alone).await.map(Some)
            }
            output => Ok(output),
        }
    };
    let result = tokio::select! {
        biased;
        result = work => Some(result),
        () = until_unfit(&check, patience) => None,
    };
    if check
        .status()
        .is_some_and(|status| status != LsnStatus::Fit)
    {
        standing.note_behind();
    }
    match (check.status(), result) {
        (Some(LsnStatus::Behind), _) => pass_over(Reason::Behind),
        (Some(LsnStatus::FarBehind), _) => {
            standing.warn(
                replicas,
                format_args!("a replica is over {DEFAULT_LAG:?} behind"),
            );
            pass_over(Reason::Behind)
        }
        (Some(LsnStatus::Writable), _) => {
            standing.warn(
                replicas,
                "the pool of replicas leads to a server that is no standby",
            );
            pass_over(Reason::Writable)
        }
        (Some(LsnStatus::Withheld), _) => pass_over(Reason::Withheld),
        (Some(LsnStatus::Serializable), _) => pass_over(Reason::Serializable),
        (_, Some(Err(failure)))
            if (failure.error.as_db_error()).is_some_and(is_serializable_on_standby) =>
        {
            pass_over(Reason::Serializable)
        }
        (_, Some(Ok(None))) => pass_over(Reason::Failed),
        (_, Some(Ok(output))) => Ok(output),
        (Some(_), Some(Err(failure))) => Err(judge(failure, destination)),
        (None, Some(Err(failure))) if failure.error.outcome() != Outcome::NotApplied => {
            Err(failure)
        }
        // Its queue has turned this one read away, which may be over in a moment.
        (None, Some(Err(failure))) if failure.error.kind() == ErrorKind::Busy => {
            pass_over(Reason::Unavailable)
        }
        (None, Some(Err(_))) | (_, None) => {
            // One scope's short timeout says little about the replica, so the trial decides.
            if patience == PATIENCE {
                standing.take_out(replicas);
            }
            standing.try_again(replicas);
            pass_over(Reason::Unavailable)
        }
    }
}

/// Makes an attempt on a connection of its own. The caller sets the deadline.
async fn run_alone<B: PgBackend, T, E>(
    context: &Context<'_, B>,
    checkout: Checkout,
    attempt: impl AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>>,
) -> Result<T, Failure<E>> {
    let found = context.get_unless::<_, E>(checkout, Duration::MAX, pending::<Infallible>());
    let Left(mut connection) = found.await?;
    context.trace.attempt_begins(connection.observer());
    connection.pg().session.begin_attempt(false);
    let output = attempt(context, &mut connection).await?;
    connection.end_attempt().await?;
    Ok(output)
}

/// A read that went out with its check is not waited for, once that has failed.
async fn until_unfit<B: PgBackend>(check: &LsnCheck<B>, patience: Duration) {
    if patiently(patience, check.until(|_| true)).await.is_some() {
        check.until(|status| status != LsnStatus::Fit).await;
    }
}

/// The read's own errors stand. A statement that timed out must not load the primary as well.
fn judge<E>(mut failure: Failure<E>, destination: &Destination) -> Failure<E> {
    let code = failure.error.code();
    if failure.error.outcome() == Outcome::NotApplied
        && code.is_some_and(|code| is_of(code, &OF_THE_REPLICA))
    {
        failure.verdict = Verdict::not_run("replica_error");
        destination.set(Reason::Refused);
    } else if failure.verdict.effect != Effect::Failed {
        destination.set(Reason::Failed);
    }
    failure
}
