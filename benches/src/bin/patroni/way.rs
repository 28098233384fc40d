//! The ways of writing a number, and what their errors tell the caller.

use std::time::Duration;

use bench::peer::Peer;
use deadpool_postgres::ClientWrapper;
use mendpool::{ErrorKind, Outcome, PgPool};
use testkit::Told;
use tokio_postgres::types::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Execute,
    Transaction,
    Borrowed,
    ExecuteOnce,
    TransactionOnce,
}

/// For exactly-once writers: longer than any outage here, and shorter than a hang.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// A statement that stores the number `$1`.
pub struct Insert {
    pub sql: String,
    pub behind_pooler: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Failure {
    pub told: Told,
    pub message: String,
}

impl Way {
    pub async fn write(self, peer: &Peer, insert: &Insert, n: i64) -> Result<u64, Failure> {
        match peer {
            Peer::Mendpool(pool) => Ok(self.write_to_mendpool(pool, insert, n).await?),
            Peer::Deadpool(pool) => Ok(insert.run(&*pool.get().await?, n).await?),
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

impl From<mendpool::Error> for Failure {
    fn from(error: mendpool::Error) -> Self {
        let told = match (error.outcome(), error.kind()) {
            (Outcome::NotApplied, _) => Told::NotApplied,
            (Outcome::Applied, _) => Told::Applied,
            (Outcome::Unknown, ErrorKind::OutcomeUnknown) => Told::Unknown,
            (Outcome::Unknown, _) => Told::Failed,
        };
        let message = format!("{:?}: {error}", error.kind());
        Self { told, message }
    }
}

impl From<deadpool_postgres::PoolError> for Failure {
    fn from(error: deadpool_postgres::PoolError) -> Self {
        Self {
            told: Told::NotApplied,
            message: format!("{:#}", anyhow::Error::new(error)),
        }
    }
}

/// What a careful user of the bare driver would conclude.
impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let told = match error.as_db_error() {
            Some(refusal) if refusal.severity() == "ERROR" => Told::NotApplied,
            _ => Told::Unknown,
        };
        let message = format!("{:#}", anyhow::Error::new(error));
        Self { told, message }
    }
}
