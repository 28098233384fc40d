//! One pool's metrics.
//!
//! A handle made before the recorder is installed records nothing, so none is kept past the next
//! publication.

mod series;
mod total;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use metrics::Histogram;
use parking_lot::RwLock;

use crate::config::PoolConfig;
use crate::error::Outcome;
use crate::shield::shield;
use crate::status::Status;
use series::Membership;
pub(crate) use total::Total;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Count {
    Opened,
    Closed(&'static str),
    Reset(&'static str),
    ConnectError(&'static str),
    AcquireTimeout,
    AcquireRejection,
    Retry(&'static str),
    UnknownOutcome,
    Settling(&'static str),
    Read {
        server: &'static str,
        reason: &'static str,
    },
}

impl Count {
    pub(crate) fn settling(result: Outcome) -> Self {
        Self::Settling(result.label())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Timing {
    Acquire,
    Hold,
    Call(&'static str),
}

#[derive(Default)]
pub(crate) struct Telemetry {
    /// `None` for a pool that publishes nothing.
    series: Option<Membership>,
    histograms: RwLock<Vec<(Timing, Histogram)>>,
    opened: AtomicU64,
    closed: AtomicU64,
    resets: AtomicU64,
    connect_errors: AtomicU64,
    acquire_timeouts: AtomicU64,
    acquire_rejections: AtomicU64,
    retries: AtomicU64,
    unknown_outcomes: AtomicU64,
}

impl Telemetry {
    pub(crate) fn labelled(config: &PoolConfig, endpoint: &str) -> Self {
        Self {
            series: Some(Membership::join(config, endpoint)),
            ..Self::default()
        }
    }

    pub(crate) fn count(&self, count: Count) {
        self.record(|series| series.count(count));
        let total = match count {
            Count::Opened => &self.opened,
            Count::Closed(_) => &self.closed,
            Count::Reset(_) => &self.resets,
            Count::ConnectError(_) => &self.connect_errors,
            Count::AcquireTimeout => &self.acquire_timeouts,
            Count::AcquireRejection => &self.acquire_rejections,
            Count::Retry(_) => &self.retries,
            Count::UnknownOutcome => &self.unknown_outcomes,
            Count::Settling(_) | Count::Read { .. } => return,
        };
        total.fetch_add(1, Relaxed);
    }

    pub(crate) fn time(&self, timing: Timing, elapsed: Duration) {
        self.record(|series| {
            if let Some((_, histogram)) = self.histograms.read().iter().find(|(t, _)| *t == timing)
            {
                return histogram.record(elapsed);
            }
            let histogram = series.histogram(timing);
            histogram.record(elapsed);
            self.histograms.write().push((timing, histogram));
        });
    }

    pub(crate) fn with_totals(&self, gauges: Status) -> Status {
        Status {
            opened: self.opened.load(Relaxed),
            closed: self.closed.load(Relaxed),
            resets: self.resets.load(Relaxed),
            connect_errors: self.connect_errors.load(Relaxed),
            acquire_timeouts: self.acquire_timeouts.load(Relaxed),
            acquire_rejections: self.acquire_rejections.load(Relaxed),
            retries: self.retries.load(Relaxed),
            unknown_outcomes: self.unknown_outcomes.load(Relaxed),
            ..gauges
        }
    }

    pub(crate) fn publish(&self, status: Status) {
        self.record(|series| {
            self.histograms.write().clear();
            series.publish(status);
        });
    }

    /// Takes this pool out of the gauges for good.
    pub(crate) fn leave(&self) {
        self.record(Membership::leave);
    }

    fn record(&self, call_recorder: impl FnOnce(&Membership)) {
        if let Some(series) = &self.series {
            shield(|| call_recorder(series));
        }
    }
}
