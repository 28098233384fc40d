//! Overload, `max_waiters` and `wait_until_ready`, on a real server.

use std::time::Duration;

use futures_util::future::join_all;
use mendpool::{Error, ErrorKind, Outcome, Pool, Postgres};
use testkit::eventually;
use tokio::time::sleep;

use crate::route::Route;
use crate::support::{INSERT, cluster, config, ends, pool, told};

#[tokio::test]
async fn a_settling_is_not_turned_away() {
    let route = Route::direct("settles_past_max_waiters").await;
    let pool = pool(&route.link.url(), route.config().max_size(2).max_waiters(0));
    let held = pool.get().await.unwrap();
    let db = pool.scope().exactly_once();
    let write = db.transaction(async |tx| {
        // The settling then finds no slot that is not borrowed.
        pool.resize(1)?;
        route.link.drop_reply_to(b"; COMMIT AND CHAIN");
        tx.execute(INSERT, &[&1_i64]).await
    });
    let rival = async {
        eventually("the settling waits", || async {
            pool.status().waiting == 1
        })
        .await;
        assert_eq!(
            told(pool.get().await),
            (ErrorKind::Busy, Outcome::NotApplied)
        );
        drop(held);
    };
    let (written, ()) = ends(async { tokio::join!(write, rival) }).await;
    assert_eq!(pool.status().acquire_rejections, 1);
    assert_eq!(written.unwrap(), 1);
    assert_eq!(route.numbers().await, [1]);
    assert_eq!(route.settlings(), [1, 0, 0]);
}

#[tokio::test]
async fn in_overload_a_call_is_stored_or_told_that_the_pool_is_busy() {
    const SLOW: &str = "INSERT INTO numbers SELECT $1::int8 FROM pg_sleep(0.2)";
    let route = Route::direct("overloaded").await;
    let db = route.pool(4).scope().timeout(Duration::from_secs(2));
    let write = async |n: i64| {
        sleep(Duration::from_millis(10) * n as u32).await;
        let written = db.execute(SLOW, &[&n]).await;
        (n, written.map_err(|error| (error.kind(), error.outcome())))
    };
    let mut calls = ends(join_all((0..600).map(write))).await;
    let stored = route.numbers().await;
    // A stall of the machine can still leave a few in doubt.
    calls.retain(|(_, told)| *told != Err((ErrorKind::TimedOut, Outcome::Unknown)));
    assert!(calls.len() > 570, "{} ended unknown", 600 - calls.len());
    for (n, told) in &calls {
        assert_eq!(told.is_ok(), stored.contains(n), "{n}: {told:?}");
    }
    let busy = Err((ErrorKind::Busy, Outcome::NotApplied));
    assert!(calls.iter().filter(|(_, told)| *told == busy).count() > 300);
}

#[tokio::test]
async fn a_connection_that_is_being_cleaned_turns_nobody_away() {
    let cluster = cluster().await;
    let postgres = Postgres::new(&cluster.url()).unwrap().clean_on_return(true);
    let config = config("no_waiters").max_size(1).max_waiters(0);
    let pool = Pool::with_backend(postgres, config).unwrap();
    for n in 0..20_i64 {
        pool.execute(INSERT, &[&n]).await.unwrap();
    }
}

#[tokio::test]
async fn a_ready_pool_has_its_connections_and_a_wrong_database_fails_at_once() {
    let cluster = cluster().await;
    let ready = pool(&cluster.url(), config("ready").min_idle(8));
    let waited =
        tokio::spawn(async move { ready.wait_until_ready().await.map(|()| ready.status()) });
    assert_eq!(waited.await.unwrap().unwrap().size, 8);

    let wrong = pool(&format!("{}_missing", cluster.url()), config("never_ready"));
    assert_eq!(
        told(wrong.wait_until_ready().await).0,
        ErrorKind::LoginRefused
    );
}

#[test]
fn an_app_can_make_an_error_of_each_kind() {
    use ErrorKind::*;
    for kind in [Config, Busy, Unreachable, LoginRefused, Closed, TimedOut] {
        assert_eq!(told(Err::<(), _>(kind.into())), (kind, Outcome::NotApplied));
    }
    for kind in [Statement, OutcomeUnknown] {
        assert_eq!(told(Err::<(), _>(kind.into())), (kind, Outcome::Unknown));
    }
    let applied = Error::from(Statement).with_outcome(Outcome::Applied);
    assert_eq!(applied.outcome(), Outcome::Applied);
}
