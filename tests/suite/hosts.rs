//! Choosing among hosts and server roles.

mod questions;

use std::time::Duration;

use mendpool::{ErrorKind, PgPool};
use testkit::{Mode, Proxy, eventually};

use crate::process::Process;
use crate::support::{cluster, config, on_standby, pool};

fn url(first: u16, second: u16, options: &str) -> String {
    format!("host=127.0.0.1,127.0.0.1 port={first},{second} user=postgres {options}")
}

#[tokio::test]
async fn every_target_finds_its_server() {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let (p, s) = (primary.port(), standby.port());
    for (target, first, second, expected) in [
        ("any", s, p, true),
        ("read-write", s, p, false),
        ("primary", s, p, false),
        ("read-only", p, s, true),
        ("standby", p, s, true),
        ("prefer-standby", p, s, true),
        ("prefer-standby", p, p, false),
    ] {
        // One listed twice, so that a slow first host cannot lose the race for `any`.
        let second = if target == "any" { first } else { second };
        let url = url(first, second, &format!("target_session_attrs={target}"));
        assert_eq!(
            on_standby(&pool(&url, config("targets"))).await,
            expected,
            "{target}"
        );
    }
}

#[tokio::test]
async fn a_silent_first_host_is_passed_over() {
    let cluster = cluster().await;
    let silent = Proxy::start(cluster.addr()).await;
    silent.on_connect(Mode::Hold);
    let pool = pool(
        &url(silent.port(), cluster.port(), ""),
        config("silent_host"),
    );
    pool.get().await.unwrap();
    assert_eq!(pool.status().connect_errors, 0);
}

#[tokio::test]
async fn a_failure_names_each_host_and_does_not_last() {
    let cluster = cluster().await;
    let (a, b) = tokio::join!(Proxy::start(cluster.addr()), Proxy::start(cluster.addr()));
    a.on_connect(Mode::Refuse);
    b.on_connect(Mode::Reject {
        code: "57P03",
        message: "starting up",
    });
    let pool = pool(
        &url(a.port(), b.port(), ""),
        config("each_host").acquire_timeout(Duration::from_secs(3)),
    );
    let error = pool.get().await.map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(std::error::Error::source(&error).is_some());
    assert!(
        ["refused", "starting up"]
            .iter()
            .all(|cause| error.to_string().contains(cause)),
        "{error}"
    );
    a.on_connect(Mode::Forward);
    eventually("the pool works", || async { pool.get().await.is_ok() }).await;
}

#[tokio::test]
async fn the_last_good_host_is_kept_unless_the_load_is_to_be_balanced() {
    let cluster = cluster().await;
    let (a, b) = tokio::join!(Proxy::start(cluster.addr()), Proxy::start(cluster.addr()));
    let dial = async |pool: &PgPool| pool.get().await.unwrap().discard();

    let in_order = pool(&url(a.port(), b.port(), ""), config("in_order"));
    a.on_connect(Mode::Refuse);
    dial(&in_order).await;
    b.on_connect(Mode::Reject {
        code: "57P03",
        message: "starting up",
    });
    a.on_connect(Mode::Forward);
    let before = b.attempts();
    dial(&in_order).await;
    assert_eq!(b.attempts(), before + 1, "the second host came first");

    b.on_connect(Mode::Forward);
    let balanced = url(a.port(), b.port(), "load_balance_hosts=random");
    let (balanced, before) = (
        pool(&balanced, config("balanced")),
        (a.attempts(), b.attempts()),
    );
    for _ in 0..40 {
        dial(&balanced).await;
    }
    assert!(a.attempts() >= before.0 + 3 && b.attempts() >= before.1 + 3);
}

#[tokio::test]
#[ignore = "needs root: a mount namespace with its own /etc/hosts"]
async fn names_are_resolved_at_every_dial() {
    if let Some(port) = Process::argument() {
        let pool = pool(
            &format!("host=db.test port={port} user=postgres"),
            config("names"),
        );
        for (address, listens) in [
            ("127.0.0.1", true),
            ("127.0.0.2", false),
            ("127.0.0.1", true),
        ] {
            std::fs::write("/etc/hosts", format!("{address} db.test\n")).unwrap();
            pool.reset();
            let client = pool.get_timeout(Duration::from_secs(if listens { 45 } else { 1 }));
            assert_eq!(client.await.is_ok(), listens);
        }
        return;
    }
    let cluster = cluster().await;
    let hosts = cluster.socket_dir().join("hosts");
    std::fs::write(&hosts, "").unwrap();
    let bind = r#"mount --bind "$0" /etc/hosts && exec "$@""#;
    let wrapper = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        bind,
        hosts.to_str().unwrap(),
    ];
    let test = "hosts::names_are_resolved_at_every_dial";
    let app = Process::start_under(&wrapper, test, &cluster.port().to_string());
    app.assert_passes().await;
}

#[tokio::test]
async fn a_missing_feature_on_a_replica_is_no_reason_to_move() {
    let primary = cluster().await;
    let replica = primary.standby().await;
    let to_primary = Proxy::start(primary.addr()).await;
    to_primary.on_connect(Mode::Refuse);
    let pool = pool(
        &url(replica.port(), to_primary.port(), ""),
        config("missing_feature"),
    );
    assert!(on_standby(&pool).await);
    to_primary.on_connect(Mode::Forward);
    let error = pool
        .query("SELECT * FROM otherdb.public.t", &[])
        .await
        .unwrap_err();
    assert_eq!(error.code().unwrap().code(), "0A000");
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!((on_standby(&pool).await, pool.status().resets), (true, 0));

    // The same code, for a write.
    pool.execute("BEGIN READ WRITE", &[]).await.unwrap_err();
    eventually("the pool moves", || async { !on_standby(&pool).await }).await;
}
