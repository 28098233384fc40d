//! From a record of calls to figures, and from figures to a verdict.

use std::time::Duration;

use bench::peer::{ACQUIRE_TIMEOUT, Kind};
use tokio::time::Instant;

use crate::app::{App, Call};

/// Longer than any of the pools' own timeouts.
pub const HANG: Duration = Duration::from_secs(ACQUIRE_TIMEOUT.as_secs() + 1);
/// How long writes must go on without an error to count as resumed.
const STEADY: Duration = Duration::from_secs(1);

pub struct Timeline {
    pub fault: Instant,
    pub mended: Option<Instant>,
    pub end: Instant,
    /// Whether writers keep calling, or each caller calls once.
    lasting: bool,
}

impl Timeline {
    pub fn new(lasting: bool) -> Self {
        let now = Instant::now();
        Self {
            fault: now,
            mended: None,
            end: now,
            lasting,
        }
    }

    /// Whether watching longer would change nothing.
    pub fn is_well(&self, app: &App) -> bool {
        let (calls, now) = (app.ledger.calls(), Instant::now());
        let mut pending = calls.iter().filter(|call| call.end.is_none());
        if self.lasting {
            self.recovery(&calls, now).is_some() && pending.all(|call| now - call.start < STEADY)
        } else {
            pending.next().is_none()
        }
    }

    fn recovery(&self, calls: &[Call], now: Instant) -> Option<Duration> {
        let mended = self.mended?;
        let recovered = if self.lasting {
            // An earlier call may have had its answer on the way when the fault came.
            let later = calls.iter().filter(|call| call.start >= mended);
            let last_error = calls.iter().filter_map(Call::failed_at).max();
            let successes = later.filter_map(Call::succeeded_at);
            let first = successes.filter(|&at| Some(at) > last_error).min();
            first.filter(|&at| now - at >= STEADY)?
        } else {
            calls
                .iter()
                .try_fold(mended, |last, call| Some(last.max(call.succeeded_at()?)))?
        };
        Some(recovered - mended)
    }
}

/// Counts are upper limits, except `Resets`. Times are upper limits in seconds.
/// That no call hangs, no write goes wrong and the pool recovers is expected everywhere.
#[derive(Clone, Copy, Debug)]
pub enum Promise {
    Errors(usize),
    Resets(u64),
    Attempts(u64),
    Recovery(f64),
    /// After the fault.
    FirstError(f64),
    NoErrorSays(&'static str),
}

pub struct Outcome {
    pub kind: Kind,
    pub calls: Vec<Call>,
    hung: usize,
    /// Acknowledged and not stored, or leaked and stored.
    pub wrong_writes: Option<usize>,
    first_error: Option<Duration>,
    recovery: Option<Duration>,
    attempts: Option<u64>,
    resets: Option<u64>,
}

impl Outcome {
    pub const HEADER: [&str; 8] = [
        "Pool",
        "Writes",
        "Errors",
        "Hung",
        "Lost",
        "First error, s",
        "Recovery, s",
        "Attempts",
    ];

    pub fn new(app: &App, timeline: &Timeline, attempts: Option<u64>) -> Self {
        let calls = app.ledger.calls().to_vec();
        let hung = |call: &&Call| call.end.unwrap_or(timeline.end) - call.start > HANG;
        let first_error = calls.iter().filter_map(Call::failed_at).min();
        Self {
            kind: app.kind,
            hung: calls.iter().filter(hung).count(),
            wrong_writes: None,
            first_error: first_error.map(|at| at - timeline.fault),
            recovery: timeline.recovery(&calls, timeline.end),
            attempts: attempts.or(app.dials()),
            resets: app.status().map(|status| status.resets),
            calls,
        }
    }

    fn writes(&self) -> impl Iterator<Item = &Call> {
        self.calls
            .iter()
            .filter(|call| call.succeeded_at().is_some())
    }

    pub fn errors(&self) -> impl Iterator<Item = &String> {
        self.calls.iter().filter_map(Call::error)
    }

    pub fn row(&self, timeline: &Timeline) -> Vec<String> {
        let seconds = |time: Duration| format!("{:.2}", time.as_secs_f64());
        let recovery = timeline.mended.map(|mended| match self.recovery {
            Some(time) => seconds(time),
            None if timeline.lasting => {
                format!("not in {:.0}", (timeline.end - mended).as_secs_f64())
            }
            None => "not all served".into(),
        });
        let cells = [
            Some(self.kind.to_string()),
            Some(self.writes().count().to_string()),
            Some(self.errors().count().to_string()),
            Some(self.hung.to_string()),
            self.wrong_writes.map(|count| count.to_string()),
            self.first_error.map(seconds),
            recovery,
            self.attempts.map(|count| count.to_string()),
        ];
        cells.map(|cell| cell.unwrap_or("–".into())).into()
    }

    pub fn misses(&self, timeline: &Timeline, promises: &[Promise]) -> Vec<String> {
        let everywhere = [
            (self.hung > 0, "a call hung"),
            (self.wrong_writes > Some(0), "a write was lost"),
            (
                timeline.mended.is_some() && self.recovery.is_none(),
                "no recovery",
            ),
        ];
        let everywhere = everywhere.iter().filter(|(missed, _)| *missed);
        let here = promises.iter().filter_map(|&promise| self.miss(promise));
        everywhere
            .map(|(_, what)| what.to_string())
            .chain(here)
            .collect()
    }

    fn miss(&self, promise: Promise) -> Option<String> {
        let late = |time: Option<Duration>, limit| time.is_none_or(|t| t.as_secs_f64() > limit);
        let (missed, expected) = match promise {
            Promise::Errors(limit) => (
                self.errors().count() > limit,
                format!("at most {limit} errors"),
            ),
            Promise::Attempts(limit) => (
                self.attempts > Some(limit),
                format!("at most {limit} attempts"),
            ),
            Promise::Recovery(limit) => (
                late(self.recovery, limit),
                format!("recovery within {limit} s"),
            ),
            Promise::FirstError(limit) => (
                late(self.first_error, limit),
                format!("an error within {limit} s"),
            ),
            Promise::NoErrorSays(text) => (
                self.errors().any(|error| error.contains(text)),
                format!("no error that says {text:?}"),
            ),
            Promise::Resets(count) => {
                let resets = self.resets?;
                (resets != count, format!("{count} resets, not {resets}"))
            }
        };
        missed.then(|| format!("expected {expected}"))
    }
}
