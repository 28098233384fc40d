//! Making the commit table.

use postgres_protocol::escape::escape_literal;

use crate::error::{Error, ErrorKind};
use crate::pool::{Limits, Pool};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::Context;

impl<B: PgBackend> Pool<B> {
    /// Creates the table that [exactly-once](crate::postgres::Scope::exactly_once) writes use,
    /// unless it exists. Several instances may call it at the same time, and where the table exists
    /// it needs no right to create one.
    ///
    /// If it is cancelled, the table may still be created.
    ///
    /// # Errors
    /// As for [`execute`](crate::PgPool::execute), within `acquire_timeout`.
    pub async fn create_commit_table(&self) -> Result<(), Error> {
        let limits = Limits {
            timeout: Some(self.config().acquire_timeout),
            ..Limits::idempotent()
        };
        let context = Context::new(self, limits);
        let run = async |sql: &str| {
            context
                .query_row(context.call("execute", Some(sql)), sql)
                .await
        };
        let name = escape_literal(&self.backend().postgres().commit_table.name());
        let sql = format!("SELECT pg_catalog.to_regclass({name}) IS NOT NULL");
        let exists = async || Ok::<_, Error>(run(&sql).await?.flag(0) == Some(true));
        if exists().await? {
            return Ok(());
        }
        match run(&self.commit_table_sql()).await {
            // `IF NOT EXISTS` does not see a table that another instance is creating.
            Err(error) if error.kind() == ErrorKind::Statement && exists().await? => Ok(()),
            result => result.map(drop),
        }
    }

    /// The statement that [`create_commit_table`](Self::create_commit_table) runs, for a migration.
    /// The pool's role needs `SELECT`, `INSERT`, `UPDATE` and `DELETE` on the table.
    pub fn commit_table_sql(&self) -> String {
        self.backend().postgres().commit_table.create_sql()
    }
}
