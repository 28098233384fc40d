//! The pool is given both servers, the old primary first.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use mendpool::cdc::{Heartbeat, HeartbeatConfig};
use mendpool::postgres::ListenEvent;
use mendpool::{ErrorKind, Outcome, PgPool, PoolConfig};
use testkit::{Cluster, Mode, Proxy, Shutdown, eventually};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::process::Process;
use crate::support::{INSERT, cluster, config, count_numbers, ends, has_locks, pool, warm};

/// Longer than the pool relies on what its hosts have told it.
pub(super) const LULL: Duration = Duration::from_secs(11);

/// Only while the pools are idle: on the paused clock, any reply would come too late.
async fn skip_a_lull() {
    tokio::time::pause();
    sleep(LULL).await;
    tokio::time::resume();
}

struct Hosts {
    old: Cluster,
    new: Cluster,
    to_new: Proxy,
}

impl Hosts {
    async fn start() -> Self {
        let old = cluster().await;
        let new = old.standby().await;
        let to_new = Proxy::start(new.addr()).await;
        Self { old, new, to_new }
    }

    async fn promoted() -> Self {
        let hosts = Self::start().await;
        hosts.new.promote().await;
        hosts
    }

    fn url(&self) -> String {
        let hosts = format!("{},{}", self.old.addr(), self.to_new.addr());
        format!("postgres://postgres@{hosts}/postgres")
    }

    fn pool(&self, config: PoolConfig) -> PgPool {
        pool(&self.url(), config)
    }

    /// A pool that has written once to the new primary, which is now down.
    async fn bereft_pool(&self, name: &str) -> PgPool {
        let config = config(name).acquire_timeout(Duration::from_secs(5));
        let url = self.url() + "?target_session_attrs=read-write";
        let pool = pool(&url, config.writable_timeout(Duration::ZERO));
        pool.execute(INSERT, &[&1_i64]).await.unwrap();
        assert_eq!(self.stored().await, (0, 1));
        self.new.stop(Shutdown::Immediate).await;
        eventually("the pool notices", || async { pool.status().size == 0 }).await;
        pool
    }

    /// On the old server and on the new.
    async fn stored(&self) -> (i64, i64) {
        tokio::join!(count_numbers(&self.old), count_numbers(&self.new))
    }

    async fn assert_old_is_refused(&self, pool: &PgPool) {
        let error = pool.execute(INSERT, &[&2_i64]).await.unwrap_err();
        let told = (error.kind(), error.outcome());
        assert_eq!(told, (ErrorKind::Unreachable, Outcome::NotApplied));
        for words in ["promoted", "backup", "reset()"] {
            assert!(error.to_string().contains(words), "{error}");
        }
        assert_eq!(count_numbers(&self.old).await, 0);
    }
}

#[tokio::test]
async fn a_new_pool_writes_nothing_to_the_old_primary_and_neither_does_a_reset_one() {
    let hosts = Hosts::promoted().await;
    // The old primary wins any race.
    hosts.to_new.connect_delay(Duration::from_millis(700));
    for options in ["", "?target_session_attrs=read-write"] {
        let pool = pool(&(hosts.url() + options), config("built_afterwards"));
        for _ in 0..2 {
            let writes = (0..8).map(|_| pool.execute(INSERT, &[&1_i64]));
            try_join_all(writes).await.unwrap();
            pool.reset();
        }
    }
    assert_eq!(hosts.stored().await, (0, 32));
}

#[tokio::test]
async fn a_lock_a_listener_and_a_heartbeat_start_on_the_new_primary() {
    let hosts = Hosts::promoted().await;
    let pools = ["first_lock", "first_listener", "first_beat"].map(|name| hosts.pool(config(name)));
    let _lock = pools[0].advisory_lock(1).await.unwrap();
    assert!(has_locks(&hosts.new, 1).await);

    let mut listener = pools[1].listen(["news"]).await.unwrap();
    hosts.new.sql("NOTIFY news").await;
    let event = ends(listener.recv()).await.unwrap();
    assert!(matches!(event, ListenEvent::Notification(_)));

    let _heartbeat = Heartbeat::start(&pools[2], HeartbeatConfig::default()).unwrap();
    let has_table = "SELECT to_regclass('mendpool_heartbeat') IS NOT NULL";
    eventually("the heartbeat writes", || hosts.new.value(has_table)).await;
    assert!(!hosts.old.value::<bool>(has_table).await);
}

#[tokio::test]
async fn a_pool_that_was_idle_during_the_promotion_asks_before_it_lends() {
    let hosts = Hosts::start().await;
    let address = Proxy::start(hosts.old.addr()).await;
    let never = Duration::from_secs(3600);
    let pools = [
        hosts.pool(config("idle_list")),
        hosts.pool(config("idle_unchecked").check_after_idle(never)),
        pool(&address.url(), config("idle_address")),
    ];
    for pool in &pools {
        warm(pool, 2).await;
    }
    hosts.new.promote().await;
    address.point_to(hosts.new.addr());
    skip_a_lull().await;
    for pool in &pools {
        let client = pool.get().await.unwrap();
        client.execute(INSERT, &[&1_i64]).await.unwrap();
    }
    assert_eq!(hosts.stored().await, (0, 3));
}

#[tokio::test]
async fn a_pool_keeps_asking_while_a_borrower_is_silent() {
    let hosts = Hosts::start().await;
    let pool = hosts.pool(config("silent_borrower"));
    let client = pool.get().await.unwrap();
    hosts.new.promote().await;
    eventually("the pool finds out", || async { pool.status().resets > 0 }).await;
    hosts.old.wait_for_backends(0).await;
    client.execute(INSERT, &[&1_i64]).await.unwrap_err();
    assert_eq!(hosts.stored().await, (0, 0));
}

#[cfg(feature = "diesel")]
#[tokio::test]
async fn an_idle_pool_for_diesel_asks_too() {
    use diesel_async::SimpleAsyncConnection;
    use mendpool::postgres::{Diesel, DieselPool, Postgres};

    let hosts = Hosts::start().await;
    let backend = Diesel::new(Postgres::new(&hosts.url()).unwrap()).unwrap();
    let pool = DieselPool::with_backend(backend, config("idle_diesel")).unwrap();
    warm(&pool, 2).await;
    hosts.new.promote().await;
    skip_a_lull().await;
    let mut connection = pool.get().await.unwrap();
    let insert = connection.batch_execute("INSERT INTO numbers VALUES (1)");
    insert.await.unwrap();
    assert_eq!(hosts.stored().await, (0, 1));
}

#[tokio::test]
async fn an_old_primary_that_comes_back_at_once_is_not_trusted() {
    let hosts = Hosts::start().await;
    let pool = hosts.pool(config("back_at_once"));
    warm(&pool, 1).await;
    hosts.old.stop(Shutdown::Fast).await;
    hosts.new.promote().await;
    hosts.old.start_again().await;
    pool.execute(INSERT, &[&1_i64]).await.unwrap();
    assert_eq!(hosts.stored().await, (0, 1));
}

#[tokio::test]
async fn a_silent_host_is_waited_for_once() {
    let hosts = Hosts::start().await;
    hosts.to_new.on_connect(Mode::Hold);
    let limit = Duration::from_secs(4);
    let pool = hosts.pool(config("silent_second").check_timeout(limit));
    pool.get().await.unwrap().discard();
    let (began, mut slowest) = (Instant::now(), Duration::ZERO);
    while began.elapsed() < 2 * limit {
        let asked = Instant::now();
        pool.get().await.unwrap().discard();
        slowest = slowest.max(asked.elapsed());
        sleep(Duration::from_millis(100)).await;
    }
    assert!(slowest < limit * 3 / 4, "{slowest:?}");
    assert!(hosts.to_new.attempts() < 5);
    assert_eq!(pool.status().connect_errors, 0);
}

#[tokio::test]
async fn no_wait_brings_the_pool_back_but_a_reset_does() {
    let hosts = Hosts::promoted().await;
    let pool = hosts.bereft_pool("no_timer").await;
    let (lock, listener, ()) = tokio::join!(
        pool.advisory_lock(1),
        pool.listen(["news"]),
        hosts.assert_old_is_refused(&pool)
    );
    for error in [lock.unwrap_err(), listener.unwrap_err()] {
        assert!(error.to_string().contains("reset()"), "{error}");
    }
    pool.reset();
    pool.execute(INSERT, &[&3_i64]).await.unwrap();
    assert_eq!(hosts.old.numbers().await, [3]);
}

#[tokio::test]
async fn the_pool_goes_back_once_the_successor_follows_the_old_primary() {
    let hosts = Hosts::start().await;
    let bystander = hosts.old.standby().await;
    hosts.new.promote().await;
    let pool = hosts.bereft_pool("rejoined").await;

    // Neither another standby in its place nor its own return as a standby is evidence.
    hosts.to_new.point_to(bystander.addr());
    hosts.assert_old_is_refused(&pool).await;
    std::fs::write(hosts.new.dir().join("standby.signal"), "").unwrap();
    hosts.new.start_again().await;
    hosts.to_new.point_to(hosts.new.addr());
    hosts.assert_old_is_refused(&pool).await;

    let rebuilt = hosts.old.standby().await;
    hosts.to_new.point_to(rebuilt.addr());
    pool.execute(INSERT, &[&3_i64]).await.unwrap();
    assert_eq!(hosts.old.numbers().await, [3]);
}

#[tokio::test]
#[ignore = "needs root: namespaces with their own /etc/hosts"]
async fn every_address_of_a_name_is_asked() {
    if Process::argument().is_none() {
        let names = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&names, "127.0.0.1 db.test\n127.0.0.2 db.test\n").unwrap();
        let set_up = r#"ip link set lo up && mount --bind "$0" /etc/hosts && RESOLV_MULTI=on "$@""#;
        let unshare = "unshare --mount --net --pid --fork --kill-child --mount-proc sh -c";
        let mut wrapper: Vec<_> = unshare.split(' ').collect();
        wrapper.extend([set_up, names.path().to_str().unwrap()]);
        let test = "promotions::host_list::every_address_of_a_name_is_asked";
        let app = Process::start_under(&wrapper, test, "inside");
        return app.assert_passes().await;
    }
    let hosts = Hosts::promoted().await;
    let (port, new) = (hosts.old.port(), hosts.new.addr());
    let second = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = second.accept().await {
            let mut server = TcpStream::connect(new).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    });
    let url = format!("host=db.test port={port} user=postgres");
    let pool = pool(&url, config("two_addresses"));
    pool.execute(INSERT, &[&1_i64]).await.unwrap();
    assert_eq!(hosts.stored().await, (0, 1));
}
