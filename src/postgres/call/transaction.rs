//! An attempt at a transaction.

use super::attempt::Attempt;
use super::context::Context;
use super::tx::Tx;
use crate::error::{Error, ErrorKind, Outcome, RolledBack};
use crate::pool::Failure;
use crate::postgres::backend::{PgConnection, PgObserver};
use crate::postgres::connection::Session;
use crate::postgres::error::{ROLLED_BACK, failed_step};
use crate::postgres::protocol::{Mark, Span, WireError, Work};
use crate::verdict::Effect;

/// The `mark`, which may be empty, goes out with `COMMIT`.
pub(crate) async fn transaction<T, E>(
    context: &Context<'_>,
    connection: &mut PgConnection,
    mark: Mark,
    work: impl AsyncFnOnce(&Tx<'_>) -> Result<T, E>,
) -> Result<T, Failure<T, E>> {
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
    let rolled_back = RolledBack::default();
    let output = match ROLLED_BACK.scope(rolled_back.clone(), work(&tx)).await {
        Ok(output) => output,
        Err(own) => {
            let failure = fail_work(session, "transaction failed", Some(own)).await;
            if failure.error.outcome() == Outcome::NotApplied {
                let _ = rolled_back.set(());
            }
            return Err(failure);
        }
    };
    let allowed = match tx.has_dropped_savepoint() {
        true => Err("the transaction was rolled back, because a savepoint was left unfinished"),
        false => session.allow_commit(tx.client(), mark).await,
    };
    if let Err(why) = allowed {
        return Err(fail_work(session, why, None).await);
    }
    // What a replaced primary commits is lost. A pooler may have left it since the login.
    let server = session.server();
    if !server.shares_backend() && watchdog.dialer.is_superseded(server) {
        session.abort("another server has been promoted");
    }
    let Err(cause) = tx.into_inner().commit().await else {
        return Ok(output);
    };
    let context = failed_own_step(session).unwrap_or_else(|| "cannot commit".to_owned());
    let error = Error::caused(ErrorKind::Statement, &context, cause);
    Err(Failure {
        output: Some(output),
        ..attempt.fail(Work::Several, error).await
    })
}

/// For a transaction that the pool has not tried to end.
async fn fail_work<T, E>(session: &Session, why: &str, own: Option<E>) -> Failure<T, E> {
    let report = Box::pin(session.report(Work::Several)).await;
    let step = failed_own_step(session);
    // The caller gets the pool's error where the closure's could hide the cause.
    let tells_all = report.outcome == Outcome::NotApplied
        && report.verdict.effect != Effect::NotRun
        && step.is_none();
    let error = report.explain(step.as_deref().unwrap_or(why));
    Failure {
        own: own.filter(|_| tells_all),
        ..Failure::reported(report, error)
    }
}

fn failed_own_step(session: &Session) -> Option<String> {
    let error = session.wire_report().error;
    let step = error.as_ref().and_then(WireError::server_error);
    step.and_then(failed_step).map(str::to_owned)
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
            transaction(&self, connection, Mark::new(), work).await
        })
    }
}
