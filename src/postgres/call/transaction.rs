//! An attempt at a transaction.

use super::attempt::Attempt;
use super::context::Context;
use super::tx::Tx;
use crate::error::{Error, ErrorKind, FinalOutcome, Outcome};
use crate::pool::Failure;
use crate::postgres::backend::{PgConnection, PgObserver};
use crate::postgres::connection::Session;
use crate::postgres::error::{FINAL_OUTCOME, failed_own_step};
use crate::postgres::protocol::{Span, Work};
use crate::postgres::watchdog::abort_superseded;
use crate::verdict::Effect;

pub(crate) async fn transaction<T, E>(
    context: &Context<'_>,
    connection: &mut PgConnection,
    work: impl AsyncFnOnce(&Tx<'_>) -> Result<T, E>,
) -> Result<T, Failure<E>> {
    let PgObserver { session, watchdog } = &connection.pg().clone();
    let mut attempt = Attempt::begin(context, connection, session, Span::Transaction);
    // This costs no round trip: `BEGIN` goes out with the first statement.
    let tx = match connection.transaction().await {
        Ok(transaction) => Tx::new(transaction, session, context.terms.settings.namespace()),
        Err(cause) => {
            let error = Error::caused(ErrorKind::Statement, "cannot begin a transaction", cause);
            return Err(attempt.fail(Work::Several, error).await);
        }
    };
    // The work must not see a row before this has passed.
    if let Err(error) = attempt.check_first(tx.client()).await {
        return Err(attempt.fail(Work::Several, error).await);
    }
    let final_outcome = FinalOutcome::default();
    let output = match FINAL_OUTCOME.scope(final_outcome.clone(), work(&tx)).await {
        Ok(output) => output,
        Err(own) => {
            let failure = fail_work(session, "transaction failed", Some(own)).await;
            if failure.error.outcome() == Outcome::NotApplied {
                let _ = final_outcome.set(Outcome::NotApplied);
            }
            return Err(failure);
        }
    };
    let allowed = match tx.has_dropped_savepoint() {
        true => Err("the transaction was rolled back, because a savepoint was left unfinished"),
        false => session.allow_commit(tx.client()).await,
    };
    if let Err(why) = allowed {
        return Err(fail_work(session, why, None).await);
    }
    // What a replaced primary commits is lost.
    if watchdog.dialer.is_superseded(session.server()) {
        abort_superseded(session);
    }
    let Err(cause) = tx.into_inner().commit().await else {
        return Ok(output);
    };
    let wire = session.wire_report();
    let context = failed_own_step(&wire).unwrap_or("cannot commit");
    let error = Error::caused(ErrorKind::Statement, context, cause);
    Err(attempt.fail(Work::Several, error).await)
}

/// For a transaction that the pool has not tried to end.
async fn fail_work<E>(session: &Session, why: &str, own: Option<E>) -> Failure<E> {
    let report = Box::pin(session.report(Work::Several)).await;
    let wire = session.wire_report();
    let step = failed_own_step(&wire);
    // The caller gets the pool's error where the closure's could hide the cause.
    let tells_all = report.outcome == Outcome::NotApplied
        && report.verdict.effect != Effect::NotRun
        && step.is_none();
    let error = report.explain(step.unwrap_or(why));
    Failure {
        own: own.filter(|_| tells_all),
        ..Failure::reported(report, error)
    }
}

impl Context<'_> {
    /// A whole call, with its retries.
    #[track_caller]
    pub fn transaction<T, E, F>(self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        let call = self.call("transaction", None);
        self.pool.retry(call, async move |connection| {
            transaction(&self, connection, work).await
        })
    }
}
