//! Whether the callers of one lane are running out of time in the queue.
//!
//! If they are, serving the oldest first would give each connection to a call that cannot finish.
//! A long queue alone proves nothing, since its callers may be glad to wait.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::pool::checkout::Checkout;
use crate::pool::link::Caller;

const TIMER_TICK: Duration = Duration::from_millis(1);
const RECENT_ATTEMPTS: usize = 32;
const RECENT_LOANS: usize = 12;
/// So many of those must end at one age. That is rare by chance, and then costs only the order, briefly.
const LOANS_ALIKE: usize = 6;
const RECENT_GIVE_UPS: usize = 8;
/// A caller who gives up counts for this many who wait longer, since it may have wasted a connection.
const WEIGHT: usize = 3;
/// One may have been cancelled for any reason.
const GIVE_UPS_TO_REORDER: usize = 2;
/// These were passed over, and so had the chance to show that they would wait longer.
const GIVE_UPS_TO_TURN_AWAY: usize = 3;
/// After this many timeouts' time a caller is left to wait again, to see whether it still gives up.
const TIMEOUTS_BETWEEN_TESTS: u32 = 10;

#[derive(Default)]
pub(super) struct Overload {
    /// How long the latest attempts took to succeed. Only calls with a timeout have any.
    attempts: VecDeque<Duration>,
    last_success: Option<Instant>,
    loans: VecDeque<Loan>,
    timeouts: OutsideTimeouts,
}

/// One that has ended.
struct Loan {
    since: Instant,
    held: Duration,
    age: Duration,
}

/// A timeout round a future cannot be seen. It shows in the age at which callers give up.
#[derive(Default)]
struct OutsideTimeouts {
    ages: VecDeque<Duration>,
    last_at: Option<Instant>,
    /// It rises with each caller who gives up, and falls with each who waits longer than those did.
    score: usize,
    /// Callers who gave up while they were being passed over, and when the last one did.
    confirmed: Option<(usize, Instant)>,
    /// Whether all that came from each line of code have given up.
    is_impatient: HashMap<Caller, bool>,
}

impl Overload {
    pub(super) fn note_success(&mut self, took: Duration, now: Instant) {
        push(&mut self.attempts, took, RECENT_ATTEMPTS);
        self.last_success = Some(now);
    }

    /// Whether a newer caller would make better use of a connection.
    pub(super) fn is_short_of_time(&self, checkout: &Checkout, now: Instant) -> bool {
        let too_slow = |left| {
            self.attempts
                .iter()
                .filter(|&&took| took + took / 4 > left)
                .count()
        };
        self.timeouts.is_near(now - checkout.since)
            || time_left(checkout, now)
                .is_some_and(|left| too_slow(left) * 10 > self.attempts.len())
    }

    /// Whether even the quickest of the latest attempts would not have finished in time.
    pub(super) fn is_out_of_time(&self, checkout: &Checkout, now: Instant) -> bool {
        time_left(checkout, now).is_some_and(|left| {
            self.attempts.len() == RECENT_ATTEMPTS
                && self.last_success > Some(checkout.since)
                && self.attempts.iter().all(|&took| took + took / 16 > left)
        })
    }

    /// For the oldest waiter, or one who had a connection at last.
    pub(super) fn note_give_up(
        &mut self,
        checkout: &Checkout,
        was_passed_over: bool,
        now: Instant,
    ) {
        // A batch of calls that is cancelled says no more than one call.
        if self
            .timeouts
            .last_at
            .is_none_or(|at| now - at >= TIMER_TICK)
        {
            self.timeouts.note(checkout, WEIGHT, now);
            if was_passed_over {
                let earlier = self.timeouts.confirmed.map_or(0, |(count, _)| count);
                self.timeouts.confirmed = Some((earlier + 1, now));
            }
        }
    }

    /// A borrower who gives up looks like one who is done. But only a timeout makes several end at the
    /// same age, though they came at different times and had their connections for different times.
    pub(super) fn note_return(&mut self, checkout: &Checkout, lent_at: Instant, now: Instant) {
        let (since, held, age) = (checkout.since, now - lent_at, now - checkout.since);
        push(&mut self.loans, Loan { since, held, age }, RECENT_LOANS);
        let oldest = self.loans.iter().map(|loan| loan.age).max().unwrap_or(age);
        let is_alike = |age| oldest - age <= oldest / 200 + TIMER_TICK;
        let alike = || self.loans.iter().filter(|loan| is_alike(loan.age));
        if !is_alike(age) || alike().count() < LOANS_ALIKE {
            return;
        }
        let spread = |of: &dyn Fn(&Loan) -> Duration| {
            alike().map(of).max().unwrap_or_default() - alike().map(of).min().unwrap_or_default()
        };
        let much_more = spread(&|loan| loan.age).max(TIMER_TICK) * 10;
        if spread(&|loan| loan.held) > much_more && spread(&|loan| now - loan.since) > much_more {
            self.loans.clear();
            self.timeouts
                .note(checkout, WEIGHT * GIVE_UPS_TO_REORDER, now);
        }
    }

    pub(super) fn note_served(&mut self, checkout: &Checkout, now: Instant) {
        let timeouts = &mut self.timeouts;
        if (timeouts.longest()).is_some_and(|end| now - checkout.since > with_slack(end)) {
            timeouts.is_impatient.insert(checkout.caller, false);
            timeouts.score -= 1;
            if timeouts.score == 0 {
                *timeouts = OutsideTimeouts::default();
            }
        }
    }

    /// The queue is empty, and nobody has joined it for this long. A moment's gap ends no overload.
    pub(super) fn note_lull(&mut self, lull: Duration) {
        if self.timeouts.longest().is_some_and(|end| lull > end / 4) {
            self.timeouts = OutsideTimeouts::default();
        }
    }

    /// The timeout that callers are known to share. They are better told that the pool is busy than
    /// left to run into it, after which they cannot know whether their work has run.
    pub(super) fn common_timeout(&self, now: Instant) -> Option<Duration> {
        let (count, at) = self.timeouts.confirmed?;
        let (shortest, longest) = (*self.timeouts.ages.iter().min()?, self.timeouts.longest()?);
        (count >= GIVE_UPS_TO_TURN_AWAY
            && now - at < longest * TIMEOUTS_BETWEEN_TESTS
            && longest - shortest < longest / 8)
            .then_some(shortest)
    }

    pub(super) fn is_impatient(&self, caller: Caller) -> bool {
        self.timeouts.is_impatient.get(caller) == Some(&true)
    }
}

impl OutsideTimeouts {
    fn note(&mut self, checkout: &Checkout, weight: usize, now: Instant) {
        push(&mut self.ages, now - checkout.since, RECENT_GIVE_UPS);
        self.last_at = Some(now);
        self.score = (self.score + weight).min(WEIGHT * RECENT_GIVE_UPS);
        self.is_impatient.entry(checkout.caller).or_insert(true);
    }

    /// Whether a caller of this age is likely to give up before long.
    fn is_near(&self, age: Duration) -> bool {
        self.score >= WEIGHT * GIVE_UPS_TO_REORDER
            && (self.longest()).is_some_and(|end| (end / 4..=with_slack(end)).contains(&age))
    }

    fn longest(&self) -> Option<Duration> {
        self.ages.iter().copied().max()
    }
}

/// `None` also for a caller who has hardly waited: the queue is not what it suffers from.
fn time_left(checkout: &Checkout, now: Instant) -> Option<Duration> {
    let age = now - checkout.since;
    let timeout = checkout.timeout.filter(|&timeout| age > timeout / 8)?;
    Some(timeout.saturating_sub(age))
}

/// Timers fire a little late.
fn with_slack(timeout: Duration) -> Duration {
    timeout + timeout / 20
}

fn push<T>(recent: &mut VecDeque<T>, latest: T, most: usize) {
    if recent.len() == most {
        recent.pop_front();
    }
    recent.push_back(latest);
}
