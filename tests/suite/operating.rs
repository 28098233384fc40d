//! Closing, resizing, finding a leak, and readiness.

mod overload;

use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use mendpool::{Error, ErrorKind, PgPool, Pool, Postgres};
use testkit::{Cluster, Level, Logs, Mode, Proxy, eventually};

use crate::sessions::{SLEEP, sleeps};
use crate::support::{INSERT, Writers, borrow, cluster, config, count_numbers, pool, warm};

const NEVER: Duration = Duration::from_secs(3600);
const MOMENT: Duration = Duration::from_millis(50);

#[tokio::test]
async fn close_wakes_waiters_and_lets_borrowers_finish() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(
        &proxy.url(),
        config("close").max_size(2).close_timeout(NEVER),
    );
    let mut held = borrow(&pool, 2).await;
    let waiters = join_all((0..5).map(|_| pool.get()));
    let (refusals, [closing]) = tokio::join!(waiters, async {
        eventually("callers wait", || async { pool.status().waiting == 5 }).await;
        let clone = pool.clone();
        [tokio::spawn(async move { clone.close().await })]
    });
    for refusal in refusals.into_iter().chain([pool.get().await]) {
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Closed);
    }
    assert!(pool.is_closed() && !pool.is_ready());

    while let Some(client) = held.pop() {
        client.execute(INSERT, &[&1_i64]).await.unwrap();
        assert!(!closing.is_finished());
    }
    eventually("close returns", || async { closing.is_finished() }).await;
    cluster.wait_for_backends(0).await;
    eventually("both said goodbye", || async { proxy.terminates() == 2 }).await;
    assert_eq!(count_numbers(&cluster).await, 2);
    pool.close().await;
}

#[tokio::test]
async fn at_its_deadline_close_cuts_the_borrowers_and_leaves_no_backend() {
    let cluster = cluster().await;
    let logs = Logs::of("close_late");
    let pool = pool(&cluster.url(), config("close_late").close_timeout(MOMENT));
    warm(&pool, 4).await;
    let [idle, in_transaction, running] = borrow(&pool, 3).await.try_into().unwrap();
    in_transaction
        .batch_execute("BEGIN; INSERT INTO numbers VALUES (1)")
        .await
        .unwrap();
    let (slept, ()) = tokio::join!(running.batch_execute(SLEEP), async {
        sleeps(&cluster, 1).await;
        pool.close().await;
    });
    slept.unwrap_err();
    cluster.wait_for_backends(0).await;
    idle.batch_execute("SELECT 1").await.unwrap_err();
    in_transaction.batch_execute("COMMIT").await.unwrap_err();
    assert_eq!(count_numbers(&cluster).await, 0);
    assert!(
        logs.at(Level::WARN).concat().contains("borrowed=3"),
        "{:?}",
        logs.all()
    );
}

#[tokio::test]
async fn close_ends_a_dial_and_does_not_hang_on_a_silent_server() {
    let cluster = Cluster::start().await;
    let hooked = Postgres::new(&cluster.url())
        .unwrap()
        .on_connect(|client| Box::pin(async { Ok(client.batch_execute(SLEEP).await?) }));
    let settings = config("close_dialing")
        .connect_timeout(NEVER)
        .close_timeout(NEVER);
    let dialing = Pool::with_backend(hooked, settings).unwrap();
    let (waiter, ()) = tokio::join!(dialing.get(), async {
        sleeps(&cluster, 1).await;
        dialing.close().await;
    });
    assert_eq!(waiter.unwrap_err().kind(), ErrorKind::Closed);
    cluster.wait_for_backends(0).await;

    let proxy = Proxy::start(cluster.addr()).await;
    let settings = config("close_silent")
        .close_timeout(MOMENT)
        .check_after_silence(NEVER);
    let pool = pool(&proxy.url(), settings.connect_timeout(NEVER));
    warm(&pool, 2).await;
    let client = pool.get().await.unwrap();
    proxy.black_hole();
    proxy.on_connect(Mode::Hold);
    let both = async { tokio::join!(client.batch_execute("SELECT 1"), pool.close()) };
    let (answer, ()) = tokio::time::timeout(Duration::from_secs(60), both)
        .await
        .unwrap();
    answer.unwrap_err();
    eventually("every socket is closed", || async { proxy.open() == 0 }).await;
}

/// The pool lends `size` connections and not one more, and the server sees just those.
async fn assert_holds_exactly(cluster: &Cluster, pool: &PgPool, size: usize) {
    let _held = borrow(pool, size).await;
    let error = pool.get_timeout(MOMENT).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert_eq!((pool.status().size, pool.status().max_size), (size, size));
    cluster.wait_for_backends(size).await;
}

#[tokio::test]
async fn resize_is_exact_in_both_directions() {
    let cluster = cluster().await;
    let pool = pool(&cluster.url(), config("resize"));
    // The first shrinks a pool that has not been filled.
    for size in [2, 6, 3, 1, 4] {
        pool.resize(size).unwrap();
        assert_holds_exactly(&cluster, &pool, size).await;
    }

    let mut held = borrow(&pool, 4).await;
    let (fifth, ()) = tokio::join!(pool.get(), async {
        eventually("a caller waits", || async { pool.status().waiting == 1 }).await;
        pool.resize(5).unwrap();
    });
    held.push(fifth.unwrap());
    pool.resize(2).unwrap();
    while let Some(client) = held.pop() {
        client.batch_execute("SELECT 1").await.unwrap();
        drop(client);
        cluster.wait_for_backends(held.len().max(2)).await;
    }

    let writers = Writers::start(&pool).await;
    for size in [8, 1, 3] {
        pool.resize(size).unwrap();
        writers.progress().await;
    }
    let errors = writers.finish().await.errors;
    assert!(errors.is_empty(), "{errors:#?}");
    assert_eq!(pool.resize(0).unwrap_err().kind(), ErrorKind::Config);
    assert_holds_exactly(&cluster, &pool, 3).await;
}

#[tokio::test]
async fn a_connection_held_too_long_is_reported_once_with_its_call_site() {
    let cluster = Cluster::start().await;
    let (logs, unwatched_logs) = (Logs::of("held"), Logs::of("held_unwatched"));
    let unwatched = pool(
        &cluster.url(),
        config("held_unwatched").reap_interval(MOMENT),
    );
    let _unreported = unwatched.get().await.unwrap();
    let settings = config("held").warn_held_after(MOMENT).reap_interval(MOMENT);
    let pool = pool(&cluster.url(), settings);

    let first_line = line!() + 1;
    let got = pool.get();
    let timed = pool.get_timeout(NEVER);
    let statement = pool.execute(SLEEP, &[]);
    let run = pool.run("sleep", async |client| client.batch_execute(SLEEP).await);
    let transaction = pool.transaction(async |_| pending::<Result<(), Error>>().await);
    let sites = (first_line..line!()).map(|line| format!("caller={}:{line}:", file!()));
    let sites: Vec<_> = sites.collect();
    let reports = |site: &String| logs.at(Level::WARN).concat().matches(site).count();
    tokio::select! {
        _ = async { tokio::join!(got, timed, statement, run, transaction) } => unreachable!(),
        () = async {
            eventually("each is named", || async { sites.iter().all(|site| reports(site) > 0) }).await;
            // One more report, by which time a second of the others would have come.
            let _later = pool.get().await.unwrap();
            eventually("a sixth", || async { logs.at(Level::WARN).len() >= 6 }).await;
        } => {}
    }
    assert!(
        sites.iter().all(|site| reports(site) == 1),
        "{:?}",
        logs.all()
    );
    assert_eq!(unwatched_logs.at(Level::WARN), [""; 0]);
}

#[tokio::test]
async fn readiness_follows_the_dials_and_never_causes_one() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let settings = config("ready").idle_timeout(MOMENT).reap_interval(MOMENT);
    let pool = pool(&proxy.url(), settings);
    assert!(pool.is_ready());
    pool.execute("SELECT 1", &[]).await.unwrap();
    eventually("the pool lets go, however often it is asked", || async {
        assert!(pool.is_ready());
        proxy.open() == 0
    })
    .await;

    proxy.on_connect(Mode::CloseMidHandshake);
    for _ in 0..10 {
        assert!(pool.is_ready() && pool.status().up);
        tokio::time::sleep(MOMENT).await;
    }
    assert_eq!(proxy.attempts(), 1);

    let (client, ()) = tokio::join!(pool.get(), async {
        eventually("the pool is not ready", || async { !pool.is_ready() }).await;
        proxy.on_connect(Mode::Forward);
    });
    client.unwrap();
    assert!(pool.is_ready());
}
