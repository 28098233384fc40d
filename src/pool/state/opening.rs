//! Starting dials, and taking in their results.

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Entry, Event, Job, Record, State};
use crate::backend::{ConnectError, DialFailure};
use crate::pool::entry::Opened;

/// The right to one dial. It holds a slot until `dial_ended`.
pub(in crate::pool) struct Ticket {
    pub(in crate::pool) id: u64,
    pub(in crate::pool) generation: u64,
    pub(in crate::pool) generation_over: CancellationToken,
    pub(in crate::pool) round: usize,
}

impl<C: 'static> State<C> {
    pub(super) fn dial(&mut self, wanted: usize, now: Instant) {
        if self.closed {
            return;
        }
        let room = self.max_size.saturating_sub(self.open.len() + self.closing);
        for _ in 0..self.pacer.start(wanted.min(room), now) {
            self.dials += 1;
            self.jobs.push(Job::Dial(Ticket {
                id: self.dials,
                generation: self.generation,
                generation_over: self.generation_over.clone(),
                round: self.pacer.round(),
            }));
        }
    }

    pub(in crate::pool) fn dial_ended(&mut self) {
        self.pacer.in_flight -= 1;
        self.wake_if_drained();
    }

    pub(in crate::pool) fn dial_succeeded(&mut self, opened: Opened<C>, now: Instant) {
        let record = Record {
            opened_at: now,
            link: opened.link.clone(),
            observer: opened.observer.clone(),
            borrower: None,
        };
        self.open.insert(opened.link.id, record);
        self.down = None;
        self.announce(Event::Opened);
        if let Some(outage) = self.pacer.succeeded(now) {
            self.announce(Event::Recovered(outage));
        }
        self.offer(Box::new(Entry::new(opened, self.suspicions, now)), now);
    }

    /// Returns when to dispatch again.
    pub(in crate::pool) fn dial_failed(
        &mut self,
        round: usize,
        error: ConnectError,
        now: Instant,
    ) -> Instant {
        let first = self.pacer.last_error().is_none();
        let retry_at = self.pacer.failed(round, &error, &self.config, now);
        if !self.has_working_connection() {
            self.down = Some((self.down.map_or(now, |(first, _)| first), now));
            if error.reason == DialFailure::LoginRefused {
                self.refusals += 1;
                self.jobs.push(Job::Wake);
            }
        }
        self.announce(Event::DialFailed { error, first });
        retry_at
    }
}
