//! The verdict on a slot: a pure function.

use std::time::Duration;

use super::reading::{Reading, Wal};

const HIGH: f64 = 0.70;
const CRITICAL: f64 = 0.85;
/// A level is left only this far below its threshold, so that a slot hovering there warns once.
const MARGIN: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    #[default]
    Fine,
    High,
    Critical,
    Unreserved,
    Lost,
    Gone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Health {
    pub(super) level: Level,
    abandoned: bool,
}

impl Health {
    /// The verdict that follows this one. `slot` is `None` if the server does not have it.
    pub(super) fn next(self, slot: Option<&Reading>, patience: Duration) -> Self {
        let Some(slot) = slot else {
            return Self {
                level: Level::Gone,
                abandoned: false,
            };
        };
        let reaches = |level, threshold: f64| {
            let was_there = (level..=Level::Unreserved).contains(&self.level);
            slot.share >= threshold - if was_there { MARGIN } else { 0.0 }
        };
        let level = match slot.wal {
            Wal::Lost => Level::Lost,
            Wal::Unreserved => Level::Unreserved,
            Wal::Kept if reaches(Level::Critical, CRITICAL) => Level::Critical,
            Wal::Kept if reaches(Level::High, HIGH) => Level::High,
            Wal::Kept => Level::Fine,
        };
        let abandoned = level != Level::Lost && !slot.active && slot.inactive_for >= patience;
        Self { level, abandoned }
    }

    pub(super) fn is_good(self) -> bool {
        self == Self::default()
    }

    /// The warnings that this verdict calls for, and `before` did not.
    pub(super) fn warnings(self, before: Self) -> impl Iterator<Item = &'static str> {
        // A slot that comes back from being lost or gone is a new one.
        let is_news =
            self.level > before.level || self.level != before.level && before.level >= Level::Lost;
        let level = match self.level {
            Level::Fine => None,
            Level::High => Some("a replication slot has reached 70% of max_slot_wal_keep_size"),
            Level::Critical => Some("a replication slot has reached 85% of max_slot_wal_keep_size"),
            Level::Unreserved => {
                Some("a replication slot is unreserved: the next checkpoint may remove its WAL")
            }
            Level::Lost => Some("a replication slot is lost: its consumer must start afresh"),
            Level::Gone => Some("a replication slot is gone: this server does not have it"),
        };
        let abandoned = (self.abandoned && !before.abandoned)
            .then_some("a replication slot has been inactive for too long: is its consumer down?");
        level.filter(|_| is_news).into_iter().chain(abandoned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cdc::SlotWatchConfig;

    fn warning_counts(readings: impl IntoIterator<Item = Reading>) -> Vec<usize> {
        let patience = SlotWatchConfig::default().warn_inactive_after;
        let mut health = Health::default();
        let counts = readings.into_iter().map(|reading| {
            let before = health;
            health = before.next(Some(&reading), patience);
            health.warnings(before).count()
        });
        counts.collect()
    }

    #[test]
    fn slot_watch_warns_at_each_threshold_and_not_while_hovering() {
        let shares = [
            0.699, 0.7, 0.69, 0.71, 0.849, 0.85, 0.84, 0.9, 0.75, 0.6, 0.7,
        ];
        let readings = shares.map(|share| Reading {
            share,
            ..Reading::default()
        });
        assert_eq!(warning_counts(readings), [0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 1]);
    }

    #[test]
    fn slot_watch_warns_after_thirty_minutes_inactive() {
        let readings = [1799, 1800, 9000, 0, 1800].map(|seconds| Reading {
            inactive_for: Duration::from_secs(seconds),
            ..Reading::default()
        });
        assert_eq!(warning_counts(readings), [0, 1, 0, 0, 1]);
    }
}
