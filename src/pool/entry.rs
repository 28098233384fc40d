//! A connection with its history, and whether it may be lent.

use std::sync::Arc;

use tokio::time::Instant;

use super::checkout::Checkout;
use super::link::Link;
use super::observer::{Condition, Observer};

/// What a dial comes back with.
pub(super) struct Opened<C> {
    pub(super) connection: C,
    pub(super) observer: Option<Arc<dyn Observer>>,
    pub(super) link: Arc<Link>,
}

/// Whoever owns an entry owns its slot, and must hand it back to the state.
pub(super) struct Entry<C> {
    pub(super) connection: C,
    pub(super) observer: Option<Arc<dyn Observer>>,
    pub(super) link: Arc<Link>,
    pub(super) expires_at: Instant,
    /// The last return. The pool's own checks do not move it.
    pub(super) idle_since: Instant,
    /// The last return or check.
    pub(super) exercised_at: Instant,
    /// The pool's count of suspicions when this was last checked.
    pub(super) cleared_of: u64,
    /// That of its borrower, or of the waiter to whom it is handed.
    pub(super) checkout: Option<Checkout>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fitness {
    Fit,
    CheckBeforeUse,
    CheckNow,
    Close(&'static str),
}

/// How a connection comes back from its borrower.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Returned {
    Ready,
    Unexercised,
    /// Its check can take any time, so nobody should wait for it.
    Untidy,
}

impl<C: 'static> Entry<C> {
    pub(super) fn new(opened: Opened<C>, suspicions: u64, now: Instant) -> Self {
        let link = opened.link;
        // Connections opened together should not expire together.
        let lifetime = link.config.max_age.mul_f64(1.0 - fastrand::f64() / 10.0);
        Self {
            connection: opened.connection,
            observer: opened.observer,
            link,
            expires_at: now + lifetime,
            idle_since: now,
            exercised_at: now,
            cleared_of: suspicions,
            checkout: None,
        }
    }

    pub(super) fn is_unused(&self, now: Instant) -> bool {
        now - self.idle_since >= self.link.config.idle_timeout
    }

    pub(super) fn fitness(&self, suspicions: u64, now: Instant) -> Fitness {
        let config = &self.link.config;
        // With `min_idle`, only the reaper can tell which of the unused ones to spare.
        if config.min_idle == 0 && self.is_unused(now) {
            return Fitness::Close("idle");
        }
        let quiet_for = now - self.exercised_at;
        match self.observer.as_ref().map(|observer| observer.condition()) {
            Some(Condition::Untidy | Condition::Uncleaned) => Fitness::CheckNow,
            Some(Condition::Probing) if quiet_for > config.overdue_after() => Fitness::CheckNow,
            _ if quiet_for > config.check_after_idle || self.cleared_of != suspicions => {
                Fitness::CheckBeforeUse
            }
            _ if (self.observer.as_ref()).is_some_and(|observer| !observer.is_trusted(now)) => {
                Fitness::CheckBeforeUse
            }
            _ => Fitness::Fit,
        }
    }
}
