//! Counting a read by where it went, and why.

use std::ops::Deref;

use parking_lot::Mutex;

use crate::pool::Pool;
use crate::postgres::backend::PgBackend;
use crate::telemetry::Count;

#[derive(Clone, Copy)]
pub(super) enum Reason {
    CaughtUp,
    AnyLag,
    Behind,
    Unavailable,
    Writable,
    Failed,
    /// The replica has given an error that it would give again.
    Refused,
    /// The primary has given no sample.
    LagUnknown,
    /// The replica withholds its LSN.
    Withheld,
    Serializable,
    NoReplicas,
    PositionMissing,
}

/// Where a read has gone so far.
pub(super) struct Destination(Mutex<Option<Reason>>);

impl Destination {
    /// The last reason that it is given is counted, however the call ends.
    pub fn counted_in<B: PgBackend>(
        pool: &Pool<B>,
        reason: Option<Reason>,
    ) -> impl Deref<Target = Self> {
        scopeguard::guard(Self(Mutex::new(reason)), |destination| {
            destination.count(pool)
        })
    }

    pub fn reason(&self) -> Option<Reason> {
        *self.0.lock()
    }

    pub fn set(&self, reason: Reason) {
        *self.0.lock() = Some(reason);
    }

    fn count<B: PgBackend>(self, pool: &Pool<B>) {
        let (server, reason) = match self.0.into_inner() {
            None => return,
            Some(Reason::CaughtUp) => ("replica", "caught_up"),
            Some(Reason::AnyLag) => ("replica", "any_lag"),
            Some(Reason::Behind) => ("primary", "behind"),
            Some(Reason::Unavailable | Reason::Writable) => ("primary", "unavailable"),
            Some(Reason::Failed | Reason::Refused) => ("primary", "failed"),
            Some(Reason::LagUnknown | Reason::Withheld) => ("primary", "lag_unknown"),
            Some(Reason::Serializable) => ("primary", "serializable"),
            Some(Reason::NoReplicas) => ("primary", "no_replicas"),
            Some(Reason::PositionMissing) => ("primary", "position_missing"),
        };
        pool.count(Count::Read { server, reason });
    }
}
