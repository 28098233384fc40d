//! An app that writes distinct numbers, and never repeats a write by itself.

use std::error::Error;
use std::time::Duration;

use mendpool::deadpool_postgres;
use mendpool::postgres::Scope;
use testkit::{Ledger, Pace, Told, Writers};

pub const WRITERS: u32 = 16;
const PACE: Pace = Pace::Every(Duration::from_millis(50));
pub const INSERT: &str = "INSERT INTO numbers (app, n) VALUES ($1, $2)";

#[derive(Clone)]
pub enum Database {
    Deadpool(deadpool_postgres::Pool),
    Mendpool(Scope),
}

pub struct App {
    pub name: &'static str,
    pub ledger: Ledger<String>,
}

impl App {
    pub fn start(name: &'static str, database: Database, writers: &mut Writers) -> Self {
        let ledger = Ledger::default();
        writers.start(&ledger, WRITERS, PACE, async move |_, n| {
            // The apps are compared as if none could tell what an error means for its write.
            let inserted = database.insert(name, n).await;
            inserted.map_err(|error| (Told::Unknown, error.to_string()))
        });
        Self { name, ledger }
    }

    pub fn first_error(&self) -> Option<String> {
        let calls = self.ledger.calls();
        let failed = calls.iter().filter(|call| call.failure.is_some());
        failed.min_by_key(|call| call.end)?.error().cloned()
    }
}

impl Database {
    async fn insert(&self, app: &str, n: i64) -> Result<u64, Box<dyn Error + Send + Sync>> {
        Ok(match self {
            Self::Mendpool(db) => db.execute(INSERT, &[&app, &n]).await?,
            Self::Deadpool(pool) => {
                let client = pool.get().await?;
                let statement = client.prepare_cached(INSERT).await?;
                client.execute(&statement, &[&app, &n]).await?
            }
        })
    }
}
