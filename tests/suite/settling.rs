//! Exactly-once writes, through real faults.

mod doubts;
pub mod storm;
mod table;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mendpool::Error;
use mendpool::postgres::Scope;

use crate::support::{INSERT, ends};

/// The end of the query that marks and commits.
pub const COMMIT: &[u8] = b"; COMMIT AND CHAIN";

/// Inserts `n`, and calls `before_commit` at the end of the first run. Also returns the runs.
async fn insert(db: &Scope, n: i64, before_commit: impl AsyncFn()) -> (Result<u64, Error>, usize) {
    let runs = AtomicUsize::new(0);
    let work = db.transaction(async |tx| {
        let inserted = tx.execute(INSERT, &[&n]).await?;
        if runs.fetch_add(1, SeqCst) == 0 {
            before_commit().await;
        }
        Ok(inserted)
    });
    (ends(work).await, runs.into_inner())
}
