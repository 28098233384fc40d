//! Who is at the other end of a connection, as of its login.

use std::time::Duration;

use crate::postgres::protocol::Pooler;

#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub pid: i32,
    pub standby: bool,
    /// Also if it would not say.
    pub read_only: bool,
    /// False if it would say neither of the two.
    pub role_is_known: bool,
    pub pooler: Pooler,
    /// Its commits wait for a synchronous standby.
    pub synchronous: bool,
    /// It says whether a transaction has taken an id.
    pub tells_xid: bool,
    pub instance: Option<Instance>,
    pub cluster: Option<i64>,
    /// Known for a primary only.
    pub timeline: Option<u32>,
}

/// One run of one server. Its times are in microseconds, by its own clock.
#[derive(Clone, Debug)]
pub(crate) struct Instance {
    pub started: i64,
    /// Our backend had started by then, and any later one with its pid had not.
    pub asked_at: i64,
    /// As the server sees it, so the same through any proxy.
    pub address: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lineage {
    pub cluster: i64,
    pub timeline: u32,
}

impl Lineage {
    pub fn is_later_than(self, other: Self) -> bool {
        self.cluster == other.cluster && self.timeline > other.timeline
    }
}

/// The name of a WAL file begins with its timeline.
pub(crate) fn timeline_of(wal_file: &str) -> Option<u32> {
    u32::from_str_radix(wal_file.get(..8)?, 16).ok()
}

impl Identity {
    pub const NOT_YET_ASKED: Self = Self {
        pid: 0,
        standby: false,
        read_only: false,
        role_is_known: false,
        pooler: Pooler::None,
        synchronous: false,
        tells_xid: false,
        instance: None,
        cluster: None,
        timeline: None,
    };

    /// Whether its next transaction may run on any backend, and on another server.
    pub fn shares_backend(&self) -> bool {
        self.pooler == Pooler::Transaction
    }

    pub fn lineage(&self) -> Option<Lineage> {
        Some(Lineage {
            cluster: self.cluster?,
            timeline: self.timeline?,
        })
    }

    /// Whether this server was promoted in the place of `other`.
    pub fn supersedes(&self, other: &Self) -> bool {
        let lineages = self.lineage().zip(other.lineage());
        lineages.is_some_and(|(new, old)| new.is_later_than(old))
    }

    pub fn started(&self) -> Option<i64> {
        Some(self.instance.as_ref()?.started)
    }

    /// As of the login.
    pub fn uptime(&self) -> Option<Duration> {
        let instance = self.instance.as_ref()?;
        let micros = instance.asked_at.checked_sub(instance.started)?;
        Some(Duration::from_micros(micros.try_into().ok()?))
    }

    /// Whether this seems to be a later run of that server: at its address, or with its timeline.
    pub fn is_restart_of(&self, other: &Self) -> bool {
        let (Some(now), Some(then)) = (&self.instance, &other.instance) else {
            return false;
        };
        let has_its_timeline = self.lineage().is_some() && self.lineage() == other.lineage();
        now.started > then.asked_at && (now.address == then.address || has_its_timeline)
    }

    /// Whether there is proof that the two are not the same run of one server.
    pub fn differs_from(&self, other: &Self) -> bool {
        let starts = self.started().zip(other.started());
        let clusters = self.cluster.zip(other.cluster);
        [starts, clusters]
            .into_iter()
            .flatten()
            .any(|(ours, theirs)| ours != theirs)
    }

    /// Whether the backend could be found in `pg_stat_activity`.
    pub fn is_traceable(&self) -> bool {
        !self.shares_backend() && self.instance.is_some()
    }

    /// Whether this server's `pg_stat_activity` is the one to find the backend of `other` in.
    pub fn hosts(&self, other: &Self) -> bool {
        self.is_traceable() && other.is_traceable() && self.started() == other.started()
    }
}
