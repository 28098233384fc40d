//! Callers: arriving, being served, and giving up.

use std::time::Duration;

use tokio::time::Instant;

use super::queue::{Fallbacks, Waiter};
use super::{Entry, Fitness, Job, State};
use crate::backend::DialFailure;
use crate::error::{Error, ErrorKind};
use crate::pool::checkout::Checkout;

pub(in crate::pool) enum Arrival<C> {
    Served(Box<Entry<C>>),
    /// Counted as waiting until `claim` succeeds or `leave` is called.
    Queued {
        waiter: Waiter,
        refusals: u64,
    },
    /// `max_waiters` callers wait already.
    TurnedAway(Error),
    Closed,
}

/// What a caller would find.
pub(crate) enum Supply {
    NotFull,
    Idle,
    AllInUse,
}

impl<C: 'static> State<C> {
    pub(in crate::pool) fn arrive(&mut self, checkout: Checkout, now: Instant) -> Arrival<C> {
        if self.closed {
            return Arrival::Closed;
        }
        self.ensure_reaper();
        let fit = |entry: &Entry<C>| self.fitness(entry, now) == Fitness::Fit;
        if self.demand() == 0
            && (!checkout.is_fallback || self.room_for_fallbacks() > 0)
            && self.idle.last().is_some_and(|newest| fit(newest))
            && let Some(mut entry) = self.idle.pop()
        {
            self.assign(&mut entry, &checkout);
            self.lend(&entry, &checkout, now);
            return Arrival::Served(entry);
        }
        if !checkout.is_retry && self.is_queue_full(&checkout) {
            return Arrival::TurnedAway(self.queue_full_error());
        }
        let (waiter, refusals) = (self.queue.join(checkout, now), self.refusals);
        self.dispatch(now);
        Arrival::Queued { waiter, refusals }
    }

    pub(super) fn waiting(&self) -> usize {
        self.queue.len(false) + self.queue.len(true) + self.handed.len()
    }

    /// The waiters in the queue who could take a connection now.
    pub(super) fn demand(&self) -> usize {
        self.queue.len(false) + self.queue.len(true).min(self.room_for_fallbacks())
    }

    /// Fallback reads leave this many connections to the pool's own callers, and may have as many
    /// without giving way to them. So neither kind starves, unless there is only one connection.
    fn reserve(&self) -> usize {
        self.max_size.div_ceil(4).min(self.max_size - 1)
    }

    fn room_for_fallbacks(&self) -> usize {
        (self.max_size - self.reserve()).saturating_sub(self.fallbacks)
    }

    pub(super) fn next_waiter(&mut self, now: Instant) -> Option<Waiter> {
        let fallbacks = match self.room_for_fallbacks() {
            0 => Fallbacks::Never,
            _ if self.fallbacks < self.reserve() => Fallbacks::InTurn,
            _ => Fallbacks::Last,
        };
        self.queue.next(fallbacks, now)
    }

    pub(super) fn hand(&mut self, mut entry: Box<Entry<C>>, waiter: Waiter) {
        self.assign(&mut entry, &waiter.checkout);
        self.handed.insert(waiter.place, entry);
        self.jobs.push(Job::Ring(waiter.bell));
    }

    pub(super) fn shed(&mut self, now: Instant) {
        self.queue.shed(now);
        let turned_away = self.queue.turned_away.drain(..);
        (self.jobs).extend(turned_away.map(|waiter| Job::Ring(waiter.bell)));
    }

    /// A slot that is not borrowed will serve a waiter once it is dialed or checked, so that waiter
    /// does not count. A cold pool then takes as many callers as a warm one.
    fn is_queue_full(&self, checkout: &Checkout) -> bool {
        (self.config.max_waiters).is_some_and(|limit| {
            let unborrowed = self.max_size.saturating_sub(self.borrowed);
            let giving_way = if checkout.is_fallback {
                0
            } else {
                self.queue.len(true)
            };
            self.waiting() - giving_way >= limit.saturating_add(unborrowed)
        })
    }

    fn queue_full_error(&self) -> Error {
        let full = format!(
            "max_waiters reached ({} borrowed of at most {}, {} waiting)",
            self.borrowed,
            self.max_size,
            self.waiting(),
        );
        match self.pacer.last_error() {
            Some(error) if self.open.len() < self.max_size => {
                error.to_error(ErrorKind::Busy, &format!("{full}, and dials fail"))
            }
            _ => Error::new(ErrorKind::Busy, full),
        }
    }

    fn assign(&mut self, entry: &mut Entry<C>, checkout: &Checkout) {
        entry.checkout = Some(*checkout);
        self.fallbacks += usize::from(checkout.is_fallback);
    }

    pub(super) fn release(&mut self, entry: &Entry<C>) {
        self.fallbacks -= usize::from(entry.checkout.is_some_and(|it| it.is_fallback));
    }

    fn lend(&mut self, entry: &Entry<C>, checkout: &Checkout, now: Instant) {
        self.borrowed += 1;
        self.set_borrower(entry, Some((checkout.caller, now)));
    }

    /// For a waiter whose bell has rung. If its connection went bad on the way, it keeps its place.
    pub(in crate::pool) fn claim(
        &mut self,
        waiter: &Waiter,
        now: Instant,
    ) -> Result<Option<Box<Entry<C>>>, Error> {
        let Some(entry) = self.handed.remove(&waiter.place) else {
            let message = format!(
                "the pool is overloaded, and this call would not have finished in time \
                 (at most {} connections, {} waiting)",
                self.max_size,
                self.waiting(),
            );
            return Err(Error::new(ErrorKind::Busy, message));
        };
        if self.unwanted(&entry, now).is_some() {
            self.queue.insert(waiter.clone());
            self.release(&entry);
            self.offer(entry, now);
            return Ok(None);
        }
        self.lend(&entry, &waiter.checkout, now);
        Ok(Some(entry))
    }

    pub(in crate::pool) fn leave(&mut self, waiter: &Waiter, has_given_up: bool, now: Instant) {
        self.queue.remove(waiter, has_given_up, now);
        if let Some(entry) = self.handed.remove(&waiter.place) {
            self.release(&entry);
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
            self.waiting(),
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

    pub(in crate::pool) fn supply(&self, checkout: &Checkout) -> Supply {
        match self.idle.is_empty() {
            _ if !self.closed && checkout.is_fallback && self.room_for_fallbacks() == 0 => {
                Supply::AllInUse
            }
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
