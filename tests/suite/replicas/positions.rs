//! A position's text, made-up positions, and servers that have none to give.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use mendpool::postgres::Position;
use mendpool::{Error, ErrorKind, Outcome};
use testkit::{Mode, Proxy};

use super::{Pair, READ, pause_replay, read, until_a_replica_serves};
use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, cluster, config, drop_at, ends, pool, told};

on_both_routes![
    a_made_up_position_is_read_from_the_primary,
    a_server_that_withholds_its_lsn_says_so,
    the_later_of_two_positions_holds,
];

const STORED: &str = include_str!("../../fixtures/position-1.txt");

#[test]
fn format_1_is_read_as_people_keep_it() {
    let clean = STORED.trim();
    let position: Position = clean.parse().unwrap();
    assert_eq!(position.to_string(), clean);
    for text in [STORED, &format!(" \"{clean}\"\r\n"), &clean.to_uppercase()] {
        assert_eq!(text.parse::<Position>().unwrap(), position, "{text:?}");
    }
    let largest = "1.ffffffffffffffff.ffffffff.ffffffffffffffff";
    assert_eq!(largest.parse::<Position>().unwrap().to_string(), largest);
}

#[test]
fn bad_text_is_refused_with_the_cause() {
    let clean = STORED.trim();
    for (text, cause) in [
        (" ", "empty"),
        ("0/4000028", "four parts"),
        (&format!("{clean}.0"), "four parts"),
        (&".".repeat(1 << 20), "four parts"),
        (&format!("2{}", &clean[1..]), "later release"),
        (&format!("{clean}0"), "digits"),
        (&clean.replace(".00", ".+0"), "digits"),
        (&clean.replace("28", "é"), "digits"),
    ] {
        let error = text.parse::<Position>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(cause), "{error}");
    }
    for length in 0..clean.len() {
        assert!(clean[..length].parse::<Position>().is_err(), "{length}");
    }
}

#[tokio::test]
async fn format_1_holds_the_cluster_the_timeline_and_the_lsn() {
    const AS_TEXT: &str = "SELECT concat_ws('.', 1, lpad(to_hex(system_identifier), 16, '0'), \
        '00000001', lpad(to_hex((pg_current_wal_flush_lsn() - '0/0')::int8), 16, '0')) \
        FROM pg_control_system()";
    let cluster = cluster().await;
    let before: String = cluster.value(AS_TEXT).await;
    let position = pool(&cluster.url(), config("format")).position().await;
    let text = position.unwrap().to_string();
    assert!((before..=cluster.value(AS_TEXT).await).contains(&text));
}

#[test]
fn outside_a_runtime_a_read_is_an_error() {
    let pool = pool("postgres://app@127.0.0.1:1/app", config("no_runtime"));
    let scope = pool.scope().replicas(&pool).max_lag(Duration::ZERO);
    let result = scope.query(READ, &[]).now_or_never().unwrap();
    assert_eq!(told(result).0, ErrorKind::Config);
}

fn altered(real: Position, part: usize, digits: &str) -> Position {
    let text = real.to_string();
    let mut parts: Vec<_> = text.split('.').collect();
    parts[part] = digits;
    parts.join(".").parse().unwrap()
}

#[tokio::test]
async fn the_search_for_a_made_up_timeline_holds_no_connection() {
    let cluster = cluster().await;
    let silent = Proxy::start(cluster.addr()).await;
    silent.on_connect(Mode::Hold);
    let hosts = format!("{},{}", cluster.addr(), silent.addr());
    let patient = config("searching").check_timeout(Duration::from_secs(600));
    let pool = pool(&format!("postgres://postgres@{hosts}"), patient.max_size(1));
    let made_up = altered(pool.position().await.unwrap(), 2, "00000009");
    let db = pool.scope().after(made_up);
    let result = (db.clone().timeout(Duration::from_secs(1)).query(READ, &[])).await;
    assert_eq!(told(result).0, ErrorKind::TimedOut);
    drop_at(read(&db), async {
        for n in 0..3_i64 {
            ends(pool.execute(INSERT, &[&n])).await.unwrap();
        }
    })
    .await;
}

async fn a_made_up_position_is_read_from_the_primary(route: &Route) {
    let pair = Pair::on(route).await;
    let real = pair.write().await;
    until_a_replica_serves(&pair.reads().after(real), 1).await;
    let with = |part, digits: String| altered(real, part, &digits);
    let (dials, began) = (route.link.attempts(), Instant::now());
    for n in 2..22_u64 {
        for made_up in [
            with(1, format!("{n:016x}")),
            with(2, format!("{n:08x}")),
            with(3, format!("{:016x}", u64::MAX - n)),
        ] {
            assert_eq!(read(&pair.reads().after(made_up)).await, (1, false));
        }
    }
    let status = pair.primary.status();
    let searches = (route.link.attempts() - dials) as u64;
    assert!(searches <= began.elapsed().as_secs() + status.opened);
    assert_eq!((status.resets, status.retries), (0, 0));
    assert_eq!(pair.counted("primary", "position_missing"), 60);
    until_a_replica_serves(&pair.reads().after(real), 1).await;
}

async fn a_server_that_withholds_its_lsn_says_so(route: &Route) {
    let pair = Pair::on(route).await;
    let position = pair.write().await;
    let said = |error: Error| (error.kind(), error.outcome(), error.to_string());
    let (kind, outcome, message) = said(pair.replicas.position().await.unwrap_err());
    assert_eq!((kind, outcome), (ErrorKind::Statement, Outcome::NotApplied));
    assert!(message.contains("standby"), "{message}");

    let revoke = "REVOKE ALL ON FUNCTION pg_current_wal_lsn FROM PUBLIC";
    route.cluster.sql(revoke).await;
    pair.catch_up().await;
    let (kind, outcome, message) = said(pair.primary.position().await.unwrap_err());
    assert_eq!((kind, outcome), (ErrorKind::Statement, Outcome::NotApplied));
    assert!(message.contains("withholds its LSN: "), "{message}");

    for _ in 0..10 {
        assert_eq!(read(&pair.reads().after(position)).await, (1, false));
        let recent = pair.reads().max_lag(Duration::from_secs(1));
        assert_eq!(read(&recent).await, (1, false));
    }
    for server in [&route.cluster, &pair.standby] {
        let refusals = server.log().matches("permission denied").count();
        assert!(refusals < 10, "{refusals}");
    }
    assert!(pair.counted("primary", "lag_unknown") > 0);
    until_a_replica_serves(&pair.reads(), 1).await;

    // A standby that hides its position must not serve the read, even when it is the scope's main
    // pool.
    let stranded = pair.replicas.scope().after(position);
    let error = stranded.query(READ, &[]).await.unwrap_err();
    assert!(error.to_string().contains("withholds"), "{error}");
}

async fn the_later_of_two_positions_holds(route: &Route) {
    let pair = Pair::on(route).await;
    let first = pair.write().await;
    until_a_replica_serves(&pair.reads().after(first), 1).await;
    pause_replay(&pair.standby).await;
    let second = pair.write().await;
    let lax = pair.reads().max_lag(Duration::MAX);
    for db in [
        pair.reads().after(first).after(second),
        pair.reads().after(second).after(first),
        lax.after(second),
        pair.primary.scope().after(second),
    ] {
        assert_eq!(read(&db).await, (2, false));
    }
    assert_eq!(pair.counted("primary", "no_replicas"), 1);
}
