//! Finding out whether a marked transaction committed.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Dedicated, Needs, Pool, backoff};
use crate::postgres::backend::PgBackend;
use crate::postgres::connection::TextRow;
use crate::postgres::protocol::is_of;
use crate::postgres::queries::commit_table::Writer;
use crate::shield::info;
use crate::telemetry::Count;

/// A missing table, schema or grant, which waiting does not cure.
const LASTING: [&str; 2] = ["42", "3F"];

/// It is counted however it ends.
pub(super) async fn settle<B: PgBackend>(
    pool: &Pool<B>,
    writer: &Writer,
    fence_sql: &str,
    limit: Duration,
) -> Result<bool, Error> {
    let count = |outcome| pool.count(Count::settling(outcome));
    let mut outcome = scopeguard::guard(Outcome::Unknown, count);
    let row = timeout(limit, fence_until_answered(pool, fence_sql)).await;
    let row = row.map_err(|_| unknown("there was no answer in time"))??;
    let is_committed = read(writer, &row)?;
    *outcome = match is_committed {
        true => Outcome::Applied,
        false => Outcome::NotApplied,
    };
    Ok(is_committed)
}

/// The lost connection keeps its slot, and this one takes its place on the server. So a settling
/// waits for no borrower, who might in turn be waiting for it.
async fn fence_until_answered<B: PgBackend>(pool: &Pool<B>, sql: &str) -> Result<TextRow, Error> {
    let own = Dedicated::new(pool, "settling", Needs::Nothing)?;
    let mut failures = 0;
    loop {
        match fence(&own, sql).await {
            Err(error) if !is_lasting(&error) => {
                info!(pool = pool.config().name, %error, "settling again");
            }
            result => return result,
        }
        (own.until_closed(sleep(backoff::delay(pool.config(), failures)))).await;
        failures += 1;
    }
}

async fn fence<B: PgBackend>(own: &Dedicated<B>, sql: &str) -> Result<TextRow, Error> {
    let connection = own.get(own.config().acquire_timeout).await?;
    let session = &connection.pg().session;
    session.begin_attempt(false);
    // Only a fence that has committed stops a late mark, and the row comes no sooner than that.
    let row = session.query_row(sql).await?;
    session.end_attempt();
    Ok(row)
}

fn is_lasting(error: &Error) -> bool {
    let refusal = error.as_db_error().filter(|it| it.routine().is_some());
    matches!(error.kind(), ErrorKind::Closed | ErrorKind::Config)
        || refusal.is_some_and(|refusal| is_of(refusal.code(), &LASTING))
}

fn read(writer: &Writer, row: &TextRow) -> Result<bool, Error> {
    match row.parse::<i64>(0) {
        Some(found) if found == writer.number => Ok(true),
        // A logical copy of the table may lag, and a fence on it stops nothing.
        Some(found) if found < writer.number && row.parse(1) == writer.cluster => Ok(false),
        Some(_) => Err(unknown("the commit table is not the one that was marked")),
        None => Err(unknown(
            "the commit table has no row for it, so this is another server, or the row was deleted",
        )),
    }
}

fn unknown(why: &str) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, why)
}
