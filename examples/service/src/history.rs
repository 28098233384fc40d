//! A job that one instance runs for all: it records the stock each minute.

use std::time::Duration;

use mendpool::{ErrorKind, PgPool};
use tokio::time::{interval, sleep};
use tracing::{info, warn};

/// Any number that the app uses for no other advisory lock.
const LEADER: i64 = 0x6c65_6164;
/// For a moment there can be two leaders. The primary key keeps both from recording one minute.
const RECORD: &str = "INSERT INTO stock_history \
    SELECT date_trunc('minute', now()), item, remaining FROM stock ON CONFLICT DO NOTHING";

/// Stands for leader, again and again, until the pool is closed.
pub async fn run(pool: PgPool) {
    loop {
        match pool.advisory_lock(LEADER).await {
            Ok(lock) => tokio::select! {
                biased;
                () = lock.lost() => info!("no longer the leader"),
                () = lead(&pool) => {}
            },
            Err(error) if error.kind() == ErrorKind::Closed => return,
            Err(error) => {
                warn!(%error, "cannot stand for leader");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn lead(pool: &PgPool) {
    info!("this instance leads");
    let db = pool.scope().idempotent();
    let mut minutes = interval(Duration::from_secs(60));
    loop {
        minutes.tick().await;
        if let Err(error) = db.execute(RECORD, &[]).await {
            warn!(%error, "cannot record the stock");
        }
    }
}
