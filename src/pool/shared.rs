//! The shell around the state: it holds the lock, and runs the jobs that the state leaves.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::link::{Link, Needs, Sink};
use super::state::{Event, Job, State};
use super::writes::Writes;
use super::{check, dial, disconnect, reaper};
use crate::backend::Backend;
use crate::config::PoolConfig;
use crate::shield::{debug, info, warn};
use crate::status::Status;
use crate::telemetry::{Count, Telemetry};
use crate::verdict::{Action, reason};

pub(super) struct Shared<B: Backend> {
    pub(super) backend: Arc<B>,
    pub(super) config: Arc<PoolConfig>,
    /// Never held across an await, or while calling the backend. Change it through `update`.
    pub(super) state: Mutex<State<B::Connection>>,
    pub(super) woken: Notify,
    /// Cancelled once `close()` has cut off the borrowers that were left.
    pub(super) evicted: CancellationToken,
    pub(super) telemetry: Telemetry,
    pub(super) last_retry: Mutex<Option<Instant>>,
    pub(super) dedicated: Mutex<Vec<Weak<Self>>>,
    /// How often the app has called `reset()`. Dedicated connections share it.
    pub(super) era: Arc<AtomicU64>,
    pub(super) needs: Needs,
    /// The runtime on which tasks are spawned when a handle is dropped outside any.
    home: Mutex<Option<Handle>>,
}

impl<B: Backend> Shared<B> {
    pub(super) fn new(
        backend: Arc<B>,
        config: PoolConfig,
        telemetry: Telemetry,
        era: Arc<AtomicU64>,
        needs: Needs,
    ) -> Arc<Self> {
        let config = Arc::new(config);
        let state = State::new(config.clone());
        Arc::new(Self {
            backend,
            config,
            state: Mutex::new(state),
            woken: Notify::new(),
            evicted: CancellationToken::new(),
            telemetry,
            last_retry: Mutex::default(),
            dedicated: Mutex::default(),
            era,
            needs,
            home: Mutex::default(),
        })
    }

    pub(super) fn update<R>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut State<B::Connection>) -> R,
    ) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if !state.jobs.is_empty() {
            let jobs = std::mem::take(&mut state.jobs);
            drop(state);
            jobs.into_iter().for_each(|job| self.run(job));
        }
        result
    }

    pub(super) fn status(&self) -> Status {
        let gauges = self.state.lock().gauges(Instant::now());
        let dedicated = self.dedicated().iter().map(|own| own.status().size).sum();
        self.telemetry.with_totals(Status {
            dedicated,
            ..gauges
        })
    }

    pub(super) fn dedicated(&self) -> Vec<Arc<Self>> {
        self.dedicated
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    fn run(self: &Arc<Self>, job: Job<B::Connection>) {
        match job {
            Job::Dial(ticket) => self.spawn(dial::task(self, ticket)),
            Job::Check { entry, promised } => self.spawn(check::task(self, entry, promised)),
            Job::Disconnect(entry) => self.spawn(disconnect::task(self, *entry)),
            Job::StartReaper => {
                if let Ok(runtime) = Handle::try_current() {
                    *self.home.lock() = Some(runtime);
                }
                self.spawn(reaper::task(self));
            }
            Job::Ring(bell) => bell.notify_one(),
            Job::Wake => self.woken.notify_waiters(),
            Job::Announce(event) => self.announce(event),
        }
    }

    /// With no runtime left the task is dropped unpolled, and its [`Duty`] puts the counts right.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let runtime = Handle::try_current()
            .ok()
            .or_else(|| self.home.lock().clone());
        if let Some(runtime) = runtime {
            runtime.spawn(task);
        }
    }

    fn announce(&self, event: Event) {
        let pool = self.config.name.as_str();
        match event {
            Event::Opened => {
                self.telemetry.count(Count::Opened);
                debug!(pool, "opened a connection");
            }
            Event::Closed(reason) => {
                self.telemetry.count(Count::Closed(reason));
                debug!(pool, reason, "closed a connection");
            }
            Event::Reset(reason) => {
                self.telemetry.count(Count::Reset(reason));
                if reason == reason::MANUAL {
                    info!(pool, reason, "reset: replacing every connection");
                } else {
                    warn!(pool, reason, "reset: replacing every connection");
                }
                for dedicated in self.dedicated() {
                    dedicated.update(|state| state.reset(reason::MANUAL, Instant::now()));
                }
            }
            Event::DialFailed { error, first } => {
                let reason = error.reason.label();
                self.telemetry.count(Count::ConnectError(reason));
                if first {
                    warn!(pool, reason, %error, "cannot connect; trying again while needed");
                } else {
                    debug!(pool, reason, %error, "still cannot connect");
                }
            }
            Event::Recovered(outage) => info!(pool, ?outage, "connected again"),
            Event::HeldTooLong(caller, held) => {
                warn!(pool, %caller, ?held, "a connection is still borrowed");
            }
        }
    }
}

impl<B: Backend> Sink for Shared<B> {
    fn hear(self: Arc<Self>, link: &Link, action: Action, reason: &'static str) {
        self.update(|state| state.fault(link, action, reason, Instant::now()));
    }

    fn note(&self, writes: Writes) {
        self.state.lock().writes.note(writes, Instant::now());
    }
}

/// A count that a task must give back, even if the task is dropped with its runtime.
pub(super) struct Duty<B: Backend> {
    pub(super) shared: Arc<Shared<B>>,
    give_back: Option<fn(&mut State<B::Connection>)>,
}

impl<B: Backend> Duty<B> {
    pub(super) fn new(shared: &Arc<Shared<B>>, give_back: fn(&mut State<B::Connection>)) -> Self {
        Self {
            shared: shared.clone(),
            give_back: Some(give_back),
        }
    }

    /// Gives the count back and makes `change`, in one step.
    pub(super) fn finish<R>(&mut self, change: impl FnOnce(&mut State<B::Connection>) -> R) -> R {
        self.shared.update(|state| {
            if let Some(give_back) = self.give_back.take() {
                give_back(state);
            }
            change(state)
        })
    }
}

impl<B: Backend> Drop for Duty<B> {
    fn drop(&mut self) {
        // The runtime may be ending, and would drop a task spawned here, which would spawn another.
        // So the waiters are woken to dispatch, each on its own runtime.
        if self.give_back.is_some() {
            self.finish(|state| state.jobs.push(Job::Wake));
        }
    }
}
