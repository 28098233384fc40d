//! The slot watch, and what the heartbeat does for a real logical slot.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use mendpool::cdc::{Heartbeat, HeartbeatConfig, SlotWatch, SlotWatchConfig};
use mendpool::{ErrorKind, PgPool};
use metrics_exporter_prometheus::PrometheusBuilder;
use testkit::{Cluster, Level, Logs, PgBouncer, Scrape, Shutdown, eventually};

use crate::support::{as_app, config, pool, scrape};

const TICK: Duration = Duration::from_millis(25);
const CREATE_SLOT: &str = "SELECT pg_create_logical_replication_slot('cdc', 'pgoutput')";

fn quick() -> SlotWatchConfig {
    SlotWatchConfig::default().interval(TICK)
}

/// A quiet database with the slot `cdc`, which may retain 16 MB.
async fn cluster() -> Cluster {
    let cluster = Cluster::builder()
        .with_templates()
        .setting("wal_level", "logical")
        .setting("autovacuum", "off")
        .setting("max_slot_wal_keep_size", "16MB");
    let cluster = cluster.start().await;
    cluster
        .sql("CREATE PUBLICATION everything FOR ALL TABLES")
        .await;
    cluster.sql(CREATE_SLOT).await;
    cluster
}

/// Writes WAL from another database.
async fn be_busy(cluster: &Cluster, megabytes: u32) {
    let url = format!("postgres://postgres@{}/template1", cluster.addr());
    let sql = format!(
        "SELECT pg_logical_emit_message(true, 'busy', repeat('x', 1 << 20))
         FROM generate_series(1, {megabytes})"
    );
    let busy = pool(&url, config("slot_busy"));
    busy.execute(&sql, &[]).await.unwrap();
}

/// Decodes with pgoutput, and acknowledges the last commit that it saw, if any.
async fn consume(cluster: &Cluster) {
    let sql = "SELECT max(lsn)::text FROM pg_logical_slot_peek_binary_changes('cdc', NULL, NULL,
        'proto_version', '1', 'publication_names', 'everything') WHERE get_byte(data, 0) = ascii('C')";
    if let Some(commit) = cluster.value::<Option<String>>(sql).await {
        let acknowledge = format!("SELECT pg_replication_slot_advance('cdc', '{commit}')");
        cluster.sql(&acknowledge).await;
    }
}

struct Watched {
    name: &'static str,
    logs: Logs,
    pool: PgPool,
    watch: SlotWatch,
}

impl Watched {
    fn start(name: &'static str, url: &str, settings: SlotWatchConfig) -> Self {
        let logs = Logs::of(name);
        let pool = pool(url, config(name).max_size(1));
        let watch = SlotWatch::start(&pool, settings).unwrap();
        Self {
            name,
            logs,
            pool,
            watch,
        }
    }

    fn gauge(&self, suffix: &str) -> Option<f64> {
        scrape(self.name).value(&format!("mendpool_slot_{suffix}"), &[("pool", self.name)])
    }

    async fn reads(&self, suffix: &str, value: f64) {
        eventually(suffix, || async { self.gauge(suffix) == Some(value) }).await;
    }

    /// Waits for this warning, and sees that the next ticks do not repeat it.
    async fn warns_once(&self, words: &str) {
        let count = || {
            let warnings = self.logs.at(Level::WARN);
            warnings.iter().filter(|line| line.contains(words)).count()
        };
        eventually(words, || async { count() > 0 }).await;
        tokio::time::sleep(TICK * 6).await;
        assert_eq!(count(), 1, "{:#?}", self.logs.all());
    }
}

#[tokio::test]
async fn a_quiet_slot_falls_behind_without_the_heartbeat_and_advances_with_it() {
    let cluster = cluster().await;
    let watched = Watched::start("slot_quiet", &cluster.url(), quick());
    watched.reads("healthy", 1.0).await;
    be_busy(&cluster, 12).await;
    consume(&cluster).await;
    watched.warns_once("70%").await;
    assert_eq!(watched.gauge("healthy"), Some(0.0));

    let beats = HeartbeatConfig::default().interval(TICK);
    let _heartbeat = Heartbeat::start(&watched.pool, beats).unwrap();
    for _ in 0..2 {
        eventually("the slot advances", || async {
            // A slot restarts from a record that the server otherwise writes every 15 s.
            cluster.sql("CHECKPOINT").await;
            consume(&cluster).await;
            watched.gauge("retained_ratio").unwrap() < 0.1
        })
        .await;
        watched.reads("healthy", 1.0).await;
        be_busy(&cluster, 6).await;
        eventually("the watch sees it", || async {
            watched.gauge("retained_ratio").unwrap() > 0.3
        })
        .await;
    }
    assert_eq!(watched.logs.at(Level::WARN).len(), 1);
}

#[tokio::test]
async fn warns_once_at_each_step_down_and_a_lost_slot_looks_bad() {
    let cluster = cluster().await;
    cluster.sql("CREATE ROLE app LOGIN").await;
    let url = as_app(cluster.url());
    let watched = Watched::start("slot_steps", &url, quick());
    let _all = watched.pool.get().await.unwrap();
    be_busy(&cluster, 12).await;
    watched.warns_once("70%").await;
    let megabytes = watched.gauge("retained_bytes").unwrap() / f64::from(1 << 20);
    assert!((11.2..13.0).contains(&megabytes), "{megabytes}");
    assert!((0.7..0.85).contains(&watched.gauge("retained_ratio").unwrap()));
    be_busy(&cluster, 2).await;
    watched.warns_once("85%").await;
    be_busy(&cluster, 20).await;
    watched.warns_once("is unreserved").await;

    let looks_bad = async || {
        assert_eq!(watched.gauge("healthy"), Some(0.0));
        assert_eq!(watched.gauge("retained_ratio"), Some(1.0));
        assert!(watched.gauge("retained_bytes").unwrap().is_nan());
    };
    cluster.sql("CHECKPOINT").await;
    watched.warns_once("is lost").await;
    looks_bad().await;
    cluster.sql("SELECT pg_drop_replication_slot('cdc')").await;
    watched.warns_once("is gone").await;
    looks_bad().await;
    assert_eq!(watched.logs.at(Level::WARN).len(), 5);

    cluster.sql(CREATE_SLOT).await;
    watched.reads("healthy", 1.0).await;
}

#[tokio::test]
async fn an_inactive_slot_warns_until_a_consumer_connects() {
    let cluster = cluster().await;
    let settings = quick().warn_inactive_after(Duration::from_millis(200));
    let watched = Watched::start("slot_inactive", &cluster.url(), settings);
    watched.warns_once("inactive").await;
    assert_eq!(watched.gauge("active"), Some(0.0));
    assert_eq!(watched.gauge("healthy"), Some(0.0));
    let _consumer = tokio::process::Command::new(cluster.program("pg_recvlogical"))
        .args([
            "--dbname",
            &cluster.url(),
            "--slot=cdc",
            "--start",
            "--file=-",
        ])
        .args([
            "-o",
            "proto_version=1",
            "-o",
            "publication_names=everything",
        ])
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    watched.reads("active", 1.0).await;
    watched.reads("healthy", 1.0).await;
}

#[tokio::test]
async fn follows_a_failover_that_leaves_the_slot_behind() {
    let primary = cluster().await;
    primary.set("max_slot_wal_keep_size", -1).await;
    let standby = primary.standby().await;
    let url = format!(
        "postgres://postgres@{},{}/postgres",
        primary.addr(),
        standby.addr()
    );
    let settings = quick().timeout(Duration::from_millis(500));
    // Otherwise a primary that is slow to answer loses the first dial to it.
    standby.stop(Shutdown::Fast).await;
    let watched = Watched::start("slot_failover", &url, settings);
    watched.reads("healthy", 1.0).await;
    standby.start_again().await;
    watched.reads("retained_ratio", 0.0).await;
    primary.stop(Shutdown::Immediate).await;
    watched.reads("watch_up", 0.0).await;
    assert_eq!(watched.gauge("healthy"), Some(0.0));
    standby.promote().await;
    watched.warns_once("is gone").await;
    watched.reads("watch_up", 1.0).await;
    assert_eq!(watched.gauge("healthy"), Some(0.0));
}

#[tokio::test]
async fn reads_a_standby_and_passes_over_temporary_slots() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let backup = standby.client().await;
    let slots = "SELECT pg_create_physical_replication_slot('lasting', true),
        pg_create_physical_replication_slot('backup', true, true)";
    backup.batch_execute(slots).await.unwrap();
    let watched = Watched::start("slot_standby", &standby.url(), quick());
    // This would panic on a second slot's series.
    watched.reads("healthy", 1.0).await;
}

#[tokio::test]
async fn a_named_slot_that_was_never_seen_is_gone_also_behind_pgbouncer() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let watched = Watched::start("slot_named", &bouncer.url(), quick().slots(["other"]));
    watched.warns_once("slot=other").await;
    assert_eq!(watched.gauge("healthy"), Some(0.0));
    assert_eq!(watched.gauge("watch_up"), Some(1.0));
}

#[tokio::test]
async fn a_watch_that_cannot_read_or_has_stopped_does_not_look_healthy() {
    let cluster = cluster().await;
    cluster.sql("CREATE ROLE app LOGIN").await;
    let url = as_app(cluster.url());
    let watched = Watched::start("slot_blind", &url, quick());
    watched.reads("healthy", 1.0).await;
    cluster
        .sql("REVOKE SELECT ON pg_replication_slots FROM PUBLIC")
        .await;
    watched.warns_once("cannot read").await;
    assert_eq!(watched.gauge("healthy"), Some(0.0));
    assert_eq!(watched.gauge("watch_up"), Some(0.0));
    cluster
        .sql("GRANT SELECT ON pg_replication_slots TO PUBLIC")
        .await;
    watched.reads("healthy", 1.0).await;
    watched.pool.close().await;
    watched.reads("healthy", 0.0).await;
    eventually("it ends", || async { !watched.watch.is_running() }).await;

    let mut watched = Watched::start("slot_dropped", &url, quick());
    watched.reads("watch_up", 1.0).await;
    watched.watch = SlotWatch::start(&watched.pool, quick().enabled(false)).unwrap();
    watched.reads("watch_up", 0.0).await;
    cluster.wait_for_backends(0).await;
}

#[test]
fn bad_settings_and_a_missing_runtime_are_refused() {
    let pool = pool("host=127.0.0.1 user=app", config("slot_refused"));
    for (settings, cause) in [
        (quick().slots(["Debezium"]), "lower-case"),
        (quick().slots(std::iter::repeat("a")), "at most 1000"),
        (quick().timeout(Duration::ZERO), "timeout must"),
        (quick(), "tokio runtime"),
    ] {
        let error = SlotWatch::start(&pool, settings).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(cause), "{error}");
    }
    let off = quick().interval(Duration::ZERO);
    assert!(!SlotWatch::start(&pool, off).unwrap().is_running());
}

#[tokio::test]
async fn a_late_recorder_gets_slot_and_heartbeat_metrics_that_promtool_accepts() {
    let cluster = cluster().await;
    let watched = Watched::start("slot_late", &cluster.url(), quick().slots(["cdc", "gone"]));
    let beats = HeartbeatConfig::default().interval(TICK);
    let _heartbeat = Heartbeat::start(&watched.pool, beats).unwrap();
    let beats =
        |scrape: Scrape| scrape.sum("mendpool_heartbeat_beats_total", &[("pool", "slot_late")]);
    eventually("beats", || async { beats(scrape("slot_late")) >= 10.0 }).await;

    // The test's tasks all run on this thread.
    let late = PrometheusBuilder::new().build_recorder();
    let _installed = mendpool::metrics::set_default_local_recorder(&late);
    let page = || late.handle().render();
    eventually("both publish", || async {
        page().contains("mendpool_slot_watch_up") && page().contains("mendpool_heartbeat")
    })
    .await;
    assert!(beats(Scrape::parse(&page())) >= 10.0);
    let mut promtool = Command::new(testkit::program("promtool"));
    promtool.args(["check", "metrics"]).stdin(Stdio::piped());
    let mut promtool = promtool.spawn().expect("promtool is installed");
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(page().as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success(), "{}", page());
}

#[tokio::test]
async fn the_watch_and_the_heartbeat_find_the_primary_in_a_list_of_hosts() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let hosts = format!("{},{}", standby.addr(), primary.addr());
    let url = format!("postgres://postgres@{hosts}/postgres?target_session_attrs=any");
    let watched = Watched::start("slot_host_list", &url, quick().slots(["cdc"]));
    watched.reads("watch_up", 1.0).await;
    assert_eq!(watched.gauge("healthy"), Some(1.0));

    let beats = HeartbeatConfig::default().interval(TICK);
    let _heartbeat = Heartbeat::start(&watched.pool, beats).unwrap();
    let has_table = "SELECT to_regclass('mendpool_heartbeat') IS NOT NULL";
    eventually("the heartbeat writes", || primary.value(has_table)).await;
}

#[tokio::test]
async fn a_lone_standby_is_watched_whatever_its_isolation_level() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let slot = "SELECT pg_create_physical_replication_slot('cascade', true)";
    standby.sql(slot).await;
    let serializable = "ALTER ROLE postgres SET default_transaction_isolation = serializable";
    primary.sql(serializable).await;
    // Only a session that begins after the replay has it.
    eventually("the standby has the setting", || async {
        let client = standby.client().await;
        let level = client.query_one("SHOW default_transaction_isolation", &[]);
        level.await.unwrap().get::<_, &str>(0) == "serializable"
    })
    .await;
    let watched = Watched::start("slot_serializable", &standby.url(), quick());
    watched.reads("healthy", 1.0).await;
}
