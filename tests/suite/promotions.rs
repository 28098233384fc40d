//! A standby is promoted, and the old primary stays writable.

mod host_list;

use std::time::Duration;

use mendpool::{Error, ErrorKind, PgPool, PoolConfig};
use testkit::{Cluster, PgBouncer, Proxy, eventually};
use tokio::time::sleep;

use crate::support::{INSERT, Writers, borrow, cluster, config, count_numbers, ends, pool, warm};

struct SplitBrain {
    old: Cluster,
    new: Cluster,
    address: Proxy,
    pool: PgPool,
}

impl SplitBrain {
    /// The pool has `idle` connections to the old primary, and its address now leads to the new.
    async fn start(config: PoolConfig, idle: usize) -> Self {
        let old = cluster().await;
        let new = old.standby().await;
        new.promote().await;
        let address = Proxy::start(old.addr()).await;
        let pool = pool(&address.url(), config);
        warm(&pool, idle).await;
        address.point_to(new.addr());
        Self {
            old,
            new,
            address,
            pool,
        }
    }

    async fn is_on_new(&self) -> bool {
        let row = self.pool.query_one("SELECT inet_server_port()", &[]).await;
        row.unwrap().get::<_, i32>(0) == i32::from(self.new.port())
    }

    /// Takes the pool's connections away, and leads its address back to the old primary.
    async fn flap(&self) {
        self.address.point_to(self.old.addr());
        while self.pool.status().size > 0 {
            self.pool.get().await.unwrap().discard();
            sleep(Duration::from_millis(10)).await;
        }
    }
}

#[tokio::test]
async fn one_dial_to_the_later_timeline_resets_the_pool_and_bars_the_earlier() {
    let brain = SplitBrain::start(config("later_timeline"), 4).await;
    let pool = &brain.pool;
    // One more than it has, so that it dials.
    drop(borrow(pool, 5).await);
    brain.old.wait_for_backends(0).await;
    assert_eq!((brain.is_on_new().await, pool.status().resets), (true, 1));

    brain.flap().await;
    eventually("a dial is refused", || async {
        let error = pool
            .get_timeout(Duration::from_millis(500))
            .await
            .unwrap_err();
        error.kind() == ErrorKind::Unreachable && error.to_string().contains("promoted")
    })
    .await;
    pool.reset();
    assert!(!brain.is_on_new().await, "reset() forgets");
}

#[tokio::test]
async fn connections_that_a_reset_has_replaced_cause_no_second_one() {
    let brain = SplitBrain::start(config("one_reset"), 0).await;
    brain.address.point_to(brain.old.addr());
    let (held, victim) = (
        brain.pool.get().await.unwrap(),
        brain.pool.get().await.unwrap(),
    );
    brain.address.point_to(brain.new.addr());
    victim
        .batch_execute("SELECT pg_terminate_backend(pg_backend_pid())")
        .await
        .unwrap_err();
    assert!(brain.is_on_new().await);
    sleep(Duration::from_secs(1)).await;
    drop(held);
    assert_eq!(brain.pool.status().resets, 1);
}

#[tokio::test]
async fn a_busy_pool_finds_out_without_a_dial_and_an_idle_one_sends_nothing() {
    let busy = SplitBrain::start(config("busy_split"), 8).await;
    let quiet_address = Proxy::start(busy.old.addr()).await;
    let idle = pool(&quiet_address.url(), config("idle_split"));
    idle.query("SELECT 1", &[]).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    let sent = quiet_address.bytes_to_server();

    let writers = Writers::start(&busy.pool).await;
    eventually("writes reach the new primary", || async {
        count_numbers(&busy.new).await > 0
    })
    .await;
    busy.old.wait_for_backends(1).await;
    let errors = writers.finish().await.errors;
    assert!(errors.is_empty(), "{errors:#?}");
    sleep(Duration::from_secs(2)).await;
    assert_eq!(
        (quiet_address.bytes_to_server(), quiet_address.attempts()),
        (sent, 1)
    );
}

#[tokio::test]
async fn a_transaction_is_not_committed_on_a_primary_that_is_known_to_be_replaced() {
    let brain = SplitBrain::start(config("late_commit"), 1).await;
    let call = brain.pool.transaction(async |tx| {
        tx.execute(INSERT, &[&1_i64]).await?;
        // This query dials the new primary, since the transaction holds the only connection to the
        // old one.
        assert!(brain.is_on_new().await);
        Ok::<_, Error>(())
    });
    call.await.unwrap();
    let stored = tokio::join!(count_numbers(&brain.old), count_numbers(&brain.new));
    assert_eq!(stored, (0, 1));
}

#[tokio::test]
async fn a_borrower_cannot_go_on_writing_to_a_replaced_primary() {
    let brain = SplitBrain::start(config("long_loan"), 2).await;
    let (plain, mut other) = (
        brain.pool.get().await.unwrap(),
        brain.pool.get().await.unwrap(),
    );
    let transaction = other.transaction().await.unwrap();
    transaction.execute(INSERT, &[&1_i64]).await.unwrap();
    assert!(brain.is_on_new().await);
    transaction.commit().await.unwrap_err();
    brain.old.wait_for_backends(0).await;
    plain.execute(INSERT, &[&2_i64]).await.unwrap_err();
    assert_eq!(count_numbers(&brain.old).await, 0);
}

#[tokio::test]
async fn an_exactly_once_borrower_writes_nothing_to_a_replaced_primary() {
    let brain = SplitBrain::start(config("once_loan"), 1).await;
    brain.old.sql(&brain.pool.commit_table_sql()).await;
    let client = brain.pool.scope().exactly_once().get().await.unwrap();
    assert!(brain.is_on_new().await);
    let error = Error::from(client.execute(INSERT, &[&1_i64]).await.unwrap_err());
    assert_eq!(error.outcome(), mendpool::Outcome::NotApplied, "{error}");
    assert_eq!(count_numbers(&brain.old).await, 0);
}

#[tokio::test]
async fn a_pooler_that_goes_back_to_the_old_primary_is_refused() {
    let brain = SplitBrain::start(config("unused"), 0).await;
    let bouncer = PgBouncer::in_front_of(brain.address.addr(), "").await;
    let pool = pool(&bouncer.url(), config("pooler_flaps"));
    pool.execute(INSERT, &[&1_i64]).await.unwrap();
    brain.address.point_to(brain.old.addr());
    brain.address.cut();
    sleep(host_list::LULL).await;
    let db = pool.scope().timeout(Duration::from_secs(3));
    ends(db.execute(INSERT, &[&2_i64])).await.unwrap_err();
    let stored = tokio::join!(count_numbers(&brain.old), count_numbers(&brain.new));
    assert_eq!(stored, (0, 1));
}
