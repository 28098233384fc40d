//! From an app's record and the stored numbers to figures, and from figures to a verdict.

use std::collections::BTreeMap;
use std::time::Duration;

use testkit::{Audit, Call, Told};
use tokio::time::Instant;

use crate::app::{App, Stored};
use crate::style::Style;
use crate::way::Way;

pub struct Figures {
    pub style: Style,
    name: String,
    audit: Audit,
    longest_call: Option<Duration>,
    resumed: Option<Duration>,
    errors: BTreeMap<(Way, Told, String), ErrorCount>,
}

#[derive(Default)]
struct ErrorCount {
    all: usize,
    stored: usize,
}

pub fn seconds(time: Option<Duration>) -> String {
    time.map_or("never".into(), |time| format!("{:.1}", time.as_secs_f64()))
}

impl Figures {
    pub const HEADER: [&str; 12] = [
        "Route, pool",
        "Acknowledged",
        "Not applied",
        "Applied",
        "Unknown",
        "of those stored",
        "Lost",
        "Doubled",
        "Misreported",
        "Hung",
        "Longest call, s",
        "Resumed, s",
    ];

    pub fn new(app: &App, stored: &Stored, fault: Instant) -> Self {
        let audit = app.ledger.audit(&stored.all);
        let calls = app.ledger.calls();
        let mut errors = BTreeMap::<_, ErrorCount>::new();
        for call in &*calls {
            if let Some((told, (way, message))) = &call.failure {
                let count = errors.entry((*way, *told, message.clone())).or_default();
                count.all += 1;
                count.stored += usize::from(stored.all.binary_search(&call.number).is_ok());
            }
        }
        let first_on_new_leader = calls
            .iter()
            .filter(|call| stored.by_this_leader.binary_search(&call.number).is_ok())
            .filter_map(Call::succeeded_at)
            .min();
        let lengths = calls.iter().filter_map(|call| Some(call.end? - call.start));
        Self {
            style: app.style,
            name: app.name.clone(),
            audit,
            longest_call: lengths.max(),
            resumed: first_on_new_leader.map(|at| at - fault),
            errors,
        }
    }

    pub fn row(&self) -> Vec<String> {
        let audit = &self.audit;
        let counts = [
            audit.acknowledged,
            audit.not_applied,
            audit.applied,
            audit.unknown,
            audit.unknown_stored,
            audit.lost.len(),
            audit.doubled.len(),
            audit.misreported.len() + audit.strays.len(),
            audit.unanswered,
        ];
        let mut row = vec![self.name.clone()];
        row.extend(counts.map(|count| count.to_string()));
        row.extend([self.longest_call, self.resumed].map(seconds));
        row
    }

    pub fn misses(&self) -> Vec<String> {
        let mut misses = self.audit.mismatches();
        if self.audit.unanswered > 0 {
            misses.push(format!("{} hung", self.audit.unanswered));
        }
        if self.style == Style::ExactlyOnce && !self.errors.is_empty() {
            misses.push("callers got errors".into());
        }
        // A borrower's work is never run again, so it may fail, but only as not applied.
        if self.style == Style::BorrowedOnce && self.audit.unknown + self.audit.applied > 0 {
            misses.push("callers got errors other than not applied".into());
        }
        if self.resumed.is_none() {
            misses.push("writes did not resume".into());
        }
        let named = misses.iter().map(|miss| format!("{}: {miss}", self.name));
        named.collect()
    }

    pub fn print_errors(&self) {
        for ((way, told, message), ErrorCount { all, stored }) in &self.errors {
            let name = &self.name;
            println!("- {name}, {way:?}, {all} times {told:?}, {stored} stored: {message:?}");
        }
    }
}
