//! The latest timeline that a pool has met in each cluster.
//!
//! After a promotion the old primary may stay writable, and whatever it takes from then on is lost.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::postgres::meaning::Lineage;

#[derive(Default)]
pub(super) struct Timelines {
    /// The pool's count of manual resets, each of which forgets what was met before.
    era: u64,
    /// By cluster, with the time at which it was last reached.
    latest: HashMap<i64, (u32, Instant)>,
}

impl Timelines {
    /// `era` is that of the connection which reached it.
    pub(super) fn reached(&mut self, lineage: Lineage, era: u64, now: Instant) {
        if era > self.era {
            self.era = era;
            self.latest.clear();
        }
        if era == self.era && self.superseded_as_of(lineage).is_none() {
            self.latest.insert(lineage.cluster, (lineage.timeline, now));
        }
    }

    /// When a later timeline was last reached, if one has been.
    pub(super) fn superseded_as_of(&self, lineage: Lineage) -> Option<Instant> {
        let &(latest, reached_at) = self.latest.get(&lineage.cluster)?;
        (latest > lineage.timeline).then_some(reached_at)
    }

    /// Goes back to an earlier timeline, if the later one has been out of reach for `patience`.
    /// A restore from a backup looks like that.
    pub(super) fn go_back(&mut self, lineage: Lineage, patience: Duration, now: Instant) -> bool {
        let overdue = self
            .superseded_as_of(lineage)
            .is_some_and(|at| now - at >= patience);
        if overdue {
            self.latest.insert(lineage.cluster, (lineage.timeline, now));
        }
        overdue
    }
}
