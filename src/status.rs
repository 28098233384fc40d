//! A snapshot of a pool.

use std::time::Duration;

/// The figures behind the metrics, as they are right now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Open connections: idle, borrowed or being checked.
    pub size: usize,
    /// Idle connections.
    pub available: usize,
    /// Callers waiting for a connection.
    pub waiting: usize,
    /// The limit on `size`.
    pub max_size: usize,
    /// Open connections beyond `max_size`, such as those of listeners, advisory locks, the
    /// heartbeat and the slot watch.
    pub dedicated: usize,
    /// The mean age of the open connections; zero when there are none.
    pub avg_age: Duration,
    /// The mean time since the idle connections were returned; zero when there are none.
    pub avg_idle: Duration,
    /// False once the pool is closed, and while attempts to connect fail and no connection works.
    pub up: bool,
    /// The time from the first to the latest of the attempts to connect that have failed while no
    /// connection worked. Only one that succeeds brings it back to zero.
    pub outage: Duration,
    /// PostgreSQL: true while a pool that is used for writing has only read-only connections.
    ///
    /// Either it had a writable server, and has taken a read-only one after `writable_timeout`. Or
    /// its connections were read-only from their login, and have refused writes for longer than
    /// `writable_timeout` with no pause of 15 min. It is false again once the pool finds a writable
    /// server, or an open one says that it has turned writable, which PostgreSQL 13 does not.
    ///
    /// It is never true for a pool that was given to `replicas`, or whose `target_session_attrs` is
    /// `read-only`, `standby` or `prefer-standby`.
    pub read_only: bool,
    /// Connections opened so far.
    pub opened: u64,
    /// Connections closed or detached so far.
    pub closed: u64,
    /// Resets so far, automatic and manual.
    pub resets: u64,
    /// Failed attempts to connect so far.
    pub connect_errors: u64,
    /// Callers who reached their deadline without a connection so far.
    pub acquire_timeouts: u64,
    /// Callers who were turned away so far, by `max_waiters` or in overload.
    pub acquire_rejections: u64,
    /// Repeated statements and transactions so far.
    pub retries: u64,
    /// Calls that ended in [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) so far.
    pub unknown_outcomes: u64,
}

pub(crate) fn mean(durations: impl Iterator<Item = Duration>) -> Duration {
    let (sum, count) = durations.fold((Duration::ZERO, 0), |(sum, count), next| {
        (sum.saturating_add(next), count + 1)
    });
    sum.checked_div(count).unwrap_or_default()
}
