//! An attempt at a transaction that commits with a mark.

use std::sync::atomic::Ordering::Relaxed;

use super::settle::settle;
use super::writer::{Writer, forget};
use crate::error::Outcome;
use crate::pool::Failure;
use crate::postgres::backend::PgConnection;
use crate::postgres::call::{self, Context, Tx};
use crate::postgres::protocol::{CANNOT_MARK, ServerError, WireError, is_of};
use crate::postgres::queries::commit_table::{FENCED, mark_sql};
use crate::verdict::Verdict;

/// Each rerun has a new row, so more would mean that something deletes them as they are made.
const RERUNS_FOR_A_LOST_ROW: usize = 3;

pub(crate) async fn transaction<T, E>(
    context: &Context<'_>,
    connection: &mut PgConnection,
    work: impl AsyncFnOnce(&Tx<'_>) -> Result<T, E>,
) -> Result<T, Failure<T, E>> {
    let (writer, settings) = (
        Writer::of(context, connection).await?,
        &context.terms.settings,
    );
    let number = writer.number.fetch_add(1, Relaxed) + 1;
    let changes_user = settings.get("session_authorization").is_some();
    let user = changes_user.then_some(&*writer.user);
    let mark = mark_sql(&writer.table, &writer.row.id, number, user, &writer.role);
    let mut failure = match call::transaction(context, connection, mark, work).await {
        Ok(output) => return Ok(output),
        Err(failure) => failure,
    };
    let session = &connection.pg().session;
    let report = session.wire_report();
    let error = report.error.as_ref().and_then(WireError::server_error);
    if report.has_marked && failure.error.outcome() != Outcome::NotApplied {
        // No later call may change the row that the settling reads.
        forget(session);
        let synchronous_commit = settings.get("synchronous_commit").map(str::to_owned);
        let settling = settle(context.pool.clone(), writer, number, synchronous_commit);
        failure.settling = Some(Box::pin(settling));
    } else if error.is_some_and(is_row_lost) {
        forget(session);
        failure.verdict = Verdict::not_run("commit_row_lost").at_most(RERUNS_FOR_A_LOST_ROW);
    }
    Err(failure)
}

/// If it is the table or a grant that is gone, the next registration names the cure.
fn is_row_lost(error: &ServerError) -> bool {
    error.note() == Some(CANNOT_MARK)
        && (error.message().contains(FENCED) || is_of(error.code(), &["42", "3F"]))
}
