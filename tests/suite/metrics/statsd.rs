//! What a statsd server sees.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use mendpool::cdc::{Heartbeat, HeartbeatConfig};
use mendpool::metrics::{
    Counter, CounterFn, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit,
    set_default_local_recorder,
};
use testkit::eventually;

use crate::support::{cluster, config, pool, warm};

/// Like metrics-exporter-statsd, which is built on another version of `metrics`: its handles keep
/// no value, send each increment on, and ignore `absolute`.
#[derive(Clone, Default)]
struct Statsd(Arc<Mutex<Vec<(Key, u64)>>>);

struct Handle(Key, Statsd);

impl Statsd {
    fn sum(&self, name: &str) -> u64 {
        let sent = self.0.lock().unwrap();
        let named = sent.iter().filter(|(key, _)| key.name() == name);
        named.map(|(_, value)| value).sum()
    }
}

impl CounterFn for Handle {
    fn increment(&self, value: u64) {
        self.1.0.lock().unwrap().push((self.0.clone(), value));
    }

    fn absolute(&self, _: u64) {}
}

impl Recorder for Statsd {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(Arc::new(Handle(key.clone(), self.clone())))
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test]
async fn each_event_is_counted_once_even_from_before_the_recorder() {
    let (cluster, tick) = (cluster().await, Duration::from_millis(20));
    let pool = pool(&cluster.url(), config("statsd").reap_interval(tick));
    warm(&pool, 2).await;
    pool.reset();

    // The test's tasks all run on this thread.
    let statsd = Statsd::default();
    let _installed = set_default_local_recorder(&statsd);
    warm(&pool, 3).await;
    let heartbeat = Heartbeat::start(&pool, HeartbeatConfig::default().interval(tick)).unwrap();
    let beats = || statsd.sum("mendpool_heartbeat_beats_total");
    eventually("beats are counted", || async { beats() >= 10 }).await;
    drop(heartbeat);
    pool.close().await;

    let status = pool.status();
    assert_eq!(
        statsd.sum("mendpool_connections_opened_total"),
        status.opened
    );
    assert_eq!(
        statsd.sum("mendpool_connections_closed_total"),
        status.closed
    );
    assert_eq!(statsd.sum("mendpool_resets_total"), 1);
    // The last beat may have been stopped after its row was written.
    let rows: i64 = cluster
        .value("SELECT count(*) FROM mendpool_heartbeat")
        .await;
    assert!((beats()..=beats() + 1).contains(&(rows as u64)), "{rows}");
}
