//! An attempt at lending a connection under a scope's terms, for good or to a closure.

use std::pin::pin;

use futures_util::TryFutureExt;

use super::attempt::Attempt;
use super::context::Context;
use crate::error::{Conclusion, Error, ErrorKind, Outcome};
use crate::pool::{Failure, Pooled};
use crate::postgres::backend::PgBackend;
use crate::postgres::error::{CONCLUSION, failed_own_step};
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
    let (session, conclusion) = (connection.pg().session.clone(), Conclusion::default());
    let own = match CONCLUSION.scope(conclusion.clone(), work(connection)).await {
        Ok(output) => return Ok(output),
        Err(own) => own,
    };
    let report = Box::pin(session.report(Work::Several)).await;
    let _ = conclusion.set(report.outcome);
    let wire = session.wire_report();
    // The caller gets the pool's error where the closure's could hide the cause, or invite a retry.
    let why = match failed_own_step(&wire) {
        _ if wire.outcomes.commits > 0 && report.is_transient && !context.terms.read_only => {
            Some("the closure has committed a part of its work, so it is not run again")
        }
        None if report.verdict.effect == Effect::NotRun => Some("the closure failed"),
        step => step.filter(|_| report.outcome == Outcome::NotApplied),
    };
    let error = report.explain(why.unwrap_or("the closure failed"));
    Err(Failure {
        own: why.is_none().then_some(own),
        ..Failure::reported(report, error)
    })
}

async fn lend<B: PgBackend, E>(
    context: &Context<'_, B>,
    connection: &mut Pooled<B>,
    may_repeat: bool,
) -> Result<(), Failure<E>> {
    let session = &connection.pg().session.clone();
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
