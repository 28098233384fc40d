//! Making a connection's row in the commit table.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use uuid::Uuid;

use crate::error::{Error, ErrorKind};
use crate::postgres::connection::Session;
use crate::postgres::queries::commit_table::{CommitTable, Manner, Writer};

pub(super) const CANNOT_REGISTER: &str = "cannot register in the commit table";

/// A session keeps its latest, even if the registration was abandoned and may still be writing it.
/// After that the row may be pruned.
struct Row {
    commit_table: Arc<CommitTable>,
    id: String,
}

impl Drop for Row {
    fn drop(&mut self) {
        self.commit_table.retire(std::mem::take(&mut self.id));
    }
}

/// The caller sets the deadline.
pub(super) async fn register(
    commit_table: &Arc<CommitTable>,
    session: &Session,
    spent: Option<&Writer>,
    manner: &Manner<'_>,
) -> Result<(), Error> {
    // The id is made here, so that the row can be pruned even if the reply is never read.
    let id = Uuid::new_v4().to_string();
    *session.extensions.get::<Mutex<Option<Row>>>().lock() = Some(Row {
        commit_table: commit_table.clone(),
        id: id.clone(),
    });
    let retired = commit_table.retired();
    let sql = commit_table.register_sql(&id, &retired, session.has_writer(), spent, manner);
    let reply = session.query_row(&sql).await.map_err(|error| {
        let cure = cure(&commit_table.name(), &error);
        Error::caused(ErrorKind::Statement, &cure, error)
    })?;
    commit_table.forget(&retired);
    let (Some(schema), Some(user), Some(role)) = (reply.text(0), reply.parse(1), reply.parse(2))
    else {
        return Err(Error::new(ErrorKind::Statement, CANNOT_REGISTER));
    };
    session.set_writer(Writer {
        id,
        table: commit_table.name_in(schema),
        user: spent.map_or(user, |spent| spent.user.clone()),
        role,
        cluster: reply.parse(3),
        number: 0,
        is_lost: false,
    });
    Ok(())
}

fn cure(table: &str, error: &tokio_postgres::Error) -> String {
    match error.code() {
        Some(&SqlState::UNDEFINED_TABLE | &SqlState::INVALID_SCHEMA_NAME) => format!(
            "exactly_once needs the table {table}: call create_commit_table(), or run \
             commit_table_sql() in a migration"
        ),
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => format!(
            "exactly_once needs GRANT SELECT, INSERT, UPDATE, DELETE ON {table}, and USAGE on its \
             schema, for the pool's role"
        ),
        _ => CANNOT_REGISTER.to_owned(),
    }
}
