//! Looks after a backend's open connections from outside. It finds out whether a silent one is dead
//! or only slow, cancels and ends backends, and looks for a server that would serve better.
//!
//! Its task runs while any connection is open, or the backend of a lost one may be. Its questions
//! to a host share one connection, and so does the ending of that host's lost backends.

mod admin;
mod cancel;
mod evidence;
mod inquiry;
mod orphans;
mod replicas;
mod signal;
mod task;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use deadpool_postgres::Client;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::pool::SingleFlight;
use crate::postgres::connection::{EventSink, Session, SessionEvent};
use crate::postgres::hosts::Dialer;
use crate::verdict::{Action, reason};
use admin::AdminRequest;
use orphans::Orphan;
use task::WatchdogTask;

pub(crate) struct Watchdog {
    pub dialer: Arc<Dialer>,
    /// No session is called under it.
    roster: Mutex<Roster>,
    /// Cuts the task's pause short.
    request_added: Notify,
    /// Of the servers that reads could use.
    comparison: SingleFlight,
}

#[derive(Default)]
struct Roster {
    /// By `Session::key`.
    sessions: HashMap<usize, Weak<Session>>,
    /// Those that the task has not taken over yet. One that is lost meanwhile may leave an orphan.
    unwatched: Vec<Arc<Session>>,
    requests: Vec<AdminRequest>,
    orphans: Vec<Orphan>,
    task: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn new(dialer: Dialer) -> Arc<Self> {
        Arc::new(Self {
            dialer: Arc::new(dialer),
            roster: Mutex::default(),
            request_added: Notify::new(),
            comparison: SingleFlight::default(),
        })
    }

    pub fn watch(self: &Arc<Self>, session: &Arc<Session>) {
        let key = session.key();
        let mut roster = self.roster.lock();
        roster
            .sessions
            .retain(|_, session| session.strong_count() > 0);
        roster.sessions.insert(key, Arc::downgrade(session));
        roster.unwatched.push(session.clone());
        self.ensure_task(&mut roster, session);
        drop(roster);
        self.reset_if_superseded();
    }

    /// Ends a check. The connection is then trusted, or closed because its server has been replaced.
    pub async fn confirm_primary(&self, session: &Session) {
        if session.link().close_reason().is_none()
            && !self.dialer.is_trusted(session, Instant::now())
        {
            self.dialer.survey(&session.link().renewed()).await;
            self.reset_if_superseded();
        }
    }

    pub fn session_of(&self, client: &Client) -> Option<Arc<Session>> {
        self.roster
            .lock()
            .sessions
            .get(&Session::key_of(client))?
            .upgrade()
    }

    fn ensure_task(self: &Arc<Self>, roster: &mut Roster, session: &Session) {
        if roster.task.as_ref().is_none_or(JoinHandle::is_finished) {
            // The last task may have ended with its runtime, so the new one takes every connection.
            roster.unwatched = roster.sessions.values().filter_map(Weak::upgrade).collect();
            let task = WatchdogTask::new(self.clone(), session.link().clone());
            roster.task = Some(tokio::spawn(task.run()));
        }
    }

    fn sessions(&self) -> Vec<Arc<Session>> {
        let roster = self.roster.lock();
        roster.sessions.values().filter_map(Weak::upgrade).collect()
    }

    /// The pool ignores a report on a connection that an earlier reset has already replaced.
    fn reset_if_superseded(&self) {
        for session in self.sessions() {
            if !self.dialer.leads_to_superseded(&session) {
                continue;
            }
            if session.link().close_reason().is_none() {
                session.link().report(Action::Reset, reason::ROLE_CHANGE);
            }
            // Its commit would be lost. The task ends the other loans, if they last.
            if session.is_in_transaction() || session.is_exactly_once() {
                abort_superseded(&session);
            }
        }
    }
}

/// A pooler may have left the old primary since the login, so its connections are only replaced.
pub(crate) fn abort_superseded(session: &Session) {
    if !session.server().shares_backend() {
        session.abort("another server has been promoted");
    }
}

impl EventSink for Watchdog {
    fn hear(&self, event: SessionEvent) {
        match event {
            SessionEvent::SchemaChanged => {
                self.dialer.validations.clear();
                self.sessions().iter().for_each(|it| it.clear_caches());
            }
            SessionEvent::WriteRefused => self.dialer.note_refused_write(),
            SessionEvent::CommitModeSet => self.dialer.note_async_commits(),
        }
    }
}
