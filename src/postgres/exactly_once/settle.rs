//! Finding out whether a marked transaction committed.

use std::sync::Arc;

use tokio::time::sleep;

use super::writer::Writer;
use crate::error::{Error, ErrorKind};
use crate::pool::backoff;
use crate::postgres::backend::PgPool;
use crate::postgres::connection::TextRow;
use crate::postgres::protocol::is_of;
use crate::postgres::queries::commit_table::{Manner, fence_sql};
use crate::shield::info;

/// A missing table, schema or grant, which waiting does not cure.
const LASTING: [&str; 2] = ["42", "3F"];

/// Whether the writer's attempt of this number was committed. If not, it never will be. The caller
/// sets the deadline.
pub(super) async fn settle(
    pool: PgPool,
    writer: Arc<Writer>,
    number: i64,
    synchronous_commit: Option<String>,
) -> Result<bool, Error> {
    let manner = Manner {
        synchronous_commit: synchronous_commit.as_deref(),
        asks_cluster: writer.cluster.is_some(),
    };
    let sql = fence_sql(&writer.table, &writer.row.id, &manner);
    let mut failures = 0;
    loop {
        match fence(&pool, &sql).await {
            Ok(row) => return read(&writer, number, &row),
            Err(error) if is_lasting(&error) => return Err(error),
            Err(error) => info!(pool = pool.config().name, %error, "settling again"),
        }
        let delay = backoff::delay(pool.config(), failures);
        pool.until_closed(sleep(delay)).await;
        failures += 1;
    }
}

async fn fence(pool: &PgPool, sql: &str) -> Result<TextRow, Error> {
    let connection = pool.get_again().await?;
    let session = &connection.pg().session;
    session.begin_attempt(false);
    // Only a fence that has committed stops a late mark, and the rows come no sooner than that.
    let messages = connection.simple_query(sql).await?;
    session.end_attempt();
    Ok(TextRow::last_of(messages))
}

fn is_lasting(error: &Error) -> bool {
    let refusal = error.as_db_error().filter(|it| it.routine().is_some());
    matches!(error.kind(), ErrorKind::Closed | ErrorKind::Config)
        || refusal.is_some_and(|refusal| is_of(refusal.code(), &LASTING))
}

fn read(writer: &Writer, number: i64, row: &TextRow) -> Result<bool, Error> {
    match row.parse::<i64>(0) {
        Some(found) if found == number => Ok(true),
        // A logical copy of the table may lag, and a fence on it stops nothing.
        Some(found) if found < number && row.parse(1) == writer.cluster => Ok(false),
        Some(_) => Err(unknown("the commit table is not the one that was marked")),
        None => Err(unknown(
            "the commit table has no row for it, so this is another server, or the row was deleted",
        )),
    }
}

fn unknown(why: &str) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, why)
}
