//! Who gets the next connection.
//!
//! The oldest waiter has the turn. If it is [short of time](super::overload), the newest waiter of
//! its lane takes that turn instead. Lanes keep one kind of caller from starving another that way.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::overload::Overload;
use crate::pool::checkout::Checkout;

/// The start of a waiter's call, and a number that breaks ties.
pub(in crate::pool) type Place = (Instant, u64);

#[derive(Clone)]
pub(in crate::pool) struct Waiter {
    pub(in crate::pool) checkout: Checkout,
    pub(in crate::pool) place: Place,
    /// Rung when it has been handed a connection, or turned away.
    pub(in crate::pool) bell: Arc<Notify>,
}

#[derive(Default)]
pub(in crate::pool) struct Queue {
    lanes: Vec<Lane>,
    arrivals: u64,
    last_served: Option<Instant>,
    /// Their bells are yet to be rung.
    pub(super) turned_away: Vec<Waiter>,
}

#[derive(Default)]
struct Lane {
    is_fallback: bool,
    /// Timeouts within one power of two share a lane.
    magnitude: Option<u32>,
    waiters: BTreeMap<Place, Waiter>,
    last_joined: Option<Instant>,
    /// When the newest last took the turn of the oldest.
    last_reordered: Option<Instant>,
    overload: Overload,
    /// Those up to here are not turned away for a timeout that others have shown.
    spared: Option<Place>,
}

/// Whether a fallback read may have the next connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fallbacks {
    InTurn,
    Last,
    Never,
}

impl Queue {
    pub(super) fn len(&self, is_fallback: bool) -> usize {
        let lanes = self
            .lanes
            .iter()
            .filter(|lane| lane.is_fallback == is_fallback);
        lanes.map(|lane| lane.waiters.len()).sum()
    }

    /// If so the pool is working, and a caller who has waited since then has met overload.
    pub(in crate::pool) fn has_moved_since(&self, since: Instant) -> bool {
        self.last_served > Some(since)
    }

    pub(super) fn join(&mut self, checkout: Checkout, now: Instant) -> Waiter {
        let lane = self.lane(&checkout);
        if let Some(last) = lane.last_joined.replace(now)
            && lane.waiters.is_empty()
        {
            lane.overload.note_lull(now - last);
        }
        self.arrivals += 1;
        let waiter = Waiter {
            checkout,
            place: (checkout.since, self.arrivals),
            bell: Arc::default(),
        };
        self.insert(waiter.clone());
        waiter
    }

    pub(super) fn insert(&mut self, waiter: Waiter) {
        let lane = self.lane(&waiter.checkout);
        lane.waiters.insert(waiter.place, waiter);
    }

    pub(super) fn remove(&mut self, waiter: &Waiter, has_given_up: bool, now: Instant) {
        let has_moved = self.has_moved_since(waiter.checkout.since);
        let lane = self.lane(&waiter.checkout);
        // A timeout strikes the oldest first.
        if has_given_up && has_moved && lane.oldest() == Some(waiter.place) {
            let was_passed_over = lane.last_reordered > Some(waiter.checkout.since);
            lane.note_give_up(&waiter.checkout, was_passed_over, now);
        }
        lane.waiters.remove(&waiter.place);
    }

    /// An attempt under a timeout has succeeded.
    pub(in crate::pool) fn note_success(
        &mut self,
        checkout: &Checkout,
        lent_at: Instant,
        now: Instant,
    ) {
        self.lane(checkout)
            .overload
            .note_success(now - lent_at, now);
    }

    /// A caller has given up in the middle of its work.
    pub(in crate::pool) fn note_abandoned(
        &mut self,
        checkout: &Checkout,
        lent_at: Instant,
        now: Instant,
    ) {
        if has_waited_long(checkout, lent_at, now) {
            self.lane(checkout).note_give_up(checkout, false, now);
        }
    }

    pub(super) fn note_return(&mut self, checkout: &Checkout, lent_at: Instant, now: Instant) {
        if has_waited_long(checkout, lent_at, now) {
            self.lane(checkout)
                .overload
                .note_return(checkout, lent_at, now);
        }
    }

    pub(super) fn next(&mut self, fallbacks: Fallbacks, now: Instant) -> Option<Waiter> {
        loop {
            let lane = (self.lanes.iter_mut())
                .filter(|lane| !(lane.is_fallback && fallbacks == Fallbacks::Never))
                .filter(|lane| !lane.waiters.is_empty())
                .min_by_key(|lane| {
                    (
                        lane.is_fallback && fallbacks == Fallbacks::Last,
                        lane.oldest(),
                    )
                })?;
            let (_, oldest) = lane.waiters.first_key_value()?;
            let (_, waiter) = match lane.overload.is_short_of_time(&oldest.checkout, now) {
                true => {
                    lane.last_reordered = Some(now);
                    lane.waiters.pop_last()?
                }
                false => lane.waiters.pop_first()?,
            };
            if !waiter.checkout.is_retry && lane.overload.is_out_of_time(&waiter.checkout, now) {
                self.turned_away.push(waiter);
                continue;
            }
            lane.overload.note_served(&waiter.checkout, now);
            self.last_served = Some(now);
            return Some(waiter);
        }
    }

    /// Turns away those whose callers are about to give up.
    pub(super) fn shed(&mut self, now: Instant) {
        for lane in &mut self.lanes {
            let Some(timeout) = lane.overload.common_timeout(now) else {
                continue;
            };
            while let Some((&place, Waiter { checkout, .. })) = (lane.waiters)
                .range((lane.spared.map_or(Unbounded, Excluded), Unbounded))
                .next()
                && now - checkout.since > timeout * 3 / 4
            {
                lane.spared = Some(place);
                if !checkout.is_retry
                    && lane.overload.is_impatient(checkout.caller)
                    && self.last_served > Some(checkout.since)
                {
                    self.turned_away.extend(lane.waiters.remove(&place));
                }
            }
        }
    }

    fn lane(&mut self, checkout: &Checkout) -> &mut Lane {
        let is_fallback = checkout.is_fallback;
        let magnitude = (checkout.timeout).map(|timeout| (timeout.as_millis() + 1).ilog2());
        let is_its = |lane: &Lane| lane.is_fallback == is_fallback && lane.magnitude == magnitude;
        let index = self.lanes.iter().position(is_its).unwrap_or_else(|| {
            self.lanes.push(Lane {
                is_fallback,
                magnitude,
                ..Lane::default()
            });
            self.lanes.len() - 1
        });
        &mut self.lanes[index]
    }
}

impl Lane {
    fn oldest(&self) -> Option<Place> {
        self.waiters.keys().next().copied()
    }

    fn note_give_up(&mut self, checkout: &Checkout, was_passed_over: bool, now: Instant) {
        self.overload.note_give_up(checkout, was_passed_over, now);
        // Those who came at the same moment may have no timeout, and have yet to show that.
        let same_moment = checkout.since + (now - checkout.since) / 100;
        self.spared = self.spared.max(Some((same_moment, u64::MAX)));
    }
}

/// After a short wait, what becomes of the work says nothing about the queue.
fn has_waited_long(checkout: &Checkout, lent_at: Instant, now: Instant) -> bool {
    lent_at - checkout.since > (now - checkout.since) / 4
}
