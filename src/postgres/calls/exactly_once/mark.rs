//! Committing with a mark.

use std::convert::identity;

use deadpool_postgres::Transaction;
use futures_util::future::join;
use futures_util::{FutureExt, TryStreamExt};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::settle::settle;
use super::writer::{Kept, Writer};
use crate::error::Outcome;
use crate::pool::{Doubt, Failure};
use crate::postgres::backend::commit_table::{FENCED, mark_sql};
use crate::postgres::calls::failure::Setback;
use crate::postgres::calls::runner::DriverResult;
use crate::postgres::calls::settings::LocalSettings;
use crate::postgres::calls::terms::Terms;
use crate::postgres::connection::Session;
use crate::postgres::protocol::Work;
use crate::verdict::Verdict;

/// Each rerun has a new row, so more would mean that something deletes them as they are made.
const RERUNS_FOR_A_LOST_ROW: usize = 3;

/// `output` is the work's result, which a settling may yet return.
pub(in crate::postgres::calls) async fn commit<T, E>(
    terms: &Terms<'_>,
    transaction: Transaction<'_>,
    session: &Session,
    output: T,
) -> Result<T, Failure<T, E>> {
    let Kept::Writer(mut writer) = Kept::Nothing.store_in(session) else {
        let setback = Setback::new("the connection is not registered", None);
        return Err(setback.judge(session, Work::Several).await);
    };
    // If the call is dropped, its mark may still lock the row, and pruning would skip it.
    let _row = writer.row.clone();
    Kept::Row { _row }.store_in(session);
    writer.number += 1;
    let reply = mark_and_commit(&writer, terms.settings, transaction).await;
    // If COMMIT met no error and yet the attempt failed, it is the mark that was refused.
    let is_mark_refused = reply.is_ok();
    let Err(setback) = Setback::of_commit(session, reply.and_then(identity)) else {
        Kept::Writer(writer).store_in(session);
        return Ok(output);
    };
    let account = Box::pin(session.account(Work::Several)).await;
    let refusal = account.error.as_ref();
    let is_row_lost = refusal.is_some_and(|error| error.message().contains(FENCED));
    // Only the server's own refusal fails the transaction.
    let may_lack_mark = is_mark_refused && refusal.is_some_and(|error| !error.is_from_server());
    let mut failure = setback.with_account(account);
    if failure.error.outcome() != Outcome::NotApplied {
        let synchronous_commit = terms.settings.get("synchronous_commit").map(str::to_owned);
        let settling = settle(
            terms.pool.clone(),
            writer,
            synchronous_commit,
            may_lack_mark,
        );
        let settling = Box::pin(settling);
        failure.doubt = Some(Box::new(Doubt { output, settling }));
    } else if is_row_lost {
        failure.verdict = Verdict::not_run("commit_row_lost").at_most(RERUNS_FOR_A_LOST_ROW);
    } else if !is_mark_refused {
        Kept::Writer(writer).store_in(session);
    }
    Err(failure)
}

/// One round trip. Returns the reply to COMMIT, and within that the mark's, if it can be read.
async fn mark_and_commit(
    writer: &Writer,
    settings: &LocalSettings,
    transaction: Transaction<'_>,
) -> DriverResult<DriverResult<()>> {
    let client = transaction.client();
    let Some(own_role) = own_role_sql(writer, settings) else {
        // The driver sends at the first poll. If that fails, COMMIT must not be sent.
        (client.execute(&writer.mark, &[&writer.row.id, &writer.number]))
            .now_or_never()
            .transpose()?;
        return transaction.commit().await.map(Ok);
    };
    // One request: were a proxy to lose the transaction between two, the mark would commit alone.
    let (id, number) = (escape_literal(&writer.row.id), writer.number);
    let sql = format!("{own_role}; {}", mark_sql(&writer.table, &id, number));
    let replies = client.simple_query_raw(&sql).await?;
    let marked = replies.try_for_each(|_| async { Ok(()) });
    let (marked, committed) = join(marked, transaction.commit()).await;
    committed.map(|()| marked)
}

/// A scope's role may have no grant on the commit table. Deferred triggers must still run as that
/// role, so they are made to run first.
fn own_role_sql(writer: &Writer, settings: &LocalSettings) -> Option<String> {
    let user = match settings.get("session_authorization") {
        Some(_) => " SET LOCAL SESSION AUTHORIZATION DEFAULT;",
        None => settings.get("role").map(|_| "")?,
    };
    let role = escape_identifier(&writer.role);
    Some(format!(
        "SET CONSTRAINTS ALL IMMEDIATE;{user} SET LOCAL ROLE {role}"
    ))
}
