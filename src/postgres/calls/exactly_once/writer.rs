//! A connection's row in the commit table.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Statement};
use uuid::Uuid;

use crate::pool::Failure;
use crate::postgres::backend::commit_table::{CommitTable, Manner, mark_sql};
use crate::postgres::calls::failure::Setback;
use crate::postgres::calls::terms::Terms;
use crate::postgres::connection::{Session, TextRow};
use crate::postgres::protocol::Work;

const CANNOT_REGISTER: &str = "cannot register in the commit table";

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

/// The session keeps it between calls. An attempt takes it for its mark, and gives it back only if
/// no doubt is left, so no later call can change the row that a settling reads.
pub(super) struct Writer {
    pub row: Arc<Row>,
    /// With the schema in which the row was made, whatever a scope's `search_path` says.
    pub table: String,
    /// The connection's own.
    pub role: String,
    pub cluster: Option<i64>,
    pub mark: Statement,
    /// That of the last mark to be sent.
    pub number: i64,
}

/// What a session keeps of the commit table.
#[derive(Default)]
pub(super) enum Kept {
    #[default]
    Nothing,
    Writer(Box<Writer>),
    /// DedicatedSession until the next registration, since an abandoned request may still be writing it.
    Row {
        _row: Arc<Row>,
    },
}

impl Kept {
    /// Returns what the session kept before.
    pub fn store_in(self, session: &Session) -> Self {
        std::mem::replace(&mut session.extensions.get::<Mutex<Self>>().lock(), self)
    }
}

/// Makes sure that the session keeps a writer.
pub(in crate::postgres::calls) async fn register<T, E>(
    terms: &Terms<'_>,
    client: &Client,
    session: &Session,
) -> Result<(), Failure<T, E>> {
    if let writer @ Kept::Writer(_) = Kept::Nothing.store_in(session) {
        writer.store_in(session);
        return Ok(());
    }
    session.declare_harmless(true);
    match Box::pin(add_writer(terms, client, session)).await {
        Ok(writer) => Kept::Writer(Box::new(writer)).store_in(session),
        Err(setback) => return Err(setback.judge(session, Work::Harmless).await),
    };
    // The registration's commit is no part of the work.
    session.begin_attempt();
    Ok(())
}

async fn add_writer(
    terms: &Terms<'_>,
    client: &Client,
    session: &Session,
) -> Result<Writer, Setback> {
    let commit_table = &terms.pool.backend().commit_table;
    // The id is made here, so that the row can be pruned even if the reply is never read.
    let row = Arc::new(Row {
        commit_table: commit_table.clone(),
        id: Uuid::new_v4().to_string(),
    });
    Kept::Row { _row: row.clone() }.store_in(session);
    let manner = Manner {
        synchronous_commit: terms.settings.get("synchronous_commit"),
        asks_cluster: session.server().cluster.is_some(),
    };
    let retired = commit_table.retired();
    let sql = commit_table.register_sql(&row.id, &retired, &manner);
    let with_cure = |error| Setback::new(cure(&commit_table.name(), &error), error);
    let reply = TextRow::last_of(client.simple_query(&sql).await.map_err(with_cure)?);
    commit_table.forget(&retired);
    let (Some(schema), Some(role)) = (reply.text(0), reply.parse(1)) else {
        return Err(Setback::new(CANNOT_REGISTER, None));
    };
    let table = commit_table.name_in(schema);
    let sql = mark_sql(&table, "$1", "$2");
    let mark = client.prepare(&sql).await.map_err(with_cure)?;
    Ok(Writer {
        row,
        table,
        role,
        cluster: reply.parse(2),
        mark,
        number: 0,
    })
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
