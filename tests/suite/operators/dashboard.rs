//! The dashboard's own queries, run by promtool on made-up series.

use serde_json::{Value, json};
use tokio::process::Command;

use super::{DASHBOARD, expand, list, metric_names, run, text};

/// As Prometheus Operator has them: three services, each with the default pool name.
const SERVICES: [&str; 3] = [
    r#"namespace="prod", job="shop", pool="default", endpoint="http", exported_endpoint="shop:5432""#,
    r#"namespace="prod", job="mail", pool="default", endpoint="http", exported_endpoint="mail:5432""#,
    r#"namespace="test", job="shop", pool="default", endpoint="http", exported_endpoint="test:5432""#,
];

/// Every query, with `chosen` for one variable and "All" for the others.
fn queries(chosen: Option<(&str, &str)>) -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let variables = list(&dashboard["templating"]["list"]).filter(|v| v["type"] == "query");
    let all = variables.map(|variable| (text(&variable["name"]), text(&variable["allValue"])));
    let values = chosen
        .into_iter()
        .chain(all)
        .chain([("__rate_interval", "4m")]);
    let values = Vec::from_iter(values.map(|(name, value)| (format!("${name}"), value.to_owned())));
    let targets = list(&dashboard["panels"]).flat_map(|panel| list(&panel["targets"]));
    targets
        .map(|target| expand(&target["expr"], &values))
        .collect()
}

fn query_of(metric: &str) -> String {
    let query = queries(None)
        .into_iter()
        .find(|query| query.contains(metric));
    query.expect(metric)
}

fn series(name: &str, labels: &str, values: &str) -> Value {
    json!({ "series": format!("{name}{{{labels}}}"), "values": values })
}

fn expect(expr: &str, minute: u32, value: u32) -> Value {
    json!({ "expr": expr, "eval_time": format!("{minute}m"), "exp_samples": [{ "value": value }] })
}

/// The series have a sample a minute.
async fn check(series: Vec<Value>, expectations: Vec<Value>) {
    let test =
        json!({ "interval": "1m", "input_series": series, "promql_expr_test": expectations });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({ "tests": [test] }).to_string()).unwrap();
    run(
        Command::new(testkit::program("promtool"))
            .args(["test", "rules"])
            .arg(file.path()),
        "",
    )
    .await;
}

#[tokio::test]
async fn every_query_keeps_services_apart_and_filters_under_prometheus_operator() {
    let mut input = Vec::new();
    for labels in SERVICES {
        for name in metric_names(DASHBOARD) {
            let bucket = format!("{name}_bucket");
            input.push(series(&name, labels, "1+1x10"));
            input.push(series(&format!("{name}_count"), labels, "1+1x10"));
            for le in ["1", "+Inf"] {
                input.push(series(
                    &bucket,
                    &format!(r#"{labels}, le="{le}""#),
                    "1+1x10",
                ));
            }
        }
    }
    let mut expectations = Vec::new();
    for (chosen, lines) in [
        (None, 3),
        (Some(("namespace", "prod")), 2),
        (Some(("job", "mail")), 1),
        (Some(("exported_endpoint", "shop:5432")), 1),
    ] {
        for query in queries(chosen) {
            expectations.push(expect(&format!("count(({query}) > 0)"), 10, lines));
        }
    }
    check(input, expectations).await;
}

#[tokio::test]
async fn a_first_event_is_drawn_but_missing_scrapes_draw_no_spike() {
    for metric in [
        "mendpool_connections_closed_total",
        "mendpool_retries_total",
    ] {
        let instance = |name, total, max_size| {
            let labels = format!(r#"{}, instance="{name}""#, SERVICES[0]);
            let counter = series(metric, &format!(r#"{labels}, reason="any""#), total);
            [counter, series("mendpool_max_size", &labels, max_size)]
        };
        let input = [
            instance("one_failed", "900x9 stale 900x30", "10x9 stale 10x30"),
            instance(
                "many_failed",
                "900x4 stale _x10 900x25",
                "10x4 stale _x10 10x25",
            ),
            instance("first_event", "_x30 3x10", "10x40"),
        ];
        let drawn = format!("sum({}) or vector(0)", query_of(metric));
        let expected = |minute| if (30..34).contains(&minute) { 3 } else { 0 };
        let expectations = (0..40).map(|minute| expect(&drawn, minute, expected(minute)));
        check(input.concat(), expectations.collect()).await;
    }
}

#[tokio::test]
async fn empty_instances_do_not_pull_the_averages_down() {
    for (mean, count) in [
        ("mendpool_connection_avg_age_seconds", "mendpool_size"),
        ("mendpool_connection_avg_idle_seconds", "mendpool_available"),
    ] {
        let instance = |name, seconds, connections| {
            let labels = format!(r#"{}, instance="{name}""#, SERVICES[0]);
            [
                series(mean, &labels, seconds),
                series(count, &labels, connections),
            ]
        };
        let input = [
            instance("a", "100", "3"),
            instance("b", "20", "1"),
            instance("empty", "0", "0"),
        ];
        check(
            input.concat(),
            vec![expect(&format!("sum({})", query_of(mean)), 0, 80)],
        )
        .await;
    }
}
