//! How long to wait before trying again.

use std::time::Duration;

use crate::config::PoolConfig;

/// The delay after a failure that followed `earlier` others.
pub(crate) fn delay(config: &PoolConfig, earlier: usize) -> Duration {
    let given = config.backoff.as_deref().unwrap_or_default();
    given
        .get(earlier)
        .or(given.last())
        .copied()
        .unwrap_or_else(|| {
            doubling(
                Duration::from_millis(50),
                Duration::from_millis(550),
                earlier,
            )
            .mul_f64(0.75 + fastrand::f64() / 4.0)
        })
}

/// The delay after a conflict between transactions: short, and spread so that the rivals part.
pub(crate) fn after_conflict(earlier: usize) -> Duration {
    doubling(
        Duration::from_millis(2),
        Duration::from_millis(250),
        earlier,
    )
    .mul_f64(fastrand::f64())
}

/// The deadline of a login of the pool's own, after `earlier` tries. It is short at first, so that
/// one that is lost in a failover does not hold up the next.
pub(crate) fn login_limit(config: &PoolConfig, earlier: usize) -> Duration {
    doubling(config.check_timeout, config.connect_timeout, earlier)
}

pub(crate) fn doubling(first: Duration, limit: Duration, times: usize) -> Duration {
    first.saturating_mul(1 << times.min(20)).min(limit)
}
