//! A listener on a healthy server.

mod faults;

use std::task::Poll;
use std::time::Duration;

use futures_util::StreamExt;
use mendpool::postgres::{ListenEvent, Listener};
use mendpool::{ErrorKind, Outcome};
use testkit::{Cluster, Level, Logs, Proxy, eventually};
use tokio::time::{sleep, timeout};

use crate::support::{config, ends, pool, told, within_polls};

pub const GAP: &str = "a gap";

pub async fn notify(cluster: &Cluster, channel: &str, payload: &str) {
    let client = cluster.client().await;
    let sent = client
        .execute("SELECT pg_notify($1, $2)", &[&channel, &payload])
        .await;
    sent.unwrap();
}

/// `channel: payload`, or [`GAP`].
pub async fn next(listener: &mut Listener) -> String {
    match ends(listener.recv()).await.unwrap() {
        ListenEvent::Notification(got) => format!("{}: {}", got.channel(), got.payload()),
        _ => GAP.to_owned(),
    }
}

/// Sends a notification and expects it next, so it also fails if any other event was queued.
pub async fn assert_hears(listener: &mut Listener, cluster: &Cluster, channel: &str) {
    notify(cluster, channel, "now").await;
    assert_eq!(next(listener).await, format!("{channel}: now"));
}

#[tokio::test]
async fn it_is_listening_on_return_and_channels_come_and_go() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    // With this latency, a `listen` that did not wait for its reply would miss the notification.
    address.latency(Duration::from_millis(50));
    let pool = pool(&address.url(), config("channels"));
    let mut listener = pool.listen(["a", "b", "a"]).await.unwrap();
    assert_hears(&mut listener, &cluster, "a").await;

    listener.listen(["c"]).await.unwrap();
    assert_hears(&mut listener, &cluster, "c").await;
    listener.unlisten(["a", "never"]).await.unwrap();
    for after_cut in [false, true] {
        if after_cut {
            address.cut();
            assert_eq!(next(&mut listener).await, GAP);
        }
        notify(&cluster, "a", "unheard").await;
        assert_hears(&mut listener, &cluster, "b").await;
        assert_hears(&mut listener, &cluster, "c").await;
    }
}

#[tokio::test]
async fn any_name_stays_a_name() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("channel_names"));
    let longest = "é".repeat(31) + "x";
    let names = [
        "Jobs",
        "*",
        " a.b ",
        "\"quoted\"",
        "x\"; NOTIFY \"Jobs\"; --",
        "back\\slash'",
        "new\nline /*",
        &longest,
    ];
    let mut listener = pool.listen(names).await.unwrap();
    notify(&cluster, "jobs", "unheard").await;
    for name in names {
        assert_hears(&mut listener, &cluster, name).await;
    }
    listener.unlisten(["*"]).await.unwrap();
    assert_hears(&mut listener, &cluster, "Jobs").await;

    for name in [&"é".repeat(32), "", "a\0b"] {
        let error = pool.listen([name]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("63 bytes"), "{error}");
        let added = listener.listen(["fine", name]).await;
        assert_eq!(told(added).0, ErrorKind::Config);
    }
    notify(&cluster, "fine", "unheard").await;
    assert_hears(&mut listener, &cluster, "Jobs").await;
}

#[tokio::test]
async fn a_name_that_the_server_refuses_leaves_the_other_channels_alone() {
    let cluster = Cluster::builder().with_templates().start().await;
    let create = "CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0";
    cluster.sql(create).await;
    let address = Proxy::start(cluster.addr()).await;
    let url = format!("postgres://postgres@{}/latin", address.addr());
    let pool = pool(&url, config("refused_name"));
    let refused = (ErrorKind::Statement, Outcome::NotApplied);
    assert_eq!(told(ends(pool.listen(["日本"])).await), refused);

    let mut listener = pool.listen(["café"]).await.unwrap();
    assert_eq!(told(listener.listen(["日本"]).await), refused);
    pool.execute("NOTIFY café, 'one'", &[]).await.unwrap();
    assert_eq!(next(&mut listener).await, "café: one");
    address.cut();
    assert_eq!(next(&mut listener).await, GAP);
}

#[tokio::test]
async fn a_cancelled_recv_loses_nothing() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("cancelled_recv"));
    let mut listener = pool.listen(["n"]).await.unwrap();
    let send = async {
        for n in 0..300 {
            let sql = format!("NOTIFY n, '{n}'");
            pool.get().await.unwrap().batch_execute(&sql).await.unwrap();
        }
    };
    let receive = async {
        let (mut numbers, mut cancelled) = (Vec::new(), 0);
        while numbers.len() < 300 {
            match within_polls(1, listener.recv()).await {
                Poll::Ready(Ok(ListenEvent::Notification(got))) => {
                    numbers.push(got.payload().parse::<i32>().unwrap());
                }
                Poll::Ready(other) => panic!("{other:?}"),
                Poll::Pending => cancelled += 1,
            }
            tokio::task::yield_now().await;
        }
        assert!(cancelled > 0);
        numbers
    };
    let ((), numbers) = ends(async { tokio::join!(send, receive) }).await;
    assert_eq!(numbers, Vec::from_iter(0..300));
}

#[tokio::test]
async fn the_stream_gives_what_has_arrived_and_ends_with_the_pool() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("listener_stream"));
    let listener = pool.listen(["a"]).await.unwrap();
    notify(&cluster, "a", "one").await;
    // The reply to this follows the notification, so by then that has arrived.
    listener.listen(["b"]).await.unwrap();
    pool.close().await;
    assert_eq!(told(listener.listen(["c"]).await).0, ErrorKind::Closed);

    let items: Vec<_> = ends(tokio::spawn(listener.collect())).await.unwrap();
    let [Ok(ListenEvent::Notification(got)), Err(error)] = &items[..] else {
        panic!("{items:?}");
    };
    assert_eq!((got.payload(), error.kind()), ("one", ErrorKind::Closed));
}

#[tokio::test]
async fn it_reads_on_while_the_app_does_not_and_drops_past_its_limit() {
    let cluster = Cluster::start().await;
    let logs = Logs::of("flooded");
    let pool = pool(&cluster.url(), config("flooded"));
    let mut listener = pool.listen(["flood"]).await.unwrap();
    let client = cluster.client().await;
    let send = async |numbers: std::ops::Range<i32>| {
        let sql = "SELECT pg_notify('flood', rpad(n::text, 7000)) FROM generate_series($1::int, $2 - 1) n";
        let sent = client.execute(sql, &[&numbers.start, &numbers.end]).await;
        sent.unwrap();
    };
    let number = |event: String| event["flood:".len()..].trim().parse::<i32>().unwrap();

    // 21 MB are within the buffer's limit. The second round shows that reading frees the space.
    for _ in 0..2 {
        send(0..3000).await;
        listener.listen(["flood"]).await.unwrap();
        for n in 0..3000 {
            assert_eq!(number(next(&mut listener).await), n);
        }
    }
    assert_eq!(logs.at(Level::WARN), [""; 0]);

    send(0..7000).await;
    eventually("the server's queue is empty", || {
        cluster.value("SELECT pg_notification_queue_usage() < 0.00001")
    })
    .await;
    listener.listen(["flood"]).await.unwrap();
    assert_eq!(next(&mut listener).await, GAP);
    let first = number(next(&mut listener).await);
    assert!((4000..5000).contains(&first), "{first}");
    for n in first + 1..7000 {
        assert_eq!(number(next(&mut listener).await), n);
    }
    assert_eq!(logs.at(Level::WARN).len(), 1);
}

#[tokio::test]
async fn a_healthy_listener_gets_no_gap_from_age_or_from_a_reset() {
    let cluster = Cluster::start().await;
    let logs = [Logs::of("no_gap"), Logs::of("no_gap/listener")];
    let short = Duration::from_millis(100);
    let config = config("no_gap").max_age(short).idle_timeout(short);
    let pool = pool(&cluster.url(), config.warn_held_after(short));
    let mut listener = pool.listen(["a"]).await.unwrap();
    for _ in 0..3 {
        pool.reset();
        sleep(Duration::from_secs(2)).await;
    }
    assert_hears(&mut listener, &cluster, "a").await;
    assert!(timeout(short, listener.recv()).await.is_err());
    for logs in logs {
        assert_eq!(logs.at(Level::WARN), [""; 0]);
    }
}

#[tokio::test]
async fn after_a_reset_one_login_serves_all_listeners() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let pool = pool(&address.url(), config("many_listeners"));
    let mut listeners = Vec::new();
    for _ in 0..60 {
        listeners.push(pool.listen(["a"]).await.unwrap());
    }
    let before = address.attempts();
    pool.reset();
    eventually("it has looked", || async { address.attempts() > before }).await;
    notify(&cluster, "a", "now").await;
    for listener in &mut listeners {
        assert_eq!(next(listener).await, "a: now");
    }
    // The pool's own look for a promotion may come at the same time.
    let logins = address.attempts() - before;
    assert!(logins <= 3, "{logins}");
}

#[tokio::test]
async fn a_reader_on_the_same_thread_keeps_up_with_a_flood() {
    const COUNT: usize = 500_000;
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("flood"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    let flood = format!("SELECT count(pg_notify('a', n::text)) FROM generate_series(1, {COUNT}) n");
    let read = async {
        for n in 1..=COUNT {
            match listener.recv().await.unwrap() {
                ListenEvent::Notification(got) => assert_eq!(got.payload().parse(), Ok(n)),
                gap => panic!("{gap:?} in place of {n}"),
            }
        }
    };
    ends(async { tokio::join!(cluster.sql(&flood), read) }).await;
}

#[tokio::test]
async fn a_login_that_may_only_read_can_listen() {
    let cluster = Cluster::start().await;
    let role = "CREATE USER reader; ALTER USER reader SET default_transaction_read_only = on";
    cluster.sql(role).await;
    let url = format!("postgres://reader@{}/postgres", cluster.addr());
    let pool = pool(&url, config("reader"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    pool.reset();
    sleep(Duration::from_secs(1)).await;
    listener.listen(["b"]).await.unwrap();
    assert_hears(&mut listener, &cluster, "a").await;
}
