//! Counting a read by where it went, and why.

use parking_lot::Mutex;

use crate::postgres::pool::PgPool;
use crate::telemetry::Count;

#[derive(Clone, Copy)]
pub(super) enum Reason {
    CaughtUp,
    AnyLag,
    Behind,
    Unavailable,
    Failed,
    LagUnknown,
    Serializable,
    NoReplicas,
    PositionMissing,
}

/// Counts the last reason that it was given, however the call ends.
pub(super) struct Tally<'a> {
    pool: &'a PgPool,
    reason: Mutex<Option<Reason>>,
}

impl<'a> Tally<'a> {
    pub fn new(pool: &'a PgPool, reason: Option<Reason>) -> Self {
        let reason = Mutex::new(reason);
        Self { pool, reason }
    }

    pub fn set(&self, reason: Reason) {
        *self.reason.lock() = Some(reason);
    }
}

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        let (server, reason) = match *self.reason.get_mut() {
            None => return,
            Some(Reason::CaughtUp) => ("replica", "caught_up"),
            Some(Reason::AnyLag) => ("replica", "any_lag"),
            Some(Reason::Behind) => ("primary", "behind"),
            Some(Reason::Unavailable) => ("primary", "unavailable"),
            Some(Reason::Failed) => ("primary", "failed"),
            Some(Reason::LagUnknown) => ("primary", "lag_unknown"),
            Some(Reason::Serializable) => ("primary", "serializable"),
            Some(Reason::NoReplicas) => ("primary", "no_replicas"),
            Some(Reason::PositionMissing) => ("primary", "position_missing"),
        };
        self.pool.count(Count::Read { server, reason });
    }
}
