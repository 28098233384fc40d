//! Resets, and the lesser responses to a fault.

use std::time::Duration;

use tokio::time::Instant;

use super::{Event, Job, Link, State};
use crate::verdict::{Action, reason};

/// For this long after an automatic reset, faults count as part of the same event.
const RESET_WINDOW: Duration = Duration::from_secs(5);

impl<C: 'static> State<C> {
    pub(in crate::pool) fn fault(
        &mut self,
        link: &Link,
        action: Action,
        why: &'static str,
        now: Instant,
    ) {
        // A dial may try several servers under one id. Only the connection that it kept counts.
        let record = self.open.get(&link.id);
        if !record.is_some_and(|record| std::ptr::eq(&*record.link, link)) {
            return;
        }
        if action != Action::Keep && link.generation == self.generation {
            let recent = self
                .last_automatic_reset
                .is_some_and(|at| now - at < RESET_WINDOW);
            if action == Action::Reset && (!recent || why == reason::ROLE_CHANGE) {
                self.last_automatic_reset = Some(now);
                return self.reset(why, now);
            }
            self.suspicions += 1;
        }
        self.sweep(now);
    }

    pub(in crate::pool) fn reset(&mut self, why: &'static str, now: Instant) {
        if self.closed {
            return;
        }
        self.generation += 1;
        self.last_reset = Some(now);
        std::mem::take(&mut self.generation_over).cancel();
        self.announce(Event::Reset(why));
        self.sweep(now);
        self.jobs.push(Job::Wake);
    }

    pub(in crate::pool) fn generation(&self) -> u64 {
        self.generation
    }

    /// A promised check is taking long. If one connection is dead the rest may be too, so they
    /// are all checked at once. The waiters then lose one `check_timeout`, not one per connection.
    pub(in crate::pool) fn check_overdue(&mut self, now: Instant) {
        if self.shortfall() > 0 {
            for entry in std::mem::take(&mut self.idle) {
                self.check(entry, true);
            }
        }
        self.dispatch(now);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::config::PoolConfig;
    use crate::pool::entry::Opened;

    #[test]
    fn only_the_attempt_that_won_its_dial_is_heard() {
        let (config, now) = (Arc::new(PoolConfig::default()), Instant::now());
        let dial = Link::unpooled(config.clone());
        let (winner, loser) = (dial.sibling(), dial.sibling());
        let mut state = State::new(config);
        let opened = Opened {
            connection: (),
            link: winner.clone(),
            observer: None,
        };
        state.dial_succeeded(opened, now);

        state.fault(&loser, Action::Close, reason::CONNECTION_LOST, now);
        state.fault(&loser, Action::Reset, reason::CONNECTION_LOST, now);
        assert_eq!((state.generation, state.suspicions), (0, 0));

        state.fault(&winner, Action::Reset, reason::CONNECTION_LOST, now);
        assert_eq!(state.generation, 1);
    }
}
