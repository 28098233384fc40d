//! Committing with a mark.

use deadpool_postgres::Transaction;
use futures_util::future::join;
use futures_util::{FutureExt, TryStreamExt};
use postgres_protocol::escape::escape_identifier;

use super::settle::settle;
use super::writer::Writer;
use crate::error::Outcome;
use crate::pool::{Doubt, Failure};
use crate::postgres::calls::failure::Setback;
use crate::postgres::calls::runner::DriverResult;
use crate::postgres::calls::settings::Settings;
use crate::postgres::calls::terms::Terms;
use crate::postgres::commit_table::FENCED;
use crate::postgres::meaning::Work;
use crate::postgres::session::Session;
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
    let Some(mut writer) = session.take_kept::<Writer>() else {
        let setback = Setback::new("the connection is not registered", None);
        return Err(setback.judge(session, Work::Several).await);
    };
    writer.number += 1;
    let reply = mark_and_commit(&writer, terms.settings, transaction).await;
    let Err(setback) = Setback::of_commit(session, reply) else {
        session.keep(writer);
        return Ok(output);
    };
    // Nobody reads the mark's own reply, so a refusal of it shows as a silent rollback.
    let is_mark_refused = setback.cause.is_none();
    let account = Box::pin(session.account(Work::Several)).await;
    let is_row_lost = (account.error.as_ref()).is_some_and(|it| it.message().contains(FENCED));
    let mut failure = setback.with_account(account);
    if failure.error.outcome() != Outcome::NotApplied {
        let synchronous_commit = terms.settings.get("synchronous_commit").map(str::to_owned);
        let settling = Box::pin(settle(terms.pool.clone(), writer, synchronous_commit));
        failure.doubt = Some(Box::new(Doubt { output, settling }));
    } else if is_row_lost {
        failure.verdict = Verdict::not_run("commit_row_lost").at_most(RERUNS_FOR_A_LOST_ROW);
    } else if !is_mark_refused {
        session.keep(writer);
    }
    Err(failure)
}

/// One round trip. The driver sends each request at its first poll.
async fn mark_and_commit(
    writer: &Writer,
    settings: &Settings,
    transaction: Transaction<'_>,
) -> DriverResult<()> {
    let client = transaction.client();
    let own_role = match own_role_sql(writer, settings) {
        Some(sql) => Some(client.simple_query_raw(&sql).await?),
        None => None,
    };
    // An error this early means that no mark was sent, and then COMMIT must not be.
    (client.execute(&writer.mark, &[&writer.id, &writer.number]))
        .now_or_never()
        .transpose()?;
    let has_own_role = async {
        match own_role {
            Some(replies) => replies.try_for_each(|_| async { Ok(()) }).await,
            None => Ok(()),
        }
    };
    let (has_own_role, committed) = join(has_own_role, transaction.commit()).await;
    has_own_role.and(committed)
}

/// A scope's role may have no grant on the commit table. Deferred triggers must still run as that
/// role, so they are made to run first.
fn own_role_sql(writer: &Writer, settings: &Settings) -> Option<String> {
    let user = match settings.get("session_authorization") {
        Some(_) => " SET LOCAL SESSION AUTHORIZATION DEFAULT;",
        None => settings.get("role").map(|_| "")?,
    };
    let role = escape_identifier(&writer.role);
    Some(format!(
        "SET CONSTRAINTS ALL IMMEDIATE;{user} SET LOCAL ROLE {role}"
    ))
}
