//! An app that writes distinct numbers, and never repeats a write by itself.

use std::time::Duration;

use mendpool::deadpool_postgres::{self, Client};
use mendpool::postgres::Scope;
use mendpool::tokio_postgres;
use testkit::{Ledger, Pace, Told, Writers, told_by};

pub const WRITERS: u32 = 16;
const PACE: Pace = Pace::Every(Duration::from_millis(50));
pub const INSERT: &str = "INSERT INTO numbers (app, n) VALUES ($1, $2)";

#[derive(Clone)]
pub enum Database {
    Deadpool(deadpool_postgres::Pool),
    Mendpool(Scope),
    /// Runs the code of `Deadpool` on a connection that the scope lends.
    Borrowed(Scope),
}

pub struct App {
    pub name: &'static str,
    pub ledger: Ledger<String>,
}

impl App {
    pub fn start(name: &'static str, database: Database, writers: &mut Writers) -> Self {
        let ledger = Ledger::default();
        writers.start(&ledger, WRITERS, PACE, async move |_, n| {
            database.write(name, n).await
        });
        Self { name, ledger }
    }

    pub fn first_error(&self) -> Option<String> {
        let calls = self.ledger.calls();
        let failed = calls.iter().filter(|call| call.failure.is_some());
        failed.min_by_key(|call| call.end)?.error().cloned()
    }

    pub fn an_error_other_than(&self, allowed: Told) -> Option<String> {
        let calls = self.ledger.calls();
        let mut failures = calls.iter().filter_map(|call| call.failure.as_ref());
        let (told, message) = failures.find(|(told, _)| *told != allowed)?;
        Some(format!("{} was told {told:?}: {message}", self.name))
    }
}

impl Database {
    async fn write(&self, app: &str, n: i64) -> Result<u64, (Told, String)> {
        let told = |error: mendpool::Error| (told_by!(error), error.to_string());
        match self {
            Self::Mendpool(db) => db.execute(INSERT, &[&app, &n]).await.map_err(told),
            Self::Borrowed(db) => {
                let client = db.get().await.map_err(told)?;
                let inserted = insert(&client, app, n).await;
                inserted.map_err(|error| told(error.into()))
            }
            Self::Deadpool(pool) => {
                let client = pool.get().await;
                let client = client.map_err(|error| (Told::NotApplied, error.to_string()))?;
                let inserted = insert(&client, app, n).await;
                inserted.map_err(|error| (Told::by_driver(&error), error.to_string()))
            }
        }
    }
}

/// Code for deadpool-postgres, which knows nothing of mendpool.
async fn insert(client: &Client, app: &str, n: i64) -> Result<u64, tokio_postgres::Error> {
    let statement = client.prepare_cached(INSERT).await?;
    client.execute(&statement, &[&app, &n]).await
}
