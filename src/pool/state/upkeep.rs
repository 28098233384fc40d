//! Reaping, resizing, closing, and the figures.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Event, Job, Observer, State};
use crate::status::{Status, mean};

impl<C: 'static> State<C> {
    pub(in crate::pool) fn reap(&mut self, now: Instant) {
        self.sweep(now);

        // `min_idle` of the unused connections are kept, however many others are idle. If those
        // counted too, a spare would be opened at each use of them and closed at each lull.
        let unused = self.idle.partition_point(|entry| entry.is_unused(now));
        let surplus = unused.saturating_sub(self.config.min_idle);
        for entry in self.idle.drain(..surplus).collect::<Vec<_>>() {
            self.disconnect(entry, "idle");
        }
        let missing = self
            .config
            .min_idle
            .saturating_sub(self.idle.len() + self.promised);
        self.dial(self.shortfall() + missing, now);

        self.warn_of_borrowers(now);
    }

    /// Looks over every idle connection, oldest first.
    pub(super) fn sweep(&mut self, now: Instant) {
        for entry in std::mem::take(&mut self.idle) {
            self.place(entry, now);
        }
        self.dispatch(now);
    }

    fn warn_of_borrowers(&mut self, now: Instant) {
        let Some(limit) = self.config.warn_held_after else {
            return;
        };
        for record in self.open.values_mut() {
            if let Some((caller, since)) =
                record.borrower.take_if(|(_, since)| now - *since >= limit)
            {
                self.jobs
                    .push(Job::Announce(Event::HeldTooLong(caller, now - since)));
            }
        }
    }

    pub(in crate::pool) fn resize(&mut self, max_size: usize, now: Instant) {
        self.max_size = max_size;
        self.sweep(now);
    }

    pub(in crate::pool) fn close(&mut self, now: Instant) {
        self.closed = true;
        self.generation_over.cancel();
        self.sweep(now);
        self.jobs.push(Job::Wake);
    }

    pub(in crate::pool) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(in crate::pool) fn is_drained(&self) -> bool {
        self.closed && self.open.is_empty() && self.closing == 0 && self.pacer.in_flight == 0
    }

    pub(super) fn wake_if_drained(&mut self) {
        if self.is_drained() {
            self.jobs.push(Job::Wake);
        }
    }

    pub(in crate::pool) fn observers(&self) -> Vec<Arc<dyn Observer>> {
        self.open
            .values()
            .filter_map(|record| record.observer.clone())
            .collect()
    }

    pub(in crate::pool) fn is_up(&self, now: Instant) -> bool {
        !self.closed && (!self.pacer.is_failing(now) || self.has_working_connection())
    }

    pub(in crate::pool) fn gauges(&self, now: Instant) -> Status {
        Status {
            size: self.open.len(),
            available: self.idle.len(),
            waiting: self.waiting(),
            max_size: self.max_size,
            avg_age: mean(self.open.values().map(|record| now - record.opened_at)),
            avg_idle: mean(self.idle.iter().map(|entry| now - entry.idle_since)),
            up: self.is_up(now),
            outage: (self.down).map_or(Duration::ZERO, |(first, last)| last - first),
            read_only: self.writes.is_read_only(self.config.writable_timeout, now),
            ..Status::default()
        }
    }
}
