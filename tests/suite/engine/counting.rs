//! The pool's tasks all run on the test's thread, so they meet the recorder installed for that.

use mendpool::PoolConfig;
use mendpool::metrics::set_default_local_recorder;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use testkit::Scrape;
use tokio::time::sleep;

use super::fake::{Step, borrow, fake_pool, millis, secs};

fn value(recorder: &PrometheusRecorder, metric: &str) -> Option<f64> {
    Scrape::parse(&recorder.handle().render()).value(metric, &[])
}

#[tokio::test(start_paused = true)]
async fn a_late_recorder_gets_exact_totals_and_series_that_start_at_zero() {
    let (pool, _) = fake_pool(PoolConfig::default().name("late_totals").max_waiters(0));
    let _before = borrow(&pool, 3).await;
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = set_default_local_recorder(&recorder);
    let _after = borrow(&pool, 7).await;
    sleep(secs(5)).await;
    let total = |name| value(&recorder, &format!("mendpool_{name}_total"));
    assert_eq!(total("connections_opened"), Some(10.0));
    assert_eq!(total("unknown_outcomes"), Some(0.0));
    assert_eq!(total("acquire_rejections"), Some(0.0));
    pool.get().await.unwrap_err();
    assert_eq!(total("acquire_rejections"), Some(1.0));
}

#[tokio::test(start_paused = true)]
async fn an_outage_outlasts_sparse_and_impatient_callers() {
    for step in [Step::Fails, Step::Hangs, Step::IsRefused] {
        let recorder = PrometheusBuilder::new().build_recorder();
        let _installed = set_default_local_recorder(&recorder);
        let (pool, fake) = fake_pool(PoolConfig::default().name(format!("sparse_{step:?}")));
        fake.server().connect = step;
        for expected in [0.0, 5.0, 10.0] {
            pool.get_timeout(millis(100)).await.unwrap_err();
            sleep(secs(300)).await;
            let outage = value(&recorder, "mendpool_outage_seconds");
            assert_eq!(
                outage.map(|seconds| (seconds / 60.0).round()),
                Some(expected)
            );
            assert_eq!(value(&recorder, "mendpool_up"), Some(1.0));
            assert!(pool.is_ready());
        }
        fake.server().connect = Step::Succeeds;
        pool.get().await.unwrap();
        sleep(secs(2)).await;
        assert_eq!(value(&recorder, "mendpool_outage_seconds"), Some(0.0));
    }
}

#[tokio::test(start_paused = true)]
async fn dials_that_fail_beside_a_working_connection_are_no_outage() {
    let (pool, fake) = fake_pool(PoolConfig::default());
    let held = pool.get().await.unwrap();
    fake.server().connect = Step::Fails;
    pool.get_timeout(secs(300)).await.unwrap_err();
    held.discard();
    sleep(secs(60)).await;
    assert!(pool.status().outage.is_zero());
}
