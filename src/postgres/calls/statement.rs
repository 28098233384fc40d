//! An attempt at one statement or batch: by itself, or in a transaction that takes as few round
//! trips as is safe.

use futures_util::future::{OptionFuture, join};
use tokio_postgres::Client;

use super::failure::Setback;
use super::pipeline::queue;
use super::runner::{DriverResult, Output, Params, Runner};
use super::terms::{Ending, Terms};
use super::transaction;
use crate::error::Error;
use crate::pool::Failure;
use crate::postgres::backend::PgConnection;
use crate::postgres::error::is_wrong_row_count;
use crate::postgres::protocol::{RequestOutcome, ServerError, Sql, Work};

impl<'a> Terms<'a> {
    #[track_caller]
    pub(super) fn statement<T: Output>(
        self,
        method: &'static str,
        sql: &'a str,
        params: Params<'a>,
    ) -> impl Future<Output = Result<T, Error>> {
        let call = self.call(method, Some(sql));
        self.pool.retry(call, async move |connection| {
            attempt(&self, connection, sql, params).await
        })
    }
}

pub(super) async fn attempt<T: Output>(
    terms: &Terms<'_>,
    connection: &mut PgConnection,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Failure<T, Error>> {
    let text = (terms.need_transaction()).then(|| Sql::read(sql.as_bytes()));
    // These wait for the statement's reply before they end the transaction: a settling returns
    // that reply, and SQL such as `COMMIT` must be caught.
    if terms.need_mark() || text.is_some_and(Sql::may_end_transaction) {
        return Box::pin(as_transaction(terms, connection, sql, params)).await;
    }
    let runner = Runner::new(connection, terms);
    let session = runner.session;
    if !T::IS_BATCH {
        session.expect_single_statement();
    }
    let result = match text {
        Some(text) => Box::pin(enclosed(terms, runner, text, sql, params)).await,
        None => bare(runner, sql, params).await,
    };
    let work = match T::IS_BATCH {
        true => Work::Several,
        false => Work::Single,
    };
    match result {
        Ok(output) => Ok(output),
        Err(setback) => Err(setback.judge(session, work).await),
    }
}

async fn as_transaction<T: Output>(
    terms: &Terms<'_>,
    connection: &mut PgConnection,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Failure<T, Error>> {
    transaction::attempt(terms, connection, async |tx| tx.run(sql, params).await).await
}

async fn bare<T: Output>(runner: Runner<'_>, sql: &str, params: Params<'_>) -> Result<T, Setback> {
    let result = T::run(runner, sql, params, || ()).await;
    let output = with_held_rows(runner, result).await?;
    // The pool would roll it back, after the caller had been told of a success.
    if T::IS_BATCH && runner.session.fates().last == Some(RequestOutcome::Done) {
        return Err(Setback::new("the batch left a transaction open", None));
    }
    Ok(output)
}

/// The end of the transaction goes out with the statement. Only a read goes out with its `BEGIN`
/// too: were that to fail, a write would commit by itself.
async fn enclosed<T: Output>(
    terms: &Terms<'_>,
    runner: Runner<'_>,
    text: Sql,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Setback> {
    let (session, ending) = (runner.session, terms.ending());
    // The attempt is harmless until a statement that may write is sent.
    session.declare_harmless(true);
    let mut end = None;
    let begin = terms.begin_sql();
    let opening = open(terms, runner, &begin);
    let run = T::run(runner, sql, params, || {
        end = Some(queue(close(ending, runner.client)));
    });
    let result = if terms.options.read_only && text.looks_like_read && !terms.screens_first(session)
    {
        let (opened, result) = join(opening, run).await;
        opened.inspect_err(|setback| session.declare_harmless(!has_escaped(runner, setback)))?;
        result
    } else {
        opening.await?;
        session.declare_harmless(terms.options.read_only);
        run.await
    };
    // The driver gives up at the first surplus row, and the rest may take long. So then the end is
    // not awaited here, but in `Setback::judge`, which has a deadline.
    let is_whole = !(result.as_ref()).is_err_and(|error| is_wrong_row_count(error))
        || session.held_rows().is_some();
    let cause = OptionFuture::from(end.filter(|_| is_whole)).await;
    let output = with_held_rows(runner, result).await?;
    // The wire decides. A second commit shows that the statement ran outside the transaction.
    let fates = session.fates();
    let has_ended_well = match ending {
        Ending::Rollback => fates.commits == 0 && fates.last == Some(RequestOutcome::RolledBack),
        Ending::Commit | Ending::UndoAndCommit => fates.commits == 1 && fates.all_committed(),
    };
    if has_ended_well {
        return Ok(output);
    }
    if fates.commits > 0 {
        session.declare_harmless(false);
    }
    let cause = cause.and_then(Result::err);
    Err(Setback::new("cannot end the transaction", cause))
}

pub(super) async fn open(
    terms: &Terms<'_>,
    runner: Runner<'_>,
    begin: &str,
) -> Result<(), Setback> {
    let begun = queue(runner.client.batch_execute(begin));
    let screened = terms.screen(runner.client, runner.session);
    let furnished = terms.furnish(runner.client);
    (begun.await).map_err(|error| Setback::new(transaction::CANNOT_BEGIN, error))?;
    screened.await?;
    furnished.await
}

async fn close(ending: Ending, client: &Client) -> DriverResult<()> {
    let undone = ending.undo(client);
    let ended = queue(client.batch_execute(match ending {
        Ending::Rollback => "ROLLBACK",
        Ending::Commit | Ending::UndoAndCommit => "COMMIT",
    }));
    undone.await?;
    ended.await
}

/// If `BEGIN` failed, or a proxy spoke for the server, the read behind it may have been prepared
/// and run without its settings. It is then forgotten. True if it was also free to write.
pub(super) fn has_escaped(runner: Runner<'_>, setback: &Setback) -> bool {
    let error = (setback.cause.as_ref()).and_then(tokio_postgres::Error::as_db_error);
    let has_escaped = error.map(ServerError::from_driver).is_some_and(|error| {
        let has_begun = setback.context != transaction::CANNOT_BEGIN && error.is_from_server();
        !has_begun && !error.is_fatal()
    });
    if has_escaped {
        runner.session.clear_statements();
    }
    has_escaped && !runner.session.server().standby
}

/// See `Session::held_rows`.
async fn with_held_rows<T: Output>(
    runner: Runner<'_>,
    mut result: DriverResult<T>,
) -> Result<T, Setback> {
    if let Some(held_rows) = runner.session.held_rows()
        && (result.as_ref().err()).is_none_or(|error| is_wrong_row_count(error))
    {
        result = Box::pin(T::run(runner.without_cache(), held_rows, &[], || ())).await;
    }
    result.map_err(|error| Setback::new("statement failed", error))
}
