//! Whether a call gets another attempt, and when.

use std::time::Duration;

use crate::config::PoolConfig;
use crate::pool::backoff;
use crate::pool::call::{Call, Failure};
use crate::verdict::Effect;

/// Work that is stale more often than this is simply wrong.
pub(super) const STALE_RETRIES: usize = 4;

/// What the failed attempts of one call add up to.
#[derive(Default)]
pub(super) struct Failures {
    pub(super) retries: usize,
    pub(super) stale: usize,
    /// Failures whose verdict limits the reruns.
    limited: usize,
    /// The reply to one of them was lost, so it may have taken effect.
    pub(super) in_doubt: bool,
}

impl Failures {
    /// Takes in a failure, and returns the delay before the next attempt, if there is to be one.
    pub(super) fn add<E>(
        &mut self,
        failure: &Failure<E>,
        call: Call<'_>,
        stale_limit: usize,
        config: &PoolConfig,
    ) -> Option<Duration> {
        let verdict = failure.verdict;
        self.in_doubt |= verdict.effect == Effect::Unknown;
        self.stale += usize::from(verdict.effect == Effect::Stale);
        self.limited += usize::from(verdict.reruns.is_some());
        let delay = match verdict.effect {
            _ if call.limits.max_attempts == Some(self.retries + 1) => return None,
            _ if verdict.reruns.is_some_and(|most| self.limited > most) => return None,
            _ if failure.needs_idempotence && !call.limits.idempotent => return None,
            Effect::Failed => return None,
            Effect::Unknown if !call.limits.idempotent => return None,
            Effect::Stale if self.stale > stale_limit => return None,
            Effect::Conflict | Effect::Stale => backoff::after_conflict(self.retries),
            Effect::NotRun | Effect::ReadOnly | Effect::Unknown => {
                backoff::delay(config, self.retries)
            }
        };
        self.retries += 1;
        Some(delay)
    }
}
