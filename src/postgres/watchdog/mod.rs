//! Looks after a backend's open connections from outside. It finds out whether a silent one is dead
//! or only slow, cancels and ends backends, and looks for a server that would serve better.
//!
//! Its task runs while any connection is open, and holds at most one of its own to each host.

mod cancel;
mod errands;
mod inquiry;
mod patrol;
mod signal;
mod watch;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use deadpool_postgres::Client;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::dial::Dialer;
use super::session::{News, Overseer, Session};
use crate::verdict::{Action, reason};
use errands::{Errand, Orphan};
use patrol::Patrol;

pub(crate) struct Watchdog {
    pub dialer: Dialer,
    /// No session is called under it.
    roster: Mutex<Roster>,
    /// Cuts the patrol's pause short.
    errand_added: Notify,
}

#[derive(Default)]
struct Roster {
    /// By `Session::key`.
    sessions: HashMap<usize, Weak<Session>>,
    /// Those that the patrol has not taken over yet.
    unwatched: Vec<Weak<Session>>,
    errands: Vec<Errand>,
    orphans: Vec<Orphan>,
    patrol: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn new(dialer: Dialer) -> Arc<Self> {
        Arc::new(Self {
            dialer,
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
        roster.unwatched.push(Arc::downgrade(session));
        self.ensure_patrol(&mut roster, session);
        drop(roster);
        self.reset_if_superseded();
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
            roster.unwatched = roster.sessions.values().cloned().collect();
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
            if session.link().doomed().is_none() && self.dialer.is_superseded(session.server()) {
                session.link().report(Action::Reset, reason::ROLE_CHANGE);
            }
        }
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
