//! An app whose callers give up, and which keeps a record of every call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bench::peer::Peer;
use mendpool::{ErrorKind, Outcome, PgPool, PoolConfig};
use testkit::{Ledger, Told, Writers, told_by};
use tokio::time::timeout;

use crate::style::Style;

pub const CONNECTIONS: usize = 8;
/// As long as [`INSERT`] sleeps.
pub const WORK: Duration = Duration::from_millis(100);
pub const PATIENCE: Duration = Duration::from_secs(1);
/// Calls per second.
pub const CAPACITY: f64 = CONNECTIONS as f64 / WORK.as_secs_f64();

pub const ADD_COLUMN: &str =
    "ALTER TABLE numbers ADD app text DEFAULT current_setting('application_name')";
const INSERT: &str = "INSERT INTO numbers SELECT $1::int8 FROM pg_sleep(0.1) RETURNING n";

pub struct App {
    pub style: Style,
    pub ledger: Ledger<()>,
    peer: Peer,
}

impl App {
    /// Opens all connections, which leaves rows in the table.
    pub async fn warm(style: Style, url: &str) -> Result<Arc<Self>> {
        let url = format!("{url}?sslmode=disable&application_name={style}");
        let peer = match style.peer() {
            Some(kind) => kind.build(&url, CONNECTIONS)?,
            None => Peer::Mendpool(mendpool(style, &url)?),
        };
        peer.warm(CONNECTIONS, INSERT).await?;
        Ok(Arc::new(Self {
            style,
            ledger: Ledger::default(),
            peer,
        }))
    }

    pub fn start_call(self: &Arc<Self>, callers: &mut Writers) {
        let app = self.clone();
        let write = async move |n| app.write(n).await.map_err(|error| (told(&error), ()));
        callers.start_one(self.ledger.write(write));
    }

    async fn write(&self, n: i64) -> Result<()> {
        match (self.style, &self.peer) {
            (Style::ScopeTimeout, Peer::Mendpool(pool)) => {
                let scope = pool.scope().timeout(PATIENCE);
                scope.execute(INSERT, &[&n]).await?;
            }
            (Style::Execute, Peer::Mendpool(pool)) => {
                timeout(PATIENCE, pool.execute(INSERT, &[&n])).await??;
            }
            (Style::AcquireTimeout, Peer::Mendpool(pool)) => {
                pool.execute(INSERT, &[&n]).await?;
            }
            (_, peer) => {
                timeout(PATIENCE, peer.value(INSERT, n)).await??;
            }
        }
        Ok(())
    }
}

fn mendpool(style: Style, url: &str) -> Result<PgPool> {
    let mut config = PoolConfig::default().name(style.to_string());
    if style == Style::AcquireTimeout {
        config = config.acquire_timeout(PATIENCE);
    }
    Ok(PgPool::new(url, config.max_size(CONNECTIONS))?)
}

/// Only mendpool's own errors report an outcome.
fn told(error: &anyhow::Error) -> Told {
    let Some(error) = error.downcast_ref::<mendpool::Error>() else {
        return Told::Unknown;
    };
    match (error.kind(), error.outcome()) {
        // No caller takes a timeout for a plain failure.
        (ErrorKind::TimedOut, Outcome::Unknown) => Told::Unknown,
        _ => told_by!(error),
    }
}
