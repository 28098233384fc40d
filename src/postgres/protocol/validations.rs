//! What the connections of a pool share about their statements.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::session_settings::random;

/// Beyond this a map starts afresh, which only costs some validations.
const MOST_ENTRIES: usize = 4096;
/// A pooler may keep each text for good, so a mistake that only looks like staleness must not flood it.
const SHORTEST_REVISION: Duration = Duration::from_secs(1);

/// A server's, with a description.
#[derive(Clone, Copy)]
pub(super) struct Agreement {
    pub(super) at: Instant,
    /// The last run that was asked had taken no transaction id.
    pub(super) only_reads: bool,
}

/// No other lock is taken under these.
#[derive(Default)]
pub(crate) struct Validations {
    /// By `Validation::key`.
    latest: Mutex<HashMap<u64, Agreement>>,
    /// By the hash of a text that a pooler's cache has got wrong.
    revisions: Mutex<HashMap<u64, (u64, Instant)>>,
}

impl Validations {
    pub(super) fn latest(&self, key: u64) -> Option<Agreement> {
        self.latest.lock().get(&key).copied()
    }

    pub(super) fn agreed(&self, key: u64, at: Instant, only_reads: Option<bool>) {
        let mut all = self.latest.lock();
        make_room(&mut all);
        let latest = all.entry(key).or_insert(Agreement {
            at,
            only_reads: false,
        });
        latest.at = at.max(latest.at);
        latest.only_reads = only_reads.unwrap_or(latest.only_reads);
    }

    /// The schema has changed.
    pub fn clear(&self) {
        self.latest.lock().clear();
    }

    pub(super) fn revision(&self, text: u64) -> u64 {
        self.revisions.lock().get(&text).map_or(0, |it| it.0)
    }

    pub(super) fn revise(&self, text: u64, is_proven: bool, now: Instant) {
        let mut all = self.revisions.lock();
        if is_proven || (all.get(&text)).is_none_or(|(_, at)| now - *at >= SHORTEST_REVISION) {
            make_room(&mut all);
            all.insert(text, (random(), now));
        }
    }
}

/// Stands for a description on one server, under the settings that decide what a name means.
pub(super) fn key_of(fingerprint: u64, names: u64, server: u64) -> u64 {
    fingerprint ^ names ^ server
}

fn make_room<V>(map: &mut HashMap<u64, V>) {
    if map.len() >= MOST_ENTRIES {
        map.clear();
    }
}
