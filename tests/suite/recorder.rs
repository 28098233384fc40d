//! The exporter's own recorder, once for each pool name. One page with every test's pools would
//! take a second to render.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Once};

use mendpool::metrics::{
    Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit,
    set_global_recorder,
};
use mendpool::prometheus::BUCKETS;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use testkit::Scrape;

static RECORDERS: Mutex<BTreeMap<String, Arc<PrometheusRecorder>>> = Mutex::new(BTreeMap::new());

pub fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| set_global_recorder(ByPool).unwrap());
}

/// The metrics of the pools with this name.
pub fn scrape(pool: &str) -> Scrape {
    Scrape::parse(&recorder(pool).handle().render())
}

/// The text of all metrics, whatever their labels. It is slow.
pub async fn every_page() -> String {
    let recorders = Vec::from_iter(RECORDERS.lock().unwrap().values().cloned());
    let render = move || recorders.iter().map(|it| it.handle().render()).collect();
    tokio::task::spawn_blocking(render).await.unwrap()
}

fn recorder(pool: &str) -> Arc<PrometheusRecorder> {
    let mut recorders = RECORDERS.lock().unwrap();
    let recorder = recorders.entry(pool.into()).or_insert_with(|| {
        let builder = PrometheusBuilder::new().set_buckets(BUCKETS).unwrap();
        Arc::new(builder.build_recorder())
    });
    recorder.clone()
}

fn recorder_of(key: &Key) -> Arc<PrometheusRecorder> {
    let pool = key.labels().find(|label| label.key() == "pool");
    recorder(pool.map_or("", |label| label.value()))
}

struct ByPool;

impl Recorder for ByPool {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        recorder_of(key).register_counter(key, metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        recorder_of(key).register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        recorder_of(key).register_histogram(key, metadata)
    }
}
