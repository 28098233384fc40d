//! The heartbeat's metrics.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use metrics::Label;
use parking_lot::Mutex;

use crate::cdc::series::set_gauge;
use crate::shield::shield;
use crate::telemetry::Total;

/// Totals outlive a heartbeat, so that the next one with the same labels carries its series on.
static TOTALS: Mutex<BTreeMap<Vec<Label>, Totals>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Totals {
    beats: Total,
    failures: Total,
    last_success: Duration,
}

pub(super) struct Meter(Vec<Label>);

impl Meter {
    pub(super) fn new(labels: Vec<Label>) -> Self {
        let meter = Self(labels);
        meter.publish(|_| {});
        meter
    }

    pub(super) fn success(&self) {
        self.publish(|totals| {
            totals.beats.add_one();
            totals.last_success = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        });
    }

    pub(super) fn failure(&self) {
        self.publish(|totals| totals.failures.add_one());
    }

    fn publish(&self, change: impl FnOnce(&mut Totals)) {
        let mut all = TOTALS.lock();
        let totals = all.entry(self.0.clone()).or_default();
        change(totals);
        let set_counter = |name, help, total: &mut Total| {
            shield(|| total.publish(name, help, self.0.clone()));
        };
        set_counter(
            "mendpool_heartbeat_beats_total",
            "Heartbeat rows written.",
            &mut totals.beats,
        );
        set_counter(
            "mendpool_heartbeat_failures_total",
            "Beats that failed or got no answer.",
            &mut totals.failures,
        );
        set_gauge(
            "mendpool_heartbeat_last_success_timestamp_seconds",
            "Unix time of the last beat written; 0 before the first.",
            &self.0,
            totals.last_success.as_secs_f64(),
        );
    }
}
