//! Every notification arrives, or a gap does.

use std::collections::BTreeSet;
use std::time::Duration;

use mendpool::postgres::{ListenEvent, Listener};
use mendpool::{ErrorKind, Outcome};
use testkit::{Cluster, Mode, Proxy, Shutdown, eventually};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{GAP, assert_hears, next, notify};
use crate::support::{INSERT, cluster, config, ends, on_standby, pool, told};

const SHORT: Duration = Duration::from_millis(300);

async fn assert_gap_and_then_hears(listener: &mut Listener, cluster: &Cluster) {
    assert_eq!(next(listener).await, GAP);
    assert_hears(listener, cluster, "a").await;
}

async fn assert_quiet(listener: &mut Listener, time: Duration) {
    let event = timeout(time, listener.recv()).await;
    assert!(event.is_err(), "{event:?}");
}

#[tokio::test]
async fn the_gap_comes_when_it_listens_again_however_long_that_takes() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let config = config("restarted").acquire_timeout(Duration::from_secs(3));
    let pool = pool(&address.url(), config);
    let mut listener = pool.listen(["a"]).await.unwrap();
    for mode in [Shutdown::Fast, Shutdown::Immediate] {
        cluster.restart(mode).await;
        assert_gap_and_then_hears(&mut listener, &cluster).await;
    }

    address.on_connect(Mode::Reject {
        code: "28P01",
        message: "password authentication failed",
    });
    address.cut();
    assert_quiet(&mut listener, Duration::from_secs(1)).await;
    address.on_connect(Mode::Refuse);
    let unreachable = (ErrorKind::Unreachable, Outcome::Unknown);
    assert_eq!(told(listener.listen(["b"]).await), unreachable);
    assert_quiet(&mut listener, Duration::from_secs(1)).await;
    // With this latency, a gap reported before the LISTEN took effect would be followed by a missed
    // notification.
    address.latency(Duration::from_millis(100));
    address.on_connect(Mode::Forward);
    assert_gap_and_then_hears(&mut listener, &cluster).await;
}

#[tokio::test]
async fn it_waits_out_a_standby_even_once_the_pool_has_given_in() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let address = Proxy::start(primary.addr()).await;
    let pool = pool(&address.url(), config("stale_dns").writable_timeout(SHORT));
    let mut listener = pool.listen(["a"]).await.unwrap();
    assert!(!on_standby(&pool).await);
    address.point_to(standby.addr());
    primary.stop(Shutdown::Immediate).await;
    eventually("the pool gives in", || async {
        let row = pool.query_one("SELECT pg_is_in_recovery()", &[]).await;
        row.is_ok_and(|row| row.get(0))
    })
    .await;
    assert_quiet(&mut listener, Duration::from_secs(2)).await;
    assert!(!standby.log().contains("LISTEN"));

    standby.promote().await;
    assert_gap_and_then_hears(&mut listener, &standby).await;
}

#[tokio::test]
async fn it_finds_the_primary_in_a_list_and_leaves_a_readers_pool_where_it_is() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let hosts = format!("{},{}", standby.addr(), primary.addr());
    let url = format!("postgres://postgres@{hosts}/postgres");
    let pool = pool(&url, config("listening_reader"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    assert_hears(&mut listener, &primary, "a").await;
    assert!(on_standby(&pool).await);

    primary.stop(Shutdown::Immediate).await;
    standby.promote().await;
    assert_gap_and_then_hears(&mut listener, &standby).await;
}

#[tokio::test]
async fn it_leaves_an_old_primary_that_stays_writable() {
    let old = Cluster::start().await;
    let new = old.standby().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("listener_superseded"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    new.promote().await;
    address.point_to(new.addr());
    assert_gap_and_then_hears(&mut listener, &new).await;
}

#[tokio::test]
async fn it_leaves_a_primary_that_turns_read_only_and_does_not_go_back() {
    let (old, new) = (Cluster::start().await, Cluster::start().await);
    let address = Proxy::start(old.addr()).await;
    let config = config("listener_fenced").writable_timeout(SHORT);
    let pool = pool(&address.url(), config);
    let mut listener = pool.listen(["a"]).await.unwrap();
    old.set("default_transaction_read_only", "on").await;
    eventually("it dials again", || async { address.attempts() > 6 }).await;
    assert_quiet(&mut listener, SHORT).await;
    address.point_to(new.addr());
    assert_gap_and_then_hears(&mut listener, &new).await;
}

#[tokio::test]
async fn a_reset_takes_it_to_the_server_that_the_address_now_leads_to() {
    let old = Cluster::start().await;
    let new = Cluster::builder().unrelated().start().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("listener_moved"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    pool.reset();
    eventually("it has looked", || async { address.terminates() == 1 }).await;
    address.point_to(new.addr());
    pool.reset();
    assert_gap_and_then_hears(&mut listener, &new).await;
}

#[tokio::test]
async fn one_that_began_on_a_fenced_primary_leaves_it_for_a_writable_one() {
    let fenced = Cluster::start().await;
    let new = Cluster::builder().unrelated().start().await;
    fenced.set("default_transaction_read_only", "on").await;
    let hosts = format!("{},{}", fenced.addr(), new.addr());
    let url = format!("postgres://postgres@{hosts}/postgres?target_session_attrs=read-write");
    let strict = pool(&url, config("began_fenced"));
    assert_hears(&mut strict.listen(["a"]).await.unwrap(), &new, "a").await;

    let address = Proxy::start(fenced.addr()).await;
    let pool = pool(&address.url(), config("began_fenced"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    address.point_to(new.addr());
    pool.query("SELECT 1", &[]).await.unwrap();
    assert_gap_and_then_hears(&mut listener, &new).await;
}

#[tokio::test]
async fn after_a_reset_it_keeps_its_session_until_another_server_answers() {
    let old = Cluster::start().await;
    let new = Cluster::builder().unrelated().start().await;
    let address = Proxy::start(old.addr()).await;
    let pool = pool(&address.url(), config("reset_when_full"));
    let mut listener = pool.listen(["a"]).await.unwrap();
    address.on_connect(Mode::Reject {
        code: "53300",
        message: "sorry, too many clients already",
    });
    pool.reset();
    eventually("it has asked twice", || async { address.attempts() > 2 }).await;
    assert_hears(&mut listener, &old, "a").await;

    address.point_to(new.addr());
    address.on_connect(Mode::Forward);
    assert_gap_and_then_hears(&mut listener, &new).await;
}

#[tokio::test]
async fn a_black_hole_on_a_quiet_channel_gives_a_gap_with_or_without_evidence() {
    let check = async |check_after_silence| {
        let cluster = Cluster::start().await;
        let address = Proxy::start(cluster.addr()).await;
        let config = config("listener_black_hole").check_after_silence(check_after_silence);
        let pool = pool(&address.url(), config);
        let mut listener = pool.listen(["a"]).await.unwrap();
        let stranded = cluster.backend_pids().await[0];
        address.black_hole();
        notify(&cluster, "a", "swallowed").await;
        assert_gap_and_then_hears(&mut listener, &cluster).await;
        eventually("no backend holds the server's queue up", || async {
            !cluster.backend_pids().await.contains(&stranded)
        })
        .await;
    };
    tokio::join!(check(SHORT), check(Duration::from_secs(3600)));
}

#[tokio::test]
async fn a_listen_whose_reply_is_lost_is_sent_again() {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let pool = pool(&address.url(), config("listen_cut"));
    address.drop_reply_to(b"LISTEN");
    let mut listener = pool.listen(["a"]).await.unwrap();
    assert!(address.attempts() > 1);
    assert_hears(&mut listener, &cluster, "a").await;

    address.drop_reply_to(b"LISTEN");
    listener.listen(["b"]).await.unwrap();
    assert_gap_and_then_hears(&mut listener, &cluster).await;
    assert_hears(&mut listener, &cluster, "b").await;
}

/// The app keeps a copy of a table: it adds each number that it is told, and reloads at each gap.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn through_random_faults_every_missing_number_is_covered_by_a_gap() {
    let cluster = cluster().await;
    let announce = "CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS \
        $$ BEGIN PERFORM pg_notify('numbers', NEW.n::text); RETURN NULL; END $$; \
        CREATE TRIGGER announce AFTER INSERT ON numbers FOR EACH ROW EXECUTE FUNCTION announce()";
    cluster.sql(announce).await;
    let address = Proxy::start(cluster.addr()).await;
    let direct = pool(&cluster.url(), config("storm_writer"));
    direct.create_commit_table().await.unwrap();
    let db = direct.scope().exactly_once();
    let pool = pool(&address.url(), config("storm").check_after_silence(SHORT));
    let mut listener = pool.listen(["numbers"]).await.unwrap();
    let (calm, quiet) = (CancellationToken::new(), CancellationToken::new());

    let faults = async {
        let mut random = fastrand::Rng::with_seed(13);
        for _ in 0..30 {
            sleep(Duration::from_millis(random.u64(..400))).await;
            match random.u8(..10) {
                0 => cluster.restart(Shutdown::Fast).await,
                1 => address.black_hole(),
                2 => pool.reset(),
                3 => address.drop_reply_to(b"LISTEN"),
                4 | 5 => cluster.terminate_backends().await,
                _ => address.cut(),
            }
        }
        calm.cancel();
    };
    let write = async {
        let mut written = 0_i64;
        while !calm.is_cancelled() {
            db.execute(INSERT, &[&written]).await.unwrap();
            written += 1;
        }
        quiet.cancel();
        written
    };
    let load = async || {
        let rows = db.clone().read_only().query("TABLE numbers", &[]).await;
        BTreeSet::<i64>::from_iter(rows.unwrap().iter().map(|row| row.get(0)))
    };
    let follow = async {
        let (mut copy, mut gaps, mut last) = (BTreeSet::new(), 0, Some(-1));
        while !quiet.is_cancelled() || copy != load().await {
            match timeout(SHORT, listener.recv()).await.map(Result::unwrap) {
                Ok(ListenEvent::Notification(got)) => {
                    let n: i64 = got.payload().parse().unwrap();
                    assert!(last.is_none_or(|last| n == last + 1), "{n} after {last:?}");
                    assert!(n <= copy.len() as i64, "the reload missed one before {n}");
                    copy.insert(n);
                    last = Some(n);
                }
                Ok(_) => (copy, gaps, last) = (load().await, gaps + 1, None),
                Err(_) => {}
            }
        }
        (copy, gaps)
    };
    let ((), written, (copy, gaps)) = ends(async { tokio::join!(faults, write, follow) }).await;
    assert_eq!(copy, BTreeSet::from_iter(0..written));
    assert!(gaps > 0 && written > 30, "{gaps} gaps, {written} written");
}
