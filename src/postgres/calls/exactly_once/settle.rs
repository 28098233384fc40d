//! Finding out whether a marked transaction committed.

use tokio::time::sleep;

use super::writer::Writer;
use crate::error::{Error, ErrorKind};
use crate::pool::backoff;
use crate::postgres::backend::PgPool;
use crate::postgres::backend::commit_table::{Manner, fence_sql};
use crate::postgres::connection::TextRow;
use crate::postgres::protocol::is_of;
use crate::shield::info;

/// A missing table, schema or grant, which waiting does not cure.
const LASTING: [&str; 2] = ["42", "3F"];

/// Whether the writer's last attempt was committed. If not, it never will be. The caller sets the
/// deadline, and says whether the attempt may have committed without its mark.
pub(super) async fn settle(
    pool: PgPool,
    writer: Box<Writer>,
    synchronous_commit: Option<String>,
    may_lack_mark: bool,
) -> Result<bool, Error> {
    let manner = Manner {
        synchronous_commit: synchronous_commit.as_deref(),
        asks_cluster: writer.cluster.is_some(),
    };
    let sql = fence_sql(&writer.table, &writer.row.id, &manner);
    let mut failures = 0;
    loop {
        match fence(&pool, &sql).await {
            Ok(row) => return read(&writer, &row, may_lack_mark),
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
    session.begin_attempt();
    let messages = connection.simple_query(sql).await?;
    // Only a fence that has committed stops a late mark, and shows that a standby has the work.
    if !session.has_committed_all() {
        return Err(unknown("the fence's commit cannot be trusted"));
    }
    session.attempt_succeeded();
    Ok(TextRow::last_of(messages))
}

fn is_lasting(error: &Error) -> bool {
    let refusal = error.as_db_error().filter(|it| it.routine().is_some());
    matches!(error.kind(), ErrorKind::Closed | ErrorKind::Config)
        || refusal.is_some_and(|refusal| is_of(refusal.code(), &LASTING))
}

fn read(writer: &Writer, row: &TextRow, may_lack_mark: bool) -> Result<bool, Error> {
    match row.parse::<i64>(0) {
        Some(number) if number == writer.number => Ok(true),
        Some(_) if may_lack_mark => Err(unknown("a proxy refused the mark, and passed COMMIT on")),
        // A logical copy of the table may lag, and a fence on it stops nothing.
        Some(number) if number < writer.number && row.parse(1) == writer.cluster => Ok(false),
        Some(_) => Err(unknown("the commit table is not the one that was marked")),
        None => Err(unknown(
            "the commit table has no row for it, so this is another server, or the row was deleted",
        )),
    }
}

fn unknown(why: &str) -> Error {
    Error::new(ErrorKind::OutcomeUnknown, why)
}
