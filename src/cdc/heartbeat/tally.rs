//! The heartbeat's metrics.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use metrics::{Label, counter, describe_counter};
use parking_lot::Mutex;

use crate::cdc::series::set_gauge;
use crate::shield::shield;

/// Totals outlive a heartbeat, because a recorder cannot lower a counter for its successor.
static TOTALS: Mutex<BTreeMap<Vec<Label>, Totals>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Totals {
    beats: u64,
    failures: u64,
    last_success: Duration,
}

pub(super) struct Tally(Vec<Label>);

impl Tally {
    pub(super) fn new(labels: Vec<Label>) -> Self {
        let tally = Self(labels);
        tally.publish(|_| {});
        tally
    }

    pub(super) fn success(&self) {
        self.publish(|totals| {
            totals.beats += 1;
            totals.last_success = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        });
    }

    pub(super) fn failure(&self) {
        self.publish(|totals| totals.failures += 1);
    }

    fn publish(&self, change: impl FnOnce(&mut Totals)) {
        let mut all = TOTALS.lock();
        let totals = all.entry(self.0.clone()).or_default();
        change(totals);
        let set_counter = |name: &'static str, help: &'static str, total| {
            shield(|| {
                describe_counter!(name, help);
                counter!(name, self.0.iter()).absolute(total);
            });
        };
        set_counter(
            "mendpool_heartbeat_beats_total",
            "Heartbeat rows written.",
            totals.beats,
        );
        set_counter(
            "mendpool_heartbeat_failures_total",
            "Beats that failed or got no answer.",
            totals.failures,
        );
        set_gauge(
            "mendpool_heartbeat_last_success_timestamp_seconds",
            "Unix time of the last beat written; 0 before the first.",
            &self.0,
            totals.last_success.as_secs_f64(),
        );
    }
}
