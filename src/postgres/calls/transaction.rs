//! An attempt at a transaction.

use deadpool_postgres::{Client, Transaction};
use futures_util::future::join;

use super::exactly_once;
use super::failure::Setback;
use super::terms::{Ending, Terms};
use super::tx::{ENDED_BY_THE_WORK, Tx};
use crate::error::{Error, Outcome};
use crate::pool::Failure;
use crate::postgres::backend::{PgConnection, PgObserver};
use crate::postgres::connection::{Account, Session};
use crate::postgres::protocol::{RequestOutcome, Work};
use crate::verdict::{Effect, Verdict};

pub(super) const CANNOT_BEGIN: &str = "cannot begin a transaction";

impl Terms<'_> {
    #[track_caller]
    pub(super) fn transaction<T, E, F>(self, work: F) -> impl Future<Output = Result<T, E>>
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone,
        E: From<Error>,
    {
        let call = self.call("transaction", None);
        self.pool.retry(call, async move |connection| {
            attempt(&self, connection, work).await
        })
    }
}

pub(super) async fn attempt<T, E>(
    terms: &Terms<'_>,
    connection: &mut PgConnection,
    work: impl AsyncFnOnce(&Tx<'_>) -> Result<T, E>,
) -> Result<T, Failure<T, E>> {
    let member = connection.pg().clone();
    let session = &*member.session;
    if terms.need_mark() {
        exactly_once::register(terms, connection, session).await?;
    }
    let transaction = match begin(terms, connection).await {
        Ok(transaction) => transaction,
        Err(error) => return Err(fail(session, Setback::new(CANNOT_BEGIN, error)).await),
    };
    // The work must not see a row before this has passed.
    if let Err(setback) = terms.screen(transaction.client(), session).await {
        return Err(fail(session, setback).await);
    }
    let tx = Tx::new(transaction, session, terms.settings.namespace());
    // The settings go out with the work's first statement, which fails if they do.
    let (furnished, result) = join(terms.furnish(tx.client()), work(&tx)).await;
    let output = match (furnished, result) {
        (Ok(()), Ok(output)) => output,
        (Err(setback), _) => return Err(fail_work(terms, session, setback, None).await),
        (Ok(()), Err(own)) => {
            let setback = Setback::new("transaction failed", None);
            return Err(fail_work(terms, session, setback, Some(own)).await);
        }
    };
    if let Some(objection) = objection(terms, &member, &tx).await {
        return Err(fail_work(terms, session, Setback::new(objection, None), None).await);
    }
    if terms.need_mark() {
        return exactly_once::commit(terms, tx.into_inner(), session, output).await;
    }
    match end(terms.ending(), tx.into_inner(), session).await {
        Ok(()) => Ok(output),
        Err(setback) => Err(fail(session, setback).await),
    }
}

async fn begin<'c>(
    terms: &Terms<'_>,
    client: &'c mut Client,
) -> Result<Transaction<'c>, tokio_postgres::Error> {
    let mut builder = client.build_transaction();
    if let Some(level) = terms.options.isolation_level {
        builder = builder.isolation_level(level);
    }
    if terms.options.read_only {
        builder = builder.read_only(true);
    }
    builder.start().await
}

/// Why work that returned `Ok` must not be committed.
async fn objection(terms: &Terms<'_>, member: &PgObserver, tx: &Tx<'_>) -> Option<&'static str> {
    let session = &member.session;
    if tx.has_dropped_savepoint() {
        return Some("the transaction was rolled back, because a savepoint was left unfinished");
    }
    let is_intact = terms.options.lenient || {
        let fates = session.fates_at_rest().await;
        fates.first_commit_or_rollback.is_none() && fates.last == Some(RequestOutcome::Done)
    };
    // What a replaced primary commits is lost. A pooler may have left it since the login.
    let server = session.server();
    if !server.shares_backend() && member.watchdog.dialer.is_superseded(server) {
        session.abort("another server has been promoted");
    }
    (!is_intact || !session.may_commit().await).then_some(Setback::ROLLED_BACK)
}

async fn end(
    ending: Ending,
    transaction: Transaction<'_>,
    session: &Session,
) -> Result<(), Setback> {
    session.declare_harmless(ending != Ending::Commit);
    if ending == Ending::Rollback {
        let ended = transaction.rollback().await;
        return ended.map_err(|error| Setback::new("cannot end the transaction", error));
    }
    // If it fails, so does the commit.
    drop(ending.undo(transaction.client()));
    Setback::of_commit(session, transaction.commit().await)
}

/// For a transaction that the pool has not tried to end.
async fn fail_work<T, E>(
    terms: &Terms<'_>,
    session: &Session,
    setback: Setback,
    own: Option<E>,
) -> Failure<T, E> {
    let account = Box::pin(session.account(Work::Several)).await;
    if !terms.options.lenient && account.fates.first_commit_or_rollback.is_some() {
        // A rerun would do the same, and again without the scope's settings and its mark.
        let failure = Setback::new(ENDED_BY_THE_WORK, None).with_account(account);
        let verdict = Verdict::failed();
        return Failure { verdict, ..failure };
    }
    let failure = explain(setback, account);
    // The caller gets the pool's error where the closure's would hide a commit or a lost connection.
    let tells_all =
        failure.error.outcome() == Outcome::NotApplied && failure.verdict.effect != Effect::NotRun;
    let own = own.filter(|_| tells_all);
    Failure { own, ..failure }
}

async fn fail<T, E>(session: &Session, setback: Setback) -> Failure<T, E> {
    explain(setback, Box::pin(session.account(Work::Several)).await)
}

/// Rewords the setback if the closure may have committed something by itself.
fn explain<T, E>(mut setback: Setback, account: Account) -> Failure<T, E> {
    let context = match account.fates.first_commit_or_rollback {
        _ if account.decision.outcome == Outcome::NotApplied => None,
        Some(RequestOutcome::Committed) => {
            Some("the closure committed a part of its work, and the rest failed")
        }
        Some(_) => {
            Some("the transaction was rolled back, but what ran after that may be committed")
        }
        None if setback.cause.is_some() => None,
        None => Some("the transaction failed, and may have committed a part of its work"),
    };
    setback.context = context.map_or(setback.context, Into::into);
    setback.with_account(account)
}
