//! From an app's record and the stored numbers to the figures of one point of its curve.

use bench::report::{Samples, millis};
use testkit::Audit;
use tokio::time::Instant;

use crate::app::{App, CAPACITY};
use crate::style::Style;

pub struct Figures {
    pub style: Style,
    pub load: f64,
    /// In percent of the capacity.
    pub completed: f64,
    calls: usize,
    audit: Audit,
    stored_unacknowledged: usize,
    median_millis: Option<f64>,
}

impl Figures {
    pub const HEADER: [&str; 8] = [
        "Pool",
        "Offered",
        "Calls",
        "Completed, %",
        "Not applied, %",
        "Unknown, %",
        "Stored unacknowledged",
        "Median, ms",
    ];

    pub fn new(app: &App, load: f64, stored: &[i64], began: Instant) -> Self {
        let audit = app.ledger.audit(stored);
        let calls = app.ledger.calls();
        // Calls still end after the last arrival. Without that time a pool could exceed 100 %.
        let ended = calls.iter().filter_map(|call| call.end).max();
        let length = ended.unwrap_or_else(Instant::now) - began;
        let failed = calls.iter().filter(|call| call.failure.is_some());
        let stored_unacknowledged = failed
            .filter(|call| stored.binary_search(&call.number).is_ok())
            .count();
        let times: Vec<_> = calls
            .iter()
            .filter_map(|call| Some(call.succeeded_at()? - call.start))
            .collect();
        let median = || Samples::of(&times, |&time| millis(time)).median();
        Self {
            style: app.style,
            load,
            completed: 100.0 * audit.acknowledged as f64 / (CAPACITY * length.as_secs_f64()),
            calls: calls.len(),
            audit,
            stored_unacknowledged,
            median_millis: (!times.is_empty()).then(median),
        }
    }

    pub fn row(&self) -> Vec<String> {
        let share = |count: usize| format!("{:.1}", 100.0 * count as f64 / self.calls as f64);
        vec![
            self.style.to_string(),
            self.load.to_string(),
            self.calls.to_string(),
            format!("{:.1}", self.completed),
            share(self.audit.not_applied),
            share(self.audit.unknown),
            self.stored_unacknowledged.to_string(),
            self.median_millis
                .map_or("-".into(), |ms| format!("{ms:.0}")),
        ]
    }

    pub fn misses(&self) -> Vec<String> {
        let named = |miss| format!("{}, load {}: {miss}", self.style, self.load);
        self.audit.mismatches().into_iter().map(named).collect()
    }
}
