//! A connection's row in the commit table.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use uuid::Uuid;

use crate::error::{Error, ErrorKind};
use crate::pool::Failure;
use crate::postgres::backend::PgConnection;
use crate::postgres::call::Context;
use crate::postgres::connection::{Session, TextRow};
use crate::postgres::protocol::Work;
use crate::postgres::queries::commit_table::{CommitTable, Manner};

const CANNOT_REGISTER: &str = "cannot register in the commit table";
/// While an old snapshot is held, as by a backup, each mark has to read past all the earlier
/// versions of its row. So a connection takes a new row after this many.
const MARKS_PER_ROW: i64 = 250;

/// Once nobody holds it, the row may be pruned.
pub(super) struct Row {
    commit_table: Arc<CommitTable>,
    pub id: String,
}

impl Drop for Row {
    fn drop(&mut self) {
        self.commit_table.retire(std::mem::take(&mut self.id));
    }
}

pub(super) struct Writer {
    pub row: Arc<Row>,
    /// With the schema in which the row was made, whatever a scope's `search_path` says.
    pub table: String,
    /// The connection's own session user and role.
    pub user: String,
    pub role: String,
    pub cluster: Option<i64>,
    /// That of the last attempt.
    pub number: AtomicI64,
}

/// What a session keeps of the commit table.
#[derive(Default)]
enum Registration {
    #[default]
    None,
    /// Held until the next one, since an abandoned request may still be writing the row.
    Begun {
        _row: Arc<Row>,
    },
    Done(Arc<Writer>),
}

impl Writer {
    /// The connection's, which is registered first if need be.
    pub(super) async fn of<T, E>(
        context: &Context<'_>,
        connection: &PgConnection,
    ) -> Result<Arc<Self>, Failure<T, E>> {
        let session = &connection.pg().session;
        let registration = session.extensions.get::<Mutex<Registration>>();
        let is_renewal = match &*registration.lock() {
            Registration::Done(writer) if writer.number.load(Relaxed) < MARKS_PER_ROW => {
                return Ok(writer.clone());
            }
            other => matches!(other, Registration::Done(_)),
        };
        // The id is made here, so that the row can be pruned even if the reply is never read.
        let row = Arc::new(Row {
            commit_table: context.pool.backend().commit_table.clone(),
            id: Uuid::new_v4().to_string(),
        });
        *registration.lock() = Registration::Begun { _row: row.clone() };
        session.declare_harmless();
        let writer = match Box::pin(Self::register(context, connection, row, is_renewal)).await {
            Ok(writer) => Arc::new(writer),
            Err(error) => {
                let report = Box::pin(session.report(Work::Harmless)).await;
                return Err(Failure::reported(report, error));
            }
        };
        *registration.lock() = Registration::Done(writer.clone());
        // The registration's commit is no part of the work.
        session.begin_attempt(false);
        Ok(writer)
    }

    async fn register(
        context: &Context<'_>,
        connection: &PgConnection,
        row: Arc<Row>,
        is_renewal: bool,
    ) -> Result<Self, Error> {
        let commit_table = &row.commit_table;
        let manner = Manner {
            synchronous_commit: context.terms.settings.get("synchronous_commit"),
            asks_cluster: connection.pg().session.server().cluster.is_some(),
        };
        let retired = commit_table.retired();
        let sql = commit_table.register_sql(&row.id, &retired, is_renewal, &manner);
        let reply = TextRow::last_of(connection.simple_query(&sql).await.map_err(|error| {
            Error::caused(
                ErrorKind::Statement,
                &cure(&commit_table.name(), &error),
                error,
            )
        })?);
        commit_table.forget(&retired);
        let (Some(schema), Some(user), Some(role)) =
            (reply.text(0), reply.parse(1), reply.parse(2))
        else {
            return Err(Error::new(ErrorKind::Statement, CANNOT_REGISTER));
        };
        Ok(Self {
            table: commit_table.name_in(schema),
            row,
            user,
            role,
            cluster: reply.parse(3),
            number: AtomicI64::new(0),
        })
    }
}

/// The session's next attempt registers anew.
pub(super) fn forget(session: &Session) {
    *session.extensions.get::<Mutex<Registration>>().lock() = Registration::None;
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
