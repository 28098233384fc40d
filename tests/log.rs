//! An app that uses `log`, and has no `tracing` subscriber. That takes a program of its own.

use std::sync::Mutex;
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};
use mendpool::{PgPool, PoolConfig};
use testkit::{Cluster, Shutdown, eventually};

struct Lines(Mutex<Vec<(Level, String)>>);

static LINES: Lines = Lines(Mutex::new(Vec::new()));

impl Log for Lines {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let line = format!("{}: {}", record.target(), record.args());
        self.0.lock().unwrap().push((record.level(), line));
    }

    fn flush(&self) {}
}

fn take_lines() -> Vec<(Level, String)> {
    std::mem::take(&mut LINES.0.lock().unwrap())
}

#[tokio::test]
async fn it_gets_the_warnings_and_no_line_for_a_healthy_call() {
    const LIMIT: Duration = Duration::from_secs(3);
    log::set_logger(&LINES).unwrap();
    log::set_max_level(LevelFilter::Info);
    let cluster = Cluster::start().await;
    let pool = PgPool::new(&cluster.url(), PoolConfig::default().warn_slow_after(LIMIT)).unwrap();
    drop(pool.get().await.unwrap());
    pool.execute("SELECT 1", &[]).await.unwrap();
    assert_eq!(take_lines(), []);

    let slow = "SELECT pg_sleep(3), $1::text, 's3cret'";
    let (call, line) = (pool.execute(slow, &[&"s3cret"]), line!());
    call.await.unwrap();
    let [(Level::Warn, warning)] = &take_lines()[..] else {
        panic!("not one warning");
    };
    let caller = format!("caller={}:{line}:", file!());
    for part in [
        "a call was slow",
        "attempts=1",
        "SELECT pg_sleep(?), $1::text, ?",
        &caller,
    ] {
        assert!(warning.contains(part), "{warning}");
    }
    assert!(warning.starts_with("mendpool") && !warning.contains("s3cret"));

    cluster.stop(Shutdown::Fast).await;
    let limited = pool.scope().read_only().timeout(Duration::from_millis(200));
    let is_warning =
        |(level, line): &(Level, String)| *level == Level::Warn && line.contains("cannot connect");
    eventually("it warns", || async {
        limited.execute("SELECT 1", &[]).await.unwrap_err();
        take_lines().iter().any(is_warning)
    })
    .await;
}
