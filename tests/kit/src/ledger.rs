//! The record of every write: its number, its times, and what its caller was told.

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::Instant;

use crate::{Audit, Cluster, Told, eventually};

/// Hands out distinct numbers to write, from zero, and records what became of each call.
/// `E` is whatever its user wants to keep of an error.
pub struct Ledger<E>(Arc<Mutex<Entries<E>>>);

struct Entries<E> {
    /// By number.
    told: Vec<Told>,
    calls: Vec<Call<E>>,
    acknowledged: usize,
}

#[derive(Clone, Debug)]
pub struct Call<E> {
    pub number: i64,
    pub start: Instant,
    /// `None` while the call is under way, and if it was dropped.
    pub end: Option<Instant>,
    pub failure: Option<(Told, E)>,
}

impl<E> Call<E> {
    pub fn succeeded_at(&self) -> Option<Instant> {
        self.end.filter(|_| self.failure.is_none())
    }

    pub fn failed_at(&self) -> Option<Instant> {
        self.end.filter(|_| self.failure.is_some())
    }

    pub fn error(&self) -> Option<&E> {
        self.failure.as_ref().map(|(_, error)| error)
    }
}

impl<E> Ledger<E> {
    /// Up to this many numbers, it keeps no more memory than [`take_calls`](Self::take_calls) frees.
    pub fn with_capacity(numbers: usize) -> Self {
        Self(Arc::new(Mutex::new(Entries {
            told: Vec::with_capacity(numbers),
            calls: Vec::new(),
            acknowledged: 0,
        })))
    }

    /// Has `write` store the next number. The call is on record before it is first polled.
    pub fn write<T, W, F>(&self, write: W) -> impl Future<Output = Option<T>> + use<E, T, W, F>
    where
        W: FnOnce(i64) -> F,
        F: Future<Output = Result<T, (Told, E)>>,
    {
        let (shared, mut entries) = (self.0.clone(), self.0.lock());
        let (number, index) = (entries.told.len(), entries.calls.len());
        entries.told.push(Told::Nothing);
        entries.calls.push(Call {
            number: number as i64,
            start: Instant::now(),
            end: None,
            failure: None,
        });
        async move {
            let written = write(number as i64).await;
            let entries = &mut *shared.lock();
            entries.told[number] = written
                .as_ref()
                .map_or_else(|f| f.0, |_| Told::Acknowledged);
            entries.acknowledged += usize::from(written.is_ok());
            let call = &mut entries.calls[index];
            call.end = Some(Instant::now());
            written.map_err(|f| call.failure = Some(f)).ok()
        }
    }

    /// Waits for this many more acknowledged writes.
    pub async fn progress(&self, writes: usize) {
        let acknowledged = || self.0.lock().acknowledged;
        let goal = acknowledged() + writes;
        eventually("writes go on", || async { acknowledged() >= goal }).await;
    }

    /// In the order of their starts. Writers wait while this is held.
    pub fn calls(&self) -> MappedMutexGuard<'_, [Call<E>]> {
        MutexGuard::map(self.0.lock(), |entries| &mut *entries.calls)
    }

    /// Only while no call is under way. Later audits still cover these calls.
    pub fn take_calls(&self) -> Vec<Call<E>> {
        std::mem::take(&mut self.0.lock().calls)
    }

    /// `stored` has an item for each row, in any order.
    pub fn audit(&self, stored: &[i64]) -> Audit {
        Audit::new(&self.0.lock().told, stored)
    }

    /// Panics unless the server's table agrees with what every caller was told.
    pub async fn assert_agrees_with(&self, server: &Cluster) -> Audit {
        let audit = self.audit(&server.numbers().await);
        let mismatches = audit.mismatches();
        assert!(mismatches.is_empty(), "{}", mismatches.join("; "));
        audit
    }
}

impl<E> Default for Ledger<E> {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl<E> Clone for Ledger<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
