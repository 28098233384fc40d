//! An attempt at lending a connection under a scope's terms, for good or to a closure.

use std::pin::pin;

use futures_util::TryFutureExt;

use super::attempt::Attempt;
use super::context::Context;
use crate::error::{Error, ErrorKind, FinalOutcome, Outcome};
use crate::pool::{Failure, Pooled};
use crate::postgres::backend::PgBackend;
use crate::postgres::error::{FINAL_OUTCOME, failed_own_step};
use crate::postgres::protocol::Work;
use crate::verdict::Effect;

pub(crate) async fn get<B: PgBackend>(
    context: &Context<'_, B>,
    connection: &mut Pooled<B>,
) -> Result<Pooled<B>, Failure<Error>> {
    lend(context, connection, false).await?;
    connection.pg().session.end_attempt();
    Ok(connection.take())
}

pub(crate) async fn run<B: PgBackend, T, E>(
    context: &Context<'_, B>,
    connection: &mut Pooled<B>,
    work: impl AsyncFnOnce(&mut Pooled<B>) -> Result<T, E>,
) -> Result<T, Failure<E>> {
    lend(context, connection, true).await?;
    let (session, final_outcome) = (connection.pg().session.clone(), FinalOutcome::default());
    let own = match FINAL_OUTCOME
        .scope(final_outcome.clone(), work(connection))
        .await
    {
        Ok(output) => return Ok(output),
        Err(own) => own,
    };
    let report = Box::pin(session.report(Work::Several)).await;
    let _ = final_outcome.set(report.outcome);
    let wire = session.wire_report();
    let why = match wire.outcomes.commits > 0 && report.is_transient && !context.terms.read_only {
        true => Some("the closure has committed a part of its work, so it is not run again"),
        false => failed_own_step(&wire).filter(|_| report.outcome == Outcome::NotApplied),
    };
    // The caller gets the pool's error where the closure's could hide the cause, or invite a retry.
    let tells_all = why.is_none() && report.verdict.effect != Effect::NotRun;
    let error = report.explain(why.unwrap_or("the closure failed"));
    Err(Failure {
        own: tells_all.then_some(own),
        ..Failure::reported(report, error)
    })
}

async fn lend<B: PgBackend, E>(
    context: &Context<'_, B>,
    connection: &mut Pooled<B>,
    may_repeat: bool,
) -> Result<(), Failure<E>> {
    let session = &connection.pg().session.clone();
    session.use_names(context.terms.settings.namespace());
    // The borrower must not get a server that will not do.
    if let Some(mut attempt) = Attempt::of_check(context, session) {
        let nothing = B::select_one(connection)
            .map_err(|cause| Error::caused(ErrorKind::Statement, "cannot check the server", cause));
        if let Err(error) = attempt.checked(pin!(nothing)).await {
            return Err(attempt.fail(Work::Harmless, error).await);
        }
    }
    let check = context.check.and_then(|check| check.for_loan(session));
    session.lend_under(context.terms, may_repeat, check);
    Ok(())
}
