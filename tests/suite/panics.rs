//! The app's subscriber and recorder may panic.

use std::panic::resume_unwind;
use std::time::Duration;

use mendpool::metrics::{
    Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use testkit::{Level, Shutdown};

use crate::sessions::{SLEEP, sleeps};
use crate::support::{cluster, config, drop_at, ends, pool, warm};

/// Unwinds without the panic hook's message.
fn panic<T>() -> T {
    resume_unwind(Box::new(()))
}

struct PanickingRecorder;

impl Recorder for PanickingRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        panic()
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        panic()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        panic()
    }
}

/// The pool's tasks all run on the test's thread, so they use that thread's subscriber and
/// recorder.
async fn assert_no_slot_leaks(name: &str) {
    let cluster = cluster().await;
    let pool = pool(
        &cluster.url(),
        config(name)
            .max_size(2)
            .acquire_timeout(Duration::from_secs(20)),
    );
    warm(&pool, 2).await;
    pool.execute("DO $$BEGIN RAISE NOTICE 'hello'; END$$", &[])
        .await
        .unwrap();
    drop_at(pool.execute(SLEEP, &[]), sleeps(&cluster, 1)).await;
    warm(&pool, 2).await;
    pool.reset();
    warm(&pool, 2).await;
    cluster.restart(Shutdown::Fast).await;
    pool.idempotent().query("SELECT 1", &[]).await.unwrap();
    warm(&pool, 2).await;
    ends(pool.close()).await;
    let status = pool.status();
    assert_eq!(
        (status.size, status.waiting, status.opened),
        (0, 0, status.closed)
    );
}

#[tokio::test]
async fn a_subscriber_that_panics_leaks_no_slot() {
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(Level::TRACE)
        .with_writer(panic::<std::io::Sink>);
    let _installed = tracing::subscriber::set_default(subscriber.finish());
    assert_no_slot_leaks("panicking_subscriber").await;
}

#[tokio::test]
async fn a_recorder_that_panics_leaks_no_slot() {
    let _installed = mendpool::metrics::set_default_local_recorder(&PanickingRecorder);
    assert_no_slot_leaks("panicking_recorder").await;
}
