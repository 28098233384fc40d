//! The synchronous core. It is given the time, decides, and leaves [`Job`]s for the shell to run
//! once the lock is released. It does no I/O, and never drops a connection.

mod faults;
mod opening;
mod overload;
mod queue;
mod readiness;
mod upkeep;
mod waiters;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::entry::{Entry, Fitness, Returned};
use super::link::{Caller, Link};
use super::observer::Observer;
use super::pacer::Pacer;
use super::writes::WriteLog;
use crate::backend::ConnectError;
use crate::config::PoolConfig;
pub(super) use opening::Ticket;
pub(super) use queue::Waiter;
use queue::{Place, Queue};
pub(super) use waiters::Arrival;
pub(crate) use waiters::Supply;

pub(super) enum Job<C> {
    Dial(Ticket),
    /// `promised`: a waiter may count on this one, instead of causing a dial.
    Check {
        entry: Box<Entry<C>>,
        promised: bool,
    },
    Disconnect(Box<Entry<C>>),
    StartReaper,
    /// Wakes one waiter.
    Ring(Arc<Notify>),
    /// Wakes everyone who waits for something other than a connection.
    Wake,
    Announce(Event),
}

pub(super) enum Event {
    Opened,
    Closed(&'static str),
    Reset(&'static str),
    DialFailed { error: ConnectError, first: bool },
    Recovered(Duration),
    HeldTooLong(Caller, Duration),
}

/// What the pool remembers of an open connection, wherever its entry is.
struct Record {
    opened_at: Instant,
    link: Arc<Link>,
    observer: Option<Arc<dyn Observer>>,
    /// Kept only with `warn_held_after`, and until the warning.
    borrower: Option<(Caller, Instant)>,
}

pub(super) struct State<C> {
    config: Arc<PoolConfig>,
    pub(super) jobs: Vec<Job<C>>,
    pub(super) reaping: bool,
    closed: bool,

    /// No dial starts unless `open`, `closing` and the dials in flight add up to less.
    max_size: usize,
    open: HashMap<u64, Record>,
    closing: usize,
    pacer: Pacer,
    dials: u64,
    /// The first and the latest of the dials that have failed while no connection worked.
    down: Option<(Instant, Instant)>,
    pub(super) writes: WriteLog,

    /// By time of return, newest last.
    idle: Vec<Box<Entry<C>>>,
    pub(super) queue: Queue,
    /// These have left the queue for a waiter, who has not yet taken them.
    handed: BTreeMap<Place, Box<Entry<C>>>,
    borrowed: usize,
    /// How many of the handed and the borrowed ones serve fallback reads.
    fallbacks: usize,
    /// Checks in progress that are not yet overdue.
    promised: usize,
    /// Refused logins with no working connection. Each fails the callers who were waiting then.
    refusals: u64,
    awaiting_ready: Vec<oneshot::Sender<()>>,

    generation: u64,
    /// Ends the dials of this generation.
    generation_over: CancellationToken,
    pub(super) last_reset: Option<Instant>,
    last_automatic_reset: Option<Instant>,
    /// Grows when every connection must be checked before its next use.
    suspicions: u64,
}

impl<C: 'static> State<C> {
    pub(super) fn new(config: Arc<PoolConfig>) -> Self {
        Self {
            jobs: Vec::new(),
            reaping: false,
            closed: false,
            max_size: config.max_size,
            open: HashMap::new(),
            closing: 0,
            pacer: Pacer::default(),
            dials: 0,
            down: None,
            writes: WriteLog::default(),
            idle: Vec::new(),
            queue: Queue::default(),
            handed: BTreeMap::new(),
            borrowed: 0,
            fallbacks: 0,
            promised: 0,
            refusals: 0,
            awaiting_ready: Vec::new(),
            generation: 0,
            generation_over: CancellationToken::new(),
            last_reset: None,
            last_automatic_reset: None,
            suspicions: 0,
            config,
        }
    }

    /// Takes a connection back from its borrower. Unless it is ready, it is checked first.
    pub(super) fn take_back(
        &mut self,
        mut entry: Box<Entry<C>>,
        returned: Returned,
        lent_at: Instant,
        now: Instant,
    ) {
        self.borrowed -= 1;
        if let Some(checkout) = &entry.checkout {
            self.queue.note_return(checkout, lent_at, now);
        }
        self.release(&entry);
        self.set_borrower(&entry, None);
        entry.idle_since = now;
        entry.exercised_at = now;
        match returned {
            Returned::Ready => self.place(entry, now),
            Returned::Unexercised => self.check(entry, true),
            Returned::Untidy => self.check(entry, false),
        }
        self.dispatch(now);
    }

    /// Frees the slot of a connection that its borrower keeps.
    pub(super) fn detach(&mut self, entry: &Entry<C>, now: Instant) {
        self.borrowed -= 1;
        self.release(entry);
        self.forget(&entry.link, "detached");
        self.dispatch(now);
    }

    /// Puts a connection in circulation, or closes it.
    pub(super) fn offer(&mut self, entry: Box<Entry<C>>, now: Instant) {
        self.place(entry, now);
        self.dispatch(now);
    }

    /// `None` if the connection will be closed anyway. Else the suspicions that a check clears it of.
    pub(super) fn worth_checking(&self, entry: &Entry<C>, now: Instant) -> Option<u64> {
        self.unwanted(entry, now)
            .is_none()
            .then_some(self.suspicions)
    }

    pub(super) fn release_promise(&mut self) {
        self.promised -= 1;
    }

    /// Frees the slot of a connection that will not come back.
    pub(super) fn forget(&mut self, link: &Link, reason: &'static str) {
        self.open.remove(&link.id);
        self.announce(Event::Closed(reason));
        self.wake_if_drained();
    }

    pub(super) fn disconnected(&mut self) {
        self.closing -= 1;
        self.wake_if_drained();
    }

    /// Serves the waiters from the idle connections, newest first, and dials for the rest.
    pub(super) fn dispatch(&mut self, now: Instant) {
        while self.demand() > 0
            && let Some(entry) = self.idle.pop()
        {
            if self.fitness(&entry, now) != Fitness::CheckBeforeUse {
                self.place(entry, now);
            } else if self.shortfall() > 0 {
                self.check(entry, true);
            } else {
                self.idle.push(entry);
                break;
            }
        }
        self.shed(now);
        let below_floor = self.config.min_idle.saturating_sub(self.open.len());
        let below_ready = self.answer_readiness();
        self.dial(self.shortfall().max(below_floor).max(below_ready), now);
    }

    /// Waiters with no connection on its way to them, dials aside.
    fn shortfall(&self) -> usize {
        self.demand().saturating_sub(self.promised)
    }

    fn place(&mut self, entry: Box<Entry<C>>, now: Instant) {
        match self.fitness(&entry, now) {
            Fitness::Close(reason) => self.disconnect(entry, reason),
            Fitness::CheckNow => self.check(entry, false),
            Fitness::Fit => match self.next_waiter(now) {
                Some(waiter) => self.hand(entry, waiter),
                None => self.rest(entry),
            },
            Fitness::CheckBeforeUse => self.rest(entry),
        }
    }

    fn rest(&mut self, entry: Box<Entry<C>>) {
        let older = (self.idle).partition_point(|idle| idle.idle_since <= entry.idle_since);
        self.idle.insert(older, entry);
    }

    fn fitness(&self, entry: &Entry<C>, now: Instant) -> Fitness {
        match self.unwanted(entry, now) {
            Some(reason) => Fitness::Close(reason),
            None => entry.fitness(self.suspicions, now),
        }
    }

    /// Why a connection must not be lent again, whatever a check might find.
    fn unwanted(&self, entry: &Entry<C>, now: Instant) -> Option<&'static str> {
        (entry.link.close_reason())
            .or(self.closed.then_some("pool_closed"))
            .or((entry.link.generation != self.generation).then_some("reset"))
            .or((now >= entry.expires_at).then_some("max_age"))
            .or((self.open.len() > self.max_size).then_some("resize"))
    }

    fn check(&mut self, entry: Box<Entry<C>>, promised: bool) {
        self.promised += usize::from(promised);
        self.jobs.push(Job::Check { entry, promised });
    }

    fn disconnect(&mut self, entry: Box<Entry<C>>, reason: &'static str) {
        self.closing += 1;
        self.forget(&entry.link, reason);
        self.jobs.push(Job::Disconnect(entry));
    }

    fn set_borrower(&mut self, entry: &Entry<C>, borrower: Option<(Caller, Instant)>) {
        if self.config.warn_held_after.is_some()
            && let Some(record) = self.open.get_mut(&entry.link.id)
        {
            record.borrower = borrower;
        }
    }

    fn has_working_connection(&self) -> bool {
        self.open
            .values()
            .any(|record| record.link.close_reason().is_none())
    }

    fn announce(&mut self, event: Event) {
        self.jobs.push(Job::Announce(event));
    }
}
