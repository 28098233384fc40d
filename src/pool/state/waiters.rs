//! Callers: arriving, being served, and giving up.

use std::time::Duration;

use tokio::time::Instant;

use super::{Caller, Entry, Fitness, Job, State};
use crate::backend::DialFailure;
use crate::error::{Error, ErrorKind};

pub(in crate::pool) enum Arrival<C> {
    Served(Box<Entry<C>>),
    /// Counted as waiting until `claim` succeeds or `leave` is called.
    Queued {
        refusals: u64,
    },
    /// `max_waiters` callers wait already.
    TurnedAway(Error),
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::pool) enum Entrance {
    First,
    /// A call that has had a connection comes back to retry, and is never turned away.
    Again,
}

impl Entrance {
    pub(in crate::pool) fn after(failed_attempts: usize) -> Self {
        match failed_attempts {
            0 => Self::First,
            _ => Self::Again,
        }
    }
}

/// What a caller would find.
pub(crate) enum Supply {
    NotFull,
    Idle,
    AllInUse,
}

impl<C: 'static> State<C> {
    pub(in crate::pool) fn arrive(
        &mut self,
        caller: Caller,
        entrance: Entrance,
        now: Instant,
    ) -> Arrival<C> {
        if self.closed {
            return Arrival::Closed;
        }
        self.ensure_reaper();
        let fit = |entry: &Entry<C>| self.fitness(entry, now) == Fitness::Fit;
        if self.waiting == self.handed
            && self.idle.last().is_some_and(|newest| fit(newest))
            && let Some(entry) = self.idle.pop()
        {
            self.lend(&entry, caller, now);
            return Arrival::Served(entry);
        }
        if entrance == Entrance::First && self.is_queue_full() {
            return Arrival::TurnedAway(self.queue_full_error());
        }
        self.waiting += 1;
        self.dispatch(now);
        Arrival::Queued {
            refusals: self.refusals,
        }
    }

    /// A slot that is not borrowed will serve a waiter once it is dialed or checked, so that waiter
    /// does not count. A cold pool then takes as many callers as a warm one.
    fn is_queue_full(&self) -> bool {
        let unborrowed = self.max_size.saturating_sub(self.borrowed);
        (self.config.max_waiters)
            .is_some_and(|limit| self.waiting >= limit.saturating_add(unborrowed))
    }

    fn queue_full_error(&self) -> Error {
        let full = format!(
            "max_waiters reached ({} borrowed of at most {}, {} waiting)",
            self.borrowed, self.max_size, self.waiting,
        );
        match self.pacer.last_error() {
            Some(error) if self.open.len() < self.max_size => {
                error.to_error(ErrorKind::Busy, &format!("{full}, and dials fail"))
            }
            _ => Error::new(ErrorKind::Busy, full),
        }
    }

    fn lend(&mut self, entry: &Entry<C>, caller: Caller, now: Instant) {
        self.borrowed += 1;
        self.set_borrower(entry, Some((caller, now)));
    }

    /// Accepts what a waiter took from the queue, unless it went bad on the way.
    pub(in crate::pool) fn claim(
        &mut self,
        entry: Box<Entry<C>>,
        caller: Caller,
        now: Instant,
    ) -> Option<Box<Entry<C>>> {
        self.handed -= 1;
        if self.unwanted(&entry, now).is_some() {
            self.offer(entry, now);
            return None;
        }
        self.waiting -= 1;
        self.lend(&entry, caller, now);
        Some(entry)
    }

    /// The waiter must have left the queue already, so that what was meant for it is free again.
    pub(in crate::pool) fn leave(&mut self, now: Instant) {
        self.waiting -= 1;
        if self.handed > self.waiting
            && let Ok(entry) = self.queue.try_remove()
        {
            self.handed -= 1;
            self.offer(entry, now);
        }
    }

    /// Whether a waiter who was woken, having seen `refusals` on arrival, should go on waiting.
    pub(in crate::pool) fn keep_waiting(
        &mut self,
        refusals: u64,
        now: Instant,
    ) -> Result<(), Error> {
        if self.closed {
            return Err(Error::closed());
        }
        if self.refusals != refusals
            && let Some(error) = self.pacer.last_error()
        {
            return Err(error.to_error(ErrorKind::LoginRefused, "login refused"));
        }
        // The runtime that ran the pool's tasks may have ended: take them over.
        self.ensure_reaper();
        self.dispatch(now);
        Ok(())
    }

    pub(in crate::pool) fn timeout_error(&self, waited: Duration) -> Error {
        let working = self.has_working_connection();
        let unreachable = format!("server unreachable after {waited:?}");
        let busy = format!(
            "all connections busy after {waited:?} ({} open of at most {}, {} waiting)",
            self.open.len(),
            self.max_size,
            self.waiting,
        );
        let full = self.open.len() >= self.max_size;
        match self.pacer.last_error() {
            _ if full => Error::new(ErrorKind::Busy, busy),
            Some(error) => match error.reason {
                // The server is reachable, but allows no more connections than the pool has.
                DialFailure::TooManyConnections | DialFailure::LoginRefused if working => error
                    .to_error(
                        ErrorKind::Busy,
                        &format!("{busy}, and no more can be opened"),
                    ),
                DialFailure::LoginRefused => {
                    error.to_error(ErrorKind::LoginRefused, "login refused")
                }
                _ => error.to_error(ErrorKind::Unreachable, &unreachable),
            },
            None if working => Error::new(
                ErrorKind::Busy,
                format!("{busy}, and no more were ready in time"),
            ),
            None => Error::new(
                ErrorKind::Unreachable,
                format!("{unreachable}: still connecting"),
            ),
        }
    }

    pub(in crate::pool) fn supply(&self) -> Supply {
        match self.idle.is_empty() {
            _ if self.closed || self.open.len() < self.max_size => Supply::NotFull,
            false => Supply::Idle,
            true => Supply::AllInUse,
        }
    }

    pub(in crate::pool) fn ensure_reaper(&mut self) {
        if !std::mem::replace(&mut self.reaping, true) {
            self.jobs.push(Job::StartReaper);
        }
    }
}
