//! What a backend has learnt about its servers, and what it tells others of that.

use tokio::time::Instant;

use super::Dialer;
use super::replicas::Replicas;
use super::role::{Admission, Role};
use super::survey::Asked;
use super::timelines::Timelines;
use crate::config::PoolConfig;
use crate::pool::Needs;
use crate::postgres::connect::settings::Target;
use crate::postgres::connection::{Identity, Lineage, Session};
use crate::shield::warn;

const SUPERSEDED: &str = "another server has been promoted in this one's place, so writes here \
    would be lost: bring that server back or, if this is the right one, as after a restore from a \
    backup, call reset() on the pool";

#[derive(Default)]
pub(super) struct Memory {
    pub(super) role: Role,
    pub(super) timelines: Timelines,
    pub(super) replicas: Replicas,
    pub(super) last_good_host: usize,
    /// For each host, how many dials it has answered in any way.
    pub(super) answers: Vec<u64>,
    pub(super) asked: Vec<Asked>,
    /// That of the latest login.
    pub(super) cluster: Option<i64>,
    pub(super) met_synchronous: bool,
    pub(super) met_writable: bool,
    pub(super) met_async_commits: bool,
}

impl Dialer {
    pub fn answers(&self, host: usize) -> u64 {
        self.memory.lock().answers[host]
    }

    pub fn cluster(&self) -> Option<i64> {
        self.memory.lock().cluster
    }

    pub fn note_refused_write(&self) {
        self.memory.lock().role.write_refused(Instant::now());
    }

    /// Whether a pool with no `target_session_attrs` has had a write refused lately.
    pub fn wants_writable(&self) -> bool {
        self.options.settings.target.is_none()
            && self.memory.lock().role.wants_writable(Instant::now())
    }

    /// Whether any login has found a server whose commits wait for a standby.
    pub fn has_met_synchronous(&self) -> bool {
        self.memory.lock().met_synchronous
    }

    pub fn note_async_commits(&self) {
        self.memory.lock().met_async_commits = true;
    }

    /// Whether the app may have turned `synchronous_commit` off for some of its transactions.
    pub fn has_met_async_commits(&self) -> bool {
        self.memory.lock().met_async_commits
    }

    /// Whether a read-only primary may be the right one, as for a role that may only read. Once
    /// the pool has met a writable server, or if it asks for one, that is a former primary.
    pub fn may_be_read_only(&self) -> bool {
        self.options.settings.target != Some(Target::ReadWrite) && !self.memory.lock().met_writable
    }

    pub fn is_superseded(&self, server: &Identity) -> bool {
        (server.lineage()).is_some_and(|lineage| self.has_met_later_than(lineage))
    }

    pub fn has_met_later_than(&self, lineage: Lineage) -> bool {
        self.memory.lock().timelines.is_superseded(lineage)
    }

    /// Like `is_superseded`, but it allows for a pooler that has moved to another server.
    pub fn leads_to_superseded(&self, session: &Session) -> bool {
        let timelines = &self.memory.lock().timelines;
        timelines.leads_to_superseded(session.server(), session.host())
    }

    pub(super) fn target(&self, needs: Needs) -> Option<Target> {
        let settings = &self.options.settings;
        let is_listed =
            self.has_several_hosts() && !settings.target.is_some_and(Target::is_for_reads);
        match needs {
            Needs::Nothing => settings.target,
            Needs::PrimaryIfListed if !is_listed => settings.target,
            Needs::Primary | Needs::PrimaryIfListed if self.may_be_read_only() => {
                Some(Target::Primary)
            }
            Needs::Primary | Needs::PrimaryIfListed | Needs::Writable => Some(Target::ReadWrite),
        }
    }

    /// What is wrong with a primary whose successor the pool has met.
    pub(super) fn why_timeline_is_unfit(&self, server: &Identity) -> Option<&'static str> {
        self.is_superseded(server).then_some(SUPERSEDED)
    }

    /// What is wrong with a server, for a pool that was given no `target_session_attrs`.
    pub(super) fn why_role_is_unfit(
        &self,
        server: &Identity,
        config: &PoolConfig,
    ) -> Option<&'static str> {
        let admission =
            self.memory
                .lock()
                .role
                .admit(server, config.writable_timeout, Instant::now());
        match admission {
            Admission::Yes => None,
            Admission::NotYet => Some("the server is read-only; waiting for a writable one"),
            Admission::After(waited) => {
                warn!(
                    pool = config.name,
                    ?waited,
                    "no writable server: serving read-only connections"
                );
                None
            }
        }
    }
}
