//! An app that writes distinct numbers, and never repeats a write by itself.

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mendpool::deadpool_postgres;
use mendpool::postgres::Scope;
use testkit::{Audit, Cluster, Ledger, Told};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tokio_util::sync::CancellationToken;

pub const WRITERS: u32 = 16;
const PACE: Duration = Duration::from_millis(50);
/// No key, so that a repeated write shows.
pub const CREATE_TABLE: &str = "CREATE TABLE numbers (app text, n int8)";
pub const INSERT: &str = "INSERT INTO numbers VALUES ($1, $2)";

pub enum Database {
    Deadpool(deadpool_postgres::Pool),
    Mendpool(Scope),
}

pub struct App {
    pub name: &'static str,
    database: Database,
    ledger: Ledger,
    /// These two count since the timeline's last line.
    pub writes: AtomicUsize,
    pub errors: AtomicUsize,
    pub first_error: OnceLock<String>,
}

impl App {
    pub fn new(name: &'static str, database: Database) -> Arc<Self> {
        Arc::new(Self {
            name,
            database,
            ledger: Ledger::default(),
            writes: 0.into(),
            errors: 0.into(),
            first_error: OnceLock::new(),
        })
    }

    pub fn start_writers(self: &Arc<Self>, tasks: &mut JoinSet<()>, stop: &CancellationToken) {
        for writer in 0..WRITERS {
            let (app, stop) = (self.clone(), stop.clone());
            let mut ticks = interval_at(Instant::now() + PACE * writer / WRITERS, PACE);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            tasks.spawn(async move {
                while stop.run_until_cancelled(ticks.tick()).await.is_some() {
                    app.write().await;
                }
            });
        }
    }

    pub async fn audit(&self, server: &Cluster) -> Audit {
        let name = self.name;
        let sql = format!("SELECT ARRAY(SELECT n FROM numbers WHERE app = '{name}')");
        self.ledger.audit(&server.value::<Vec<i64>>(&sql).await)
    }

    async fn write(&self) {
        let n = self.ledger.next_number();
        let (told, count) = match self.insert(n).await {
            Ok(_) => (Told::Acknowledged, &self.writes),
            Err(error) => {
                let _ = self.first_error.set(error.to_string());
                (Told::Unknown, &self.errors)
            }
        };
        self.ledger.record(n, told);
        count.fetch_add(1, Relaxed);
    }

    async fn insert(&self, n: i64) -> Result<u64, Box<dyn Error + Send + Sync>> {
        Ok(match &self.database {
            Database::Mendpool(db) => db.execute(INSERT, &[&self.name, &n]).await?,
            Database::Deadpool(pool) => {
                let client = pool.get().await?;
                let statement = client.prepare_cached(INSERT).await?;
                client.execute(&statement, &[&self.name, &n]).await?
            }
        })
    }
}
