//! The alert rules, the dashboard and their manual, against the real metrics and a real Prometheus.

mod dashboard;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use mendpool::cdc::{Heartbeat, HeartbeatConfig, SlotWatch, SlotWatchConfig};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use testkit::{Daemon, eventually, free_port, http_get};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

use crate::support::{cluster, config, pool, scrape};

const ALERTS: &str = include_str!("../../ops/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../ops/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../ops/dashboard.json");
const MANUAL: &str = include_str!("../../docs/metrics.md");

#[tokio::test]
async fn every_alert_passes_its_tests_and_is_documented() {
    run(
        Command::new(testkit::program("promtool")).args(["test", "rules", "ops/alerts.test.yml"]),
        "",
    )
    .await;
    for (_, alert) in ALERTS
        .lines()
        .filter_map(|line| line.split_once("- alert: "))
    {
        assert!(
            ALERT_TESTS.contains(alert) && MANUAL.contains(alert),
            "{alert}"
        );
    }
}

/// The rules' own tests make their series up, so they would pass with a name that nothing exports.
#[tokio::test]
async fn the_rules_and_the_manual_name_the_real_metrics() {
    let cluster = cluster().await;
    let config = config("operators").max_waiters(10);
    let pool = pool(&cluster.url(), config);
    let _heartbeat = Heartbeat::start(&pool, HeartbeatConfig::default()).unwrap();
    let _watch = SlotWatch::start(&pool, SlotWatchConfig::default().slots(["cdc"])).unwrap();
    let client = pool.get().await.unwrap();
    client.batch_execute("CREATE SEQUENCE runs").await.unwrap();
    client.discard();
    let fail_once =
        "DO $$ BEGIN IF nextval('runs') = 1 THEN RAISE serialization_failure; END IF; END $$";
    let retried =
        pool.transaction(async |tx| Ok::<_, mendpool::Error>(tx.batch_execute(fail_once).await?));
    retried.await.unwrap();
    let reads = pool.scope().after(pool.position().await.unwrap());
    reads.query("SELECT", &[]).await.unwrap();

    let exported = || {
        let names = scrape("operators").names(&[("pool", "operators")]);
        metric_names(&Vec::from_iter(names).join(" "))
    };
    eventually("all parts have published", || async {
        let last = [
            "size",
            "connections_closed_total",
            "slot_watch_up",
            "heartbeat_beats_total",
        ];
        let exported = exported();
        last.iter()
            .all(|name| exported.contains(&format!("mendpool_{name}")))
    })
    .await;
    let exported = exported();
    assert_eq!(metric_names(MANUAL), exported);
    assert!(metric_names(ALERTS).is_subset(&exported));
    let is_of_cdc = |name: &String| name.contains("_heartbeat_") || name.contains("_slot_");
    let of_the_pool = exported.into_iter().filter(|name| !is_of_cdc(name));
    assert_eq!(
        metric_names(DASHBOARD),
        of_the_pool.collect(),
        "every metric has a panel"
    );
}

#[tokio::test]
async fn the_demo_passes_promtool_and_fills_every_panel() {
    let (demo, target) = (demo().await, loopback());
    let prometheus = Prometheus::scraping(target).await;
    let start = now();
    let mut demo = Command::new(demo);
    // On a busy machine the demo's connections are idle only once its writers have stopped.
    let checks = async {
        let fetch = async || http_get(target, "/metrics").await.1;
        // Only after the crash does the page have every metric.
        eventually("the demo fails over", || async {
            let page = fetch().await;
            page.contains("_closed_total") && page.contains("mendpool_call_seconds")
        })
        .await;
        eventually("Prometheus has all three pools", || async {
            let pools = prometheus.ask("label/pool/values?match[]=", "mendpool_size");
            list(&pools.await).count() == 3
        })
        .await;
        let mut promtool = Command::new(testkit::program("promtool"));
        run(promtool.args(["check", "metrics"]), &fetch().await).await;
        every_panel_fills(&prometheus, start).await;
    };
    run_during(demo.args([&target.to_string(), "--stay"]), "", checks).await;
}

async fn every_panel_fills(prometheus: &Prometheus, start: u64) {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let mut variables = vec![("$__rate_interval".to_owned(), "5s".to_owned())];
    for variable in list(&dashboard["templating"]["list"]).filter(|v| v["type"] == "query") {
        let query = expand(&variable["query"], &variables);
        let arguments = query
            .strip_prefix("label_values(")
            .unwrap()
            .strip_suffix(')');
        let (series, label) = arguments.unwrap().rsplit_once(", ").unwrap();
        let path = format!("label/{label}/values?match[]=");
        let values = prometheus.ask(&path, series).await;
        let value = match label {
            // Only Prometheus Operator adds these.
            "namespace" | "exported_endpoint" => text(&variable["allValue"]),
            _ => values[0].as_str().expect(&query),
        };
        variables.push((format!("${}", text(&variable["name"])), value.to_owned()));
    }

    for target in list(&dashboard["panels"]).flat_map(|panel| list(&panel["targets"])) {
        let query = expand(&target["expr"], &variables);
        // The demo has neither replicas nor `max_waiters`.
        let is_unused = query.contains("_reads_total") || query.contains("_rejections_total");
        eventually(&format!("data for {query}"), || async {
            let range = format!("query_range?start={start}&end={}&step=1&query=", now());
            let data = prometheus.ask(&range, &query).await;
            let mut points = list(&data["result"]).flat_map(|series| list(&series["values"]));
            points.any(|point| point[1] != "NaN") || is_unused
        })
        .await;
    }
}

struct Prometheus {
    addr: SocketAddr,
    _daemon: Daemon,
}

impl Prometheus {
    /// Returns after its first attempt, which comes some seconds after its start.
    async fn scraping(target: SocketAddr) -> Self {
        let (addr, daemon) = (loopback(), Daemon::default());
        let job = format!(
            "job_name: demo, scrape_interval: 500ms, static_configs: [targets: ['{target}']]"
        );
        daemon.write("prometheus.yml", &format!("scrape_configs: [{{{job}}}]"));
        let listen = format!("--web.listen-address={addr}");
        let args = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &listen,
        ];
        let has_tried = async || {
            http_get(addr, "/api/v1/query?query=up")
                .await
                .1
                .contains("demo")
        };
        daemon.start("prometheus", &args, has_tried).await;
        Self {
            addr,
            _daemon: daemon,
        }
    }

    async fn ask(&self, path: &str, promql: &str) -> Value {
        let encoded = utf8_percent_encode(promql, NON_ALPHANUMERIC);
        let (status, body) = http_get(self.addr, &format!("/api/v1/{path}{encoded}")).await;
        assert_eq!(status, 200, "{promql}: {body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }
}

/// `cargo test` builds the examples, unless it is limited to some targets.
async fn demo() -> PathBuf {
    let this = std::env::current_exe().unwrap();
    let demo = this.ancestors().nth(2).unwrap().join("examples/demo");
    if !demo.exists() {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--example", "demo"]);
        cargo.args((!cfg!(debug_assertions)).then_some("--release"));
        assert!(cargo.status().await.unwrap().success());
    }
    demo
}

async fn run(command: &mut Command, input: &str) {
    run_during(command, input, async {}).await;
}

/// Keeps the command's input open until `work` is done.
async fn run_during(command: &mut Command, input: &str, work: impl Future<Output = ()>) {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command
        .kill_on_drop(true)
        .spawn()
        .expect("start the program");
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).await.unwrap();
    let work = async move {
        work.await;
        drop(stdin);
    };
    let succeeds = async {
        let output = timeout(Duration::from_secs(180), child.wait_with_output()).await;
        let output = output.expect("it ends").unwrap();
        let printed = [output.stdout, output.stderr].concat();
        assert!(
            output.status.success(),
            "{command:?}: {}",
            String::from_utf8_lossy(&printed)
        );
    };
    tokio::join!(work, succeeds);
}

/// A histogram's three series count as one name.
fn metric_names(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.starts_with("mendpool_"));
    let families = names.map(|name| match name.rsplit_once('_') {
        Some((family, "bucket" | "count" | "sum")) => family,
        _ => name,
    });
    families.map(str::to_owned).collect()
}

/// Fills in the variables, as Grafana would.
fn expand(query: &Value, variables: &[(String, String)]) -> String {
    let fill = |query: String, (name, value): &(String, String)| query.replace(name, value);
    variables.iter().fold(text(query).to_owned(), fill)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn loopback() -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], free_port()))
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}
