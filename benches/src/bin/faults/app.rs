//! An app that writes through one pool, and keeps a record of every call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::peer::{ECHO, Kind, Peer};
use mendpool::Status;
use testkit::{Ledger, Pace, Told, Writers};
use tokio::time::timeout;

pub const WRITERS: u32 = 16;
pub const PACE: Duration = Duration::from_millis(100);
/// The row of a leaked transaction.
const LEAKED: i64 = -1;

const INSERT: &str = "INSERT INTO numbers VALUES ($1) RETURNING n";
/// Keeps about five connections busy at a pace that costs little CPU.
const SLOW_INSERT: &str = "INSERT INTO numbers SELECT $1::int8 FROM pg_sleep(0.03) RETURNING n";

pub type Call = testkit::Call<String>;

pub struct App {
    pub kind: Kind,
    pub ledger: Ledger<String>,
    peer: Peer,
    dials_before_fault: AtomicU64,
}

impl App {
    pub fn new(kind: Kind, peer: Peer) -> Self {
        Self {
            kind,
            ledger: Ledger::default(),
            peer,
            dials_before_fault: AtomicU64::new(0),
        }
    }

    /// Only mendpool has one.
    pub fn status(&self) -> Option<Status> {
        match &self.peer {
            Peer::Mendpool(pool) => Some(pool.status()),
            _ => None,
        }
    }

    pub fn note_fault(&self) {
        self.dials_before_fault
            .fetch_add(self.dials().unwrap_or(0), Relaxed);
    }

    /// The attempts to connect since the fault, by the pool's own count.
    pub fn dials(&self) -> Option<u64> {
        let status = self.status()?;
        Some(status.opened + status.connect_errors - self.dials_before_fault.load(Relaxed))
    }

    pub fn start_writers(self: &Arc<Self>, writers: &mut Writers) {
        let app = self.clone();
        let write = move |_, n| app.write(SLOW_INSERT, n);
        writers.start(&self.ledger, WRITERS, Pace::Every(PACE), write);
    }

    /// Each caller writes once.
    pub fn start_callers(self: &Arc<Self>, count: usize, writers: &mut Writers) {
        for _ in 0..count {
            let app = self.clone();
            writers.start_one(self.ledger.write(|n| app.write(INSERT, n)));
        }
    }

    /// Every error counts as unknown, since the peers report no outcome.
    async fn write(self: Arc<Self>, sql: &'static str, n: i64) -> Result<i64, (Told, String)> {
        let written = self.peer.value(sql, n).await;
        written.map_err(|error| (Told::Unknown, format!("{error:#}")))
    }

    pub async fn warm(&self, connections: usize) -> Result<()> {
        self.peer.warm(connections, ECHO).await
    }

    pub async fn leak_transaction(&self) -> Result<()> {
        let mut lease = self.peer.get().await?;
        lease.batch("BEGIN").await?;
        lease.value(INSERT, LEAKED).await.map(drop)
    }

    pub async fn abandon_statement(&self) -> Result<()> {
        let mut lease = self.peer.get().await?;
        let statement = lease.batch("SELECT pg_sleep(20)");
        let outcome = timeout(Duration::from_millis(100), statement).await;
        ensure!(outcome.is_err(), "the statement ended: {outcome:?}");
        Ok(())
    }
}
