//! Looks after a backend's open connections from outside. It finds out whether a silent one is dead
//! or only slow, cancels and ends backends, and looks for a server that would serve better.
//!
//! Its task runs while any connection is open, or the backend of a lost one may be. Its questions
//! to a host share one connection, and so does the ending of that host's lost backends.

mod cancel;
mod errands;
mod inquiry;
mod orphans;
mod patrol;
mod signal;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use deadpool_postgres::Client;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::dial::Dialer;
use super::session::{News, Overseer, Session};
use crate::verdict::{Action, reason};
use errands::Errand;
use orphans::Orphan;
use patrol::Patrol;

pub(crate) struct Watchdog {
    pub dialer: Arc<Dialer>,
    /// No session is called under it.
    roster: Mutex<Roster>,
    /// Cuts the patrol's pause short.
    errand_added: Notify,
}

#[derive(Default)]
struct Roster {
    /// By `Session::key`.
    sessions: HashMap<usize, Weak<Session>>,
    /// Those that the patrol has not taken over yet. One that is lost meanwhile may leave an orphan.
    unwatched: Vec<Arc<Session>>,
    errands: Vec<Errand>,
    orphans: Vec<Orphan>,
    patrol: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn new(dialer: Dialer) -> Arc<Self> {
        Arc::new(Self {
            dialer: Arc::new(dialer),
            roster: Mutex::default(),
            errand_added: Notify::new(),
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
        self.ensure_patrol(&mut roster, session);
        drop(roster);
        self.reset_if_superseded();
    }

    /// Ends a check. The connection is then trusted, or doomed because its server has been replaced.
    pub async fn confirm_primary(&self, session: &Session) {
        if session.link().doomed().is_none() && !self.dialer.is_trusted(session, Instant::now()) {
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

    fn ensure_patrol(self: &Arc<Self>, roster: &mut Roster, session: &Session) {
        if roster.patrol.as_ref().is_none_or(JoinHandle::is_finished) {
            // The last patrol may have ended with its runtime, so the new one takes every connection.
            roster.unwatched = roster.sessions.values().filter_map(Weak::upgrade).collect();
            let patrol = Patrol::new(self.clone(), session.link().clone());
            roster.patrol = Some(tokio::spawn(patrol.run()));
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
            if session.link().doomed().is_none() {
                session.link().report(Action::Reset, reason::ROLE_CHANGE);
            }
            // Its commit would be lost. The patrol ends the other loans, if they last.
            if session.is_in_transaction() {
                abort_superseded(&session);
            }
        }
    }
}

/// A pooler may have left the old primary since the login, so its connections are only replaced.
fn abort_superseded(session: &Session) {
    if !session.server().shares_backend() {
        session.abort("another server has been promoted");
    }
}

impl Overseer for Watchdog {
    fn hear(&self, news: News) {
        match news {
            News::SchemaChanged => self
                .sessions()
                .iter()
                .for_each(|session| session.clear_caches()),
            News::StatementIsStale => {
                for session in self.sessions() {
                    session.stop_naming_statements();
                    session.clear_caches();
                }
            }
            News::WriteRefused => self.dialer.note_refused_write(),
            News::CommitModeSet => self.dialer.note_async_commits(),
        }
    }
}
