//! Callers of `wait_until_ready`. They cause dials, but take no connection and no place in the queue.

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Fitness, State};

impl<C: 'static> State<C> {
    /// Returns the count of refusals, for `keep_waiting`.
    pub(in crate::pool) fn tell_when_ready(
        &mut self,
        tell: oneshot::Sender<()>,
        now: Instant,
    ) -> u64 {
        // Idle connections that are due a probe get it before they count as working.
        for entry in std::mem::take(&mut self.idle) {
            match self.fitness(&entry, now) {
                Fitness::CheckBeforeUse => self.check(entry, true),
                _ => self.place(entry, now),
            }
        }
        self.awaiting_ready.push(tell);
        let refusals = self.refusals;
        self.dispatch(now);
        refusals
    }

    /// Tells those callers if the pool is ready. Returns how many connections they still lack.
    pub(super) fn answer_readiness(&mut self) -> usize {
        self.awaiting_ready.retain(|tell| !tell.is_closed());
        if self.awaiting_ready.is_empty() || self.closed {
            return 0;
        }
        let links = self.open.values().map(|record| &record.link);
        let working = links
            .filter(|link| link.generation == self.generation && link.close_reason().is_none())
            .count();
        let missing = self.config.min_idle.max(1).saturating_sub(working);
        // A full pool needs only one, since loans from before a reset may hold the other slots.
        let has_enough = missing == 0 || working > 0 && self.open.len() >= self.max_size;
        let all_being_checked = self.idle.len() + self.handed.len() + self.borrowed == 0;
        if !has_enough || all_being_checked {
            // A check that is not promised can take any time, so another connection is opened.
            return missing.max(usize::from(all_being_checked && self.promised == 0));
        }
        for tell in self.awaiting_ready.drain(..) {
            let _ = tell.send(());
        }
        0
    }
}
