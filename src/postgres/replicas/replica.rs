//! A read's attempt on a replica, which it leaves for the primary at the first sign of trouble.

use std::convert::Infallible;
use std::fmt::Display;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::Either::Left;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::IsolationLevel;

use super::destination::{Destination, Reason};
use super::lsn_check::{LsnCheck, LsnStatus};
use super::position::Bounds;
use super::samples::{DEFAULT_LAG, PATIENCE, Samples};
use super::wanted::Wanted;
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Checkout, Failure, Pool, Pooled, SingleFlight, Supply, patiently};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::Context;
use crate::postgres::protocol::{is_of, is_serializable_on_standby};
use crate::shield::{info, warn};
use crate::verdict::{Effect, Verdict};

/// For this long after a check has failed, reads wait for their own check's answer before they
/// are sent. A slow read that is sent with a failing check is cancelled, at the cost of its connection.
const WARY_FOR: Duration = Duration::from_secs(3);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);
/// How often a read that waits for the primary asks whether a replica would do after all.
const BETWEEN_LOOKS_BACK: Duration = Duration::from_millis(250);
/// Errors that the primary may not give: what a standby cannot do, a name or a grant that it has
/// not replayed yet, and its own lack of resources or damage.
const OF_THE_REPLICA: [&str; 7] = ["0A", "55", "3F", "42", "53", "58", "XX"];

/// How a pool of replicas has done lately.
#[derive(Default)]
struct Standing {
    /// No read waits for it until a trial has succeeded.
    is_out: AtomicBool,
    trial: SingleFlight,
    last_behind: Mutex<Option<Instant>>,
    last_warning: Mutex<Option<Instant>>,
}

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
    let standing = replicas.backend().postgres().extensions.get::<Standing>();
    if standing.is_out.load(Relaxed) {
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

    let is_wary = (standing.last_behind.lock()).is_some_and(|at| at.elapsed() < WARY_FOR);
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
        *standing.last_behind.lock() = Some(Instant::now());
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

/// Resolves when a read that has left the replicas, and waits for the primary, had better go back.
/// The caller sets the deadline.
pub(super) async fn until_worth_another_try<B: PgBackend>(
    primary: &Pool<B>,
    replicas: &Pool<B>,
    checkout: Checkout,
    destination: &Destination,
) {
    let standing = replicas.backend().postgres().extensions.get::<Standing>();
    loop {
        sleep(BETWEEN_LOOKS_BACK).await;
        let may_do_better = match destination.reason() {
            Some(Reason::Unavailable) => true,
            Some(Reason::LagUnknown) => !Samples::kept_up(primary).is_down(),
            Some(Reason::Behind | Reason::Failed | Reason::Writable) => {
                Samples::kept_up(primary).is_down()
            }
            _ => false,
        };
        if may_do_better && standing.is_out.load(Relaxed) {
            standing.try_again(replicas);
        } else if may_do_better
            && !matches!(replicas.supply(&checkout.elsewhere()), Supply::AllInUse)
        {
            return;
        }
    }
}

/// Makes an attempt on a connection of its own. The caller sets the deadline.
async fn run_alone<B: PgBackend, T, E>(
    context: &Context<'_, B>,
    checkout: Checkout,
    attempt: impl AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>>,
) -> Result<T, Failure<E>> {
    let waiting = context.trace.waiting();
    let connection = (context
        .pool
        .get_unless(checkout, Duration::MAX, pending::<Infallible>()))
    .await;
    drop(waiting);
    let Left(mut connection) =
        connection.map_err(|error| Failure::new(Verdict::failed(), error))?;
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

impl Standing {
    fn take_out<B: PgBackend>(&self, replicas: &Pool<B>) {
        if !self.is_out.swap(true, Relaxed) {
            let pool = &replicas.config().name;
            info!(pool, "no replica is at hand: reading from the primary");
        }
    }

    fn warn<B: PgBackend>(&self, replicas: &Pool<B>, trouble: impl Display) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS) {
            *last = Some(Instant::now());
            drop(last);
            let pool = &replicas.config().name;
            warn!(pool, "{trouble}: passing it over");
        }
    }

    fn try_again<B: PgBackend>(self: &Arc<Self>, replicas: &Pool<B>) {
        drop(self.trial.start(|| self.clone().trial(replicas.clone())));
    }

    async fn trial<B: PgBackend>(self: Arc<Self>, replicas: Pool<B>) -> Duration {
        let config = replicas.config();
        let mut answer = pin!(async {
            let connection = replicas.get_timeout(Duration::MAX).await?;
            let rows = connection.pg().session.ask("SELECT 1");
            Ok::<_, Error>(rows.await?.is_some())
        });
        let mut answered = patiently(PATIENCE, &mut answer).await;
        if answered.is_none() {
            self.take_out(&replicas);
            answered = timeout(config.check_timeout, answer).await.ok();
        }
        if matches!(answered, Some(Ok(true))) && self.is_out.swap(false, Relaxed) {
            info!(pool = config.name, "reading from the replicas again");
        }
        Duration::ZERO
    }
}
