//! The ways of writing a number, and what their errors tell the caller.

use std::time::Duration;

use bench::peer::Peer;
use deadpool_postgres::ClientWrapper;
use mendpool::PgPool;
use testkit::{Told, told_by};
use tokio_postgres::types::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Execute,
    Transaction,
    Borrowed,
    ExecuteOnce,
    TransactionOnce,
    BorrowedOnce,
}

/// For exactly-once writers: longer than any outage here, and shorter than a hang.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// A statement that stores the number `$1`.
pub struct Insert {
    pub sql: String,
    pub behind_pooler: bool,
}

impl Way {
    /// Fails with what the caller was told, and the error's message.
    pub async fn write(self, peer: &Peer, insert: &Insert, n: i64) -> Result<u64, (Told, String)> {
        match peer {
            Peer::Mendpool(pool) => {
                let written = self.write_to_mendpool(pool, insert, n).await;
                written.map_err(|error| (told_by!(error), format!("{:?}: {error}", error.kind())))
            }
            Peer::Deadpool(pool) => {
                let client = pool.get().await;
                let client = client.map_err(|error| (Told::NotApplied, with_causes(error)))?;
                let written = insert.run(&client, n).await;
                written.map_err(|error| (Told::by_driver(&error), with_causes(error)))
            }
            _ => unreachable!("no other pool is in this benchmark"),
        }
    }

    async fn write_to_mendpool(
        self,
        pool: &PgPool,
        insert: &Insert,
        n: i64,
    ) -> Result<u64, mendpool::Error> {
        let sql = insert.sql.as_str();
        let once = pool.scope().exactly_once().timeout(TIMEOUT);
        match self {
            Self::ExecuteOnce => once.execute(sql, &[&n]).await,
            Self::TransactionOnce => {
                once.transaction(async |tx| tx.execute(sql, &[&n]).await)
                    .await
            }
            Self::Execute => pool.execute(sql, &[&n]).await,
            Self::Transaction => {
                pool.transaction(async |tx| Ok(tx.execute(sql, &[&n]).await?))
                    .await
            }
            Self::BorrowedOnce => {
                let client = once.get().await?;
                Ok(insert.run(&client, n).await?)
            }
            Self::Borrowed => {
                let client = pool.get().await?;
                Ok(insert.run(&client, n).await?)
            }
        }
    }
}

impl Insert {
    async fn run(&self, client: &ClientWrapper, n: i64) -> Result<u64, tokio_postgres::Error> {
        if self.behind_pooler {
            client.execute_typed(&self.sql, &[(&n, Type::INT8)]).await
        } else {
            let statement = client.prepare_cached(&self.sql).await?;
            client.execute(&statement, &[&n]).await
        }
    }
}

fn with_causes(error: impl Into<anyhow::Error>) -> String {
    format!("{:#}", error.into())
}
