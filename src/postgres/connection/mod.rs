//! One PostgreSQL connection. It does the I/O for the protocol's machine, and is its only user.

mod attempt;
mod cache;
mod cleaning;
mod driver;
mod extensions;
mod identity;
mod lent;
mod loan;
mod login;
mod phase;
mod questions;
mod refused;
mod respond;
mod signal;
mod state;
mod tap;
mod text_row;
mod tidy;
mod traffic;
mod work;

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use deadpool_postgres::StatementCache;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::Sleep;
use tokio_postgres::Notification;

use crate::config::PoolConfig;
use crate::pool::{Caller, Link};
use crate::postgres::connect::settings::Settings;
use crate::postgres::connect::transport::{Address, SocketControl};
use crate::postgres::connect::{Options, Route};
pub(crate) use attempt::Answers;
use driver::Driver;
pub(crate) use extensions::Extensions;
pub(crate) use identity::{Identity, Instance, Lineage, timeline_of};
pub(crate) use lent::Connection;
pub(crate) use loan::{LoanCheck, Settler};
pub(crate) use questions::TO_THE_PRIMARY;
pub(crate) use refused::Refused;
pub(crate) use signal::Signalled;
use state::State;
#[cfg(feature = "diesel")]
pub(crate) use state::Versions;
pub(crate) use text_row::TextRow;
use traffic::Pulse;

pub(crate) struct Session {
    me: Weak<Self>,
    /// That of the connection's task.
    runtime: Handle,
    link: Arc<Link>,
    options: Arc<Options>,
    refused: Arc<Refused>,
    route: Route,
    socket: Arc<SocketControl>,
    /// These four are set once, as the connection opens.
    task: OnceLock<Waker>,
    cache: OnceLock<Weak<StatementCache>>,
    server: OnceLock<Identity>,
    event_sink: OnceLock<Weak<dyn EventSink>>,
    /// Set by a listener.
    on_notification: OnceLock<Box<dyn Fn(Notification) + Send + Sync>>,
    /// May be taken under the pool's lock. Only those of the alarm and of the validations are taken
    /// under it. Change it through `update`.
    state: Mutex<State>,
    /// Held only to take the driver's connection out, and to put it back.
    driver: Mutex<Driver>,
    /// For the machine's deadline. Made in advance, since it may be set outside any runtime.
    alarm: Mutex<Pin<Box<Sleep>>>,
    /// The driver's cache of types is due to be cleared by whoever next has the client at hand.
    types_are_stale: AtomicBool,
    /// The connection has ended, and the driver is to stay open. This spares each turn a lock.
    lingers: AtomicBool,
    /// The namespaces of the borrower's settings, and of the statements that borrowers have cached.
    loan_names: AtomicU64,
    cached_names: AtomicU64,
    /// Notified whenever the connection's task has run.
    progressed: Notify,
    pub extensions: Extensions,
}

/// Whoever looks after all the sessions of a backend.
pub(crate) trait EventSink: Send + Sync {
    fn hear(&self, event: SessionEvent);
}

/// What one session finds out that concerns the others.
pub(crate) enum SessionEvent {
    SchemaChanged,
    /// By a server that was read-only from the start.
    WriteRefused,
    /// A statement has set `synchronous_commit`.
    CommitModeSet,
}

impl Session {
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    pub fn config(&self) -> &PoolConfig {
        &self.link.config
    }

    pub fn settings(&self) -> &Settings {
        &self.options.settings
    }

    /// An index into the connection string's hosts.
    pub fn host(&self) -> usize {
        self.route.host
    }

    pub fn address(&self) -> &Address {
        &self.route.address
    }

    pub fn server(&self) -> &Identity {
        static NOT_YET_ASKED: Identity = Identity::NOT_YET_ASKED;
        self.server.get().unwrap_or(&NOT_YET_ASKED)
    }

    pub fn versions(&self) -> state::Versions {
        self.state.lock().versions
    }

    pub fn pulse(&self) -> Pulse {
        self.state.lock().pulse()
    }

    /// Until this is called, notifications are dropped. `receive` runs as each is read.
    pub fn on_notification(&self, receive: impl Fn(Notification) + Send + Sync + 'static) {
        let _ = self.on_notification.set(Box::new(receive));
    }

    /// The code that last borrowed it.
    pub fn borrower(&self) -> Option<Caller> {
        self.state.lock().borrower
    }

    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.absorb("");
        if state.machine.lingers() {
            self.lingers.store(true, Relaxed);
        }
        if !state.follow_ups.is_empty() {
            let follow_ups = std::mem::take(&mut state.follow_ups);
            drop(state);
            follow_ups
                .into_iter()
                .for_each(|follow_up| self.run(follow_up));
        }
        result
    }
}
