//! The published series of one pair of labels.
//!
//! Pools with the same name and endpoint would overwrite each other, so they are added up here.
//! Totals outlive the pools, because a recorder cannot forget a series or lower a counter.

use std::collections::BTreeMap;
use std::sync::Arc;

use metrics::{Histogram, Label, describe_gauge, describe_histogram, gauge, histogram};
use parking_lot::Mutex;

use super::{Count, Timing, Total};
use crate::backend::DialFailure;
use crate::config::PoolConfig;
use crate::error::Outcome;
use crate::status::{Status, mean};
use crate::verdict::reason;

type Labels = (Arc<str>, Arc<str>);

static ALL: Mutex<BTreeMap<Labels, Arc<Mutex<Series>>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Series {
    totals: BTreeMap<Count, Total>,
    pools: BTreeMap<u64, Status>,
    joined: u64,
}

pub(super) struct Membership {
    series: Arc<Mutex<Series>>,
    labels: [Label; 2],
    id: u64,
}

impl Membership {
    pub(super) fn join(config: &PoolConfig, endpoint: &str) -> Self {
        let (pool, endpoint): Labels = (config.name.as_str().into(), endpoint.into());
        let labels = [
            Label::new("pool", pool.clone()),
            Label::new("endpoint", endpoint.clone()),
        ];
        let series = ALL.lock().entry((pool, endpoint)).or_default().clone();
        let id = series.lock().add_pool();
        Self { series, labels, id }
    }

    pub(super) fn count(&self, count: Count) {
        let mut series = self.series.lock();
        let total = series.totals.entry(count).or_default();
        total.add_one();
        self.publish_total(count, total);
    }

    pub(super) fn publish(&self, status: Status) {
        let mut series = self.series.lock();
        if let Some(latest) = series.pools.get_mut(&self.id) {
            *latest = status;
            self.publish_all(&mut series);
        }
    }

    pub(super) fn leave(&self) {
        let mut series = self.series.lock();
        series.pools.remove(&self.id);
        self.publish_all(&mut series);
    }

    pub(super) fn histogram(&self, timing: Timing) -> Histogram {
        let (name, help, method) = match timing {
            Timing::Acquire => (
                "mendpool_acquire_seconds",
                "Time that callers waited for a connection.",
                None,
            ),
            Timing::Hold => (
                "mendpool_hold_seconds",
                "Time from checkout to return.",
                None,
            ),
            Timing::Call(method) => (
                "mendpool_call_seconds",
                "Time of the pool's own calls, with waiting and retries.",
                Some(method),
            ),
        };
        describe_histogram!(name, help);
        histogram!(name, self.labels_with("method", method))
    }

    fn publish_total(&self, count: Count, total: &mut Total) {
        let (name, help, label) = match count {
            Count::Opened => (
                "mendpool_connections_opened_total",
                "Connections opened.",
                None,
            ),
            Count::Closed(reason) => (
                "mendpool_connections_closed_total",
                "Connections closed.",
                Some(reason),
            ),
            Count::Reset(reason) => (
                "mendpool_resets_total",
                "Times that every connection was replaced.",
                Some(reason),
            ),
            Count::ConnectError(reason) => (
                "mendpool_connect_errors_total",
                "Failed attempts to connect.",
                Some(reason),
            ),
            Count::AcquireTimeout => (
                "mendpool_acquire_timeouts_total",
                "Callers who got no connection in time.",
                None,
            ),
            Count::AcquireRejection => (
                "mendpool_acquire_rejections_total",
                "Callers who were turned away, by max_waiters or in overload.",
                None,
            ),
            Count::Retry(reason) => (
                "mendpool_retries_total",
                "Statements and transactions repeated.",
                Some(reason),
            ),
            Count::UnknownOutcome => (
                "mendpool_unknown_outcomes_total",
                "Calls whose reply was lost or could not be trusted.",
                None,
            ),
            Count::Settling(result) => (
                "mendpool_settlings_total",
                "Exactly-once writes whose outcome the pool had to look up.",
                Some(result),
            ),
            Count::Read { reason, .. } => (
                "mendpool_reads_total",
                "Reads that were given replicas or a position, by where they went.",
                Some(reason),
            ),
        };
        let key = match count {
            Count::Settling(_) => "result",
            _ => "reason",
        };
        let mut labels = self.labels_with(key, label);
        if let Count::Read { server, .. } = count {
            labels.push(Label::new("server", server));
        }
        total.publish(name, help, labels);
    }

    fn publish_all(&self, series: &mut Series) {
        for (&count, total) in &mut series.totals {
            self.publish_total(count, total);
        }
        let pools = || series.pools.values();
        let sum = |field: fn(&Status) -> usize| pools().map(field).sum::<usize>() as f64;
        let age = mean(pools().flat_map(|pool| std::iter::repeat_n(pool.avg_age, pool.size)));
        let idle =
            mean(pools().flat_map(|pool| std::iter::repeat_n(pool.avg_idle, pool.available)));
        let up = !series.pools.is_empty() && pools().all(|pool| pool.up);
        let set = |name: &'static str, help: &'static str, value: f64| {
            describe_gauge!(name, help);
            gauge!(name, self.labels.iter()).set(value);
        };
        set("mendpool_size", "Open connections.", sum(|pool| pool.size));
        set(
            "mendpool_available",
            "Idle connections.",
            sum(|pool| pool.available),
        );
        set(
            "mendpool_waiting",
            "Callers waiting for a connection.",
            sum(|pool| pool.waiting),
        );
        set(
            "mendpool_max_size",
            "The limit on open connections.",
            sum(|pool| pool.max_size),
        );
        set(
            "mendpool_dedicated_connections",
            "Open connections beyond the limit: of listeners, locks, the heartbeat and the slot watch.",
            sum(|pool| pool.dedicated),
        );
        set(
            "mendpool_connection_avg_age_seconds",
            "Mean age of the open connections.",
            age.as_secs_f64(),
        );
        set(
            "mendpool_connection_avg_idle_seconds",
            "Mean time since the idle connections were returned.",
            idle.as_secs_f64(),
        );
        set(
            "mendpool_up",
            "0 while dials fail and no connection works.",
            f64::from(up),
        );
        let outage = pools().map(|pool| pool.outage).max().unwrap_or_default();
        set(
            "mendpool_outage_seconds",
            "Time from the first to the latest failed dial; 0 once a dial succeeds.",
            outage.as_secs_f64(),
        );
        set(
            "mendpool_read_only",
            "1 while a pool that is used for writing has only read-only connections.",
            f64::from(pools().any(|pool| pool.read_only)),
        );
    }

    fn labels_with(&self, key: &'static str, value: Option<&'static str>) -> Vec<Label> {
        let extra = value.map(|value| Label::new(key, value));
        self.labels.iter().cloned().chain(extra).collect()
    }
}

impl Series {
    fn add_pool(&mut self) -> u64 {
        let resets = reason::RESETS.map(Count::Reset);
        let errors = DialFailure::ALL.map(|failure| Count::ConnectError(failure.label()));
        let plain = [
            Count::Opened,
            Count::AcquireTimeout,
            Count::AcquireRejection,
            Count::UnknownOutcome,
        ];
        let retries = reason::RETRIES.map(Count::Retry);
        let settlings =
            [Outcome::Applied, Outcome::NotApplied, Outcome::Unknown].map(Count::settling);
        for count in [&resets[..], &errors, &retries, &settlings, &plain].concat() {
            self.totals.entry(count).or_default();
        }
        self.joined += 1;
        let unused = Status {
            up: true,
            ..Status::default()
        };
        self.pools.insert(self.joined, unused);
        self.joined
    }
}
