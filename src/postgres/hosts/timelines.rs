//! The latest timeline that a pool has met in each cluster.
//!
//! After a promotion the old primary may stay writable, and whatever it takes from then on is lost.
//! Time proves nothing here: a successor that is down still has the commits that it acknowledged.

use std::collections::BTreeMap;

use crate::postgres::connection::{Identity, Lineage};

#[derive(Default)]
pub(super) struct Timelines {
    /// The pool's count of manual resets, each of which forgets what was met before.
    era: u64,
    by_cluster: BTreeMap<i64, Latest>,
    /// The last primary that each host led to.
    by_host: BTreeMap<usize, Lineage>,
}

/// The primary with a cluster's latest timeline.
struct Latest {
    timeline: u32,
    host: usize,
    /// By its own clock.
    met_at: Option<i64>,
    /// It has since been made a standby on this timeline.
    follows: Option<u32>,
}

impl Timelines {
    /// Notes a login that began in `era`. Returns whether the pool goes back to an earlier timeline.
    pub(super) fn met(&mut self, server: &Identity, host: usize, era: u64) -> bool {
        if era > self.era {
            *self = Self {
                era,
                ..Self::default()
            };
        }
        let Some(lineage) = server.lineage().filter(|_| era == self.era) else {
            return false;
        };
        self.by_host.insert(host, lineage);
        let is_superseded = self.is_superseded(lineage);
        // An address that has led to both primaries may have led to any standby in between.
        let is_followed = (self.by_cluster.get(&lineage.cluster))
            .is_some_and(|latest| latest.follows == Some(lineage.timeline) && latest.host != host);
        if !is_superseded || is_followed {
            let latest = Latest {
                timeline: lineage.timeline,
                host,
                met_at: server.instance.as_ref().map(|instance| instance.asked_at),
                follows: None,
            };
            self.by_cluster.insert(lineage.cluster, latest);
        }
        is_superseded && is_followed
    }

    /// Whether this server is the latest primary, restarted as a standby. One that was running
    /// already is another server, and its control file may not show the promotion yet.
    pub(super) fn is_demoted(&self, server: &Identity, host: usize) -> bool {
        let latest = server.cluster.and_then(|id| self.by_cluster.get(&id));
        latest.is_some_and(|latest| {
            let has_restarted = latest.met_at.is_some_and(|at| server.started() > Some(at));
            server.standby && latest.host == host && has_restarted
        })
    }

    /// For a server that `is_demoted`.
    pub(super) fn follows(&mut self, server: &Identity, timeline: Option<u32>) {
        if let Some(latest) = server.cluster.and_then(|id| self.by_cluster.get_mut(&id)) {
            latest.follows = timeline;
        }
    }

    pub(super) fn is_superseded(&self, lineage: Lineage) -> bool {
        let latest = self.by_cluster.get(&lineage.cluster);
        latest.is_some_and(|latest| latest.timeline > lineage.timeline)
    }

    /// Whether a connection that logged in to `server` may now lead to a former primary. A pooler
    /// can move it, so there the host's last login counts too.
    pub(super) fn leads_to_superseded(&self, server: &Identity, host: usize) -> bool {
        let moved_to = self.by_host.get(&host).filter(|_| server.shares_backend());
        (server.lineage().iter().chain(moved_to)).any(|&lineage| self.is_superseded(lineage))
    }

    pub(super) fn has_met_promotion(&self) -> bool {
        self.by_cluster.values().any(|latest| latest.timeline > 1)
    }
}
