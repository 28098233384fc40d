//! Making the commit table.

use crate::error::{Error, ErrorKind};
use crate::pool::Limits;
use crate::postgres::backend::PgPool;
use crate::postgres::call::Context;

impl PgPool {
    /// Creates the table that [exactly-once](crate::postgres::Scope::exactly_once) writes use,
    /// unless it exists. Several instances may call it at the same time, and where the table exists
    /// it needs no right to create one.
    ///
    /// If it is cancelled, the table may still be created.
    ///
    /// # Errors
    /// As for [`execute`](Self::execute), within `acquire_timeout`.
    pub async fn create_commit_table(&self) -> Result<(), Error> {
        let limits = Limits {
            timeout: Some(self.config().acquire_timeout),
            ..Limits::idempotent()
        };
        let context = Context::new(self, limits);
        let name = self.backend().commit_table.name();
        let exists = async || {
            let sql = "SELECT WHERE pg_catalog.to_regclass($1) IS NOT NULL";
            Ok::<_, Error>(context.statement::<u64>("execute", sql, &[&name]).await? == 1)
        };
        if exists().await? {
            return Ok(());
        }
        match context
            .statement("batch_execute", &self.commit_table_sql(), &[])
            .await
        {
            // `IF NOT EXISTS` does not see a table that another instance is creating.
            Err(error) if error.kind() == ErrorKind::Statement && exists().await? => Ok(()),
            result => result,
        }
    }

    /// The statement that [`create_commit_table`](Self::create_commit_table) runs, for a migration.
    /// The pool's role needs `SELECT`, `INSERT`, `UPDATE` and `DELETE` on the table.
    pub fn commit_table_sql(&self) -> String {
        self.backend().commit_table.create_sql()
    }
}
