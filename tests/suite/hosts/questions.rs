//! What one server refuses to say tells the pool nothing about another, or about its role.

use std::time::Duration;

use mendpool::PgPool;
use mendpool::postgres::Executor;
use testkit::{Cluster, Proxy, Shutdown};

use super::url;
use crate::support::{
    INSERT, as_app, cluster, config, count_numbers, drop_at, ends, pool, waiting_in,
};

const WITHHOLD_PID: &str = "REVOKE ALL ON FUNCTION pg_backend_pid FROM PUBLIC";
const GRANT_PID: &str = "GRANT ALL ON FUNCTION pg_backend_pid TO PUBLIC";

async fn with_app() -> Cluster {
    let cluster = cluster().await;
    let app = "CREATE USER app; GRANT ALL ON numbers TO app";
    cluster.sql(app).await;
    cluster
}

/// A primary and a standby, on which `app` runs at SERIALIZABLE.
async fn serializable() -> (Cluster, Cluster) {
    let primary = with_app().await;
    let setting = "ALTER USER app SET default_transaction_isolation = serializable";
    primary.sql(setting).await;
    let standby = primary.standby().await;
    (primary, standby)
}

/// A server that withholds its pid passes for a pooler, where no lock is given.
async fn gives_locks(pool: &PgPool) -> bool {
    pool.try_advisory_lock(1).await.is_ok()
}

#[tokio::test]
async fn a_serializable_standby_is_known_for_what_it_is() {
    let (primary, standby) = serializable().await;
    for target in ["read-write", "primary"] {
        let options = format!("user=app dbname=postgres target_session_attrs={target}");
        let url = url(standby.port(), primary.port(), &options);
        let pool = pool(&url, config("serializable_hosts"));
        pool.execute(INSERT, &[&1_i64]).await.unwrap();
        assert!(gives_locks(&pool).await);
        assert_eq!((pool.status().retries, pool.status().resets), (0, 0));
    }
    assert_eq!(count_numbers(&primary).await, 2);
}

#[tokio::test]
async fn the_watchdog_can_ask_a_serializable_standby() {
    let (_primary, standby) = serializable().await;
    let proxy = Proxy::start(standby.addr()).await;
    let config = config("serializable_watch").check_after_silence(Duration::from_millis(300));
    let pool = pool(&as_app(proxy.url()), config);
    let client = pool.get().await.unwrap();
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ";
    client.batch_execute(begin).await.unwrap();
    proxy.black_hole();
    let error = ends(client.batch_execute("SELECT 1")).await.unwrap_err();
    assert!(format!("{error:?}").contains("waiting for us"), "{error:?}");
    standby.wait_for_backends(0).await;

    let slow = format!("{begin}; SELECT pg_sleep(600)");
    let asleep = waiting_in(&standby, "PgSleep", 1);
    drop_at(pool.batch_execute(&slow), asleep).await;
    waiting_in(&standby, "PgSleep", 0).await;
}

#[tokio::test]
async fn a_refusal_is_not_held_against_another_server() {
    let (shy, open) = tokio::join!(with_app(), with_app());
    shy.sql(WITHHOLD_PID).await;
    let address = Proxy::start(shy.addr()).await;
    let pools = [
        url(shy.port(), open.port(), "user=app dbname=postgres"),
        as_app(address.url()),
    ]
    .map(|url| pool(&url, config("refusal_elsewhere")));
    for pool in &pools {
        assert!(!gives_locks(pool).await);
    }
    shy.stop(Shutdown::Fast).await;
    address.point_to(open.addr());
    for pool in &pools {
        assert!(gives_locks(pool).await);
    }
}

#[tokio::test]
async fn a_reset_forgets_a_refusal() {
    let cluster = with_app().await;
    cluster.sql(WITHHOLD_PID).await;
    let url = as_app(cluster.url());
    let pool = pool(&url, config("refusal_ends"));
    assert!(!gives_locks(&pool).await);
    cluster.sql(GRANT_PID).await;
    pool.reset();
    assert!(gives_locks(&pool).await);
}

#[tokio::test]
async fn a_server_that_answers_nothing_does_not_pass_for_writable() {
    let primary = with_app().await;
    let recovery = "REVOKE ALL ON FUNCTION pg_is_in_recovery FROM PUBLIC";
    primary.sql(recovery).await;
    let standby = primary.standby().await;
    let proxy = Proxy::start(standby.addr()).await;
    for target in ["read-write", "primary"] {
        let options = format!("user=app dbname=postgres target_session_attrs={target}");
        let url = url(proxy.port(), primary.port(), &options);
        let pool = pool(&url, config("no_answer"));
        proxy.replace_reply_to(b"false; SHOW transaction_read_only", "XX000");
        let client = pool.get().await.unwrap();
        client.execute(INSERT, &[&1_i64]).await.unwrap();
    }
}

#[tokio::test]
async fn an_old_primary_does_not_get_in_by_failing_to_name_its_timeline() {
    let old = with_app().await;
    let new = old.standby().await;
    new.promote().await;
    let address = Proxy::start(new.addr()).await;
    let pool = pool(&address.url(), config("no_timeline_now"));
    pool.get().await.unwrap().discard();
    let fail = "ALTER FUNCTION pg_walfile_name RENAME TO replaced; \
        CREATE FUNCTION pg_catalog.pg_walfile_name(pg_lsn) RETURNS text LANGUAGE plpgsql \
        AS 'BEGIN RAISE out_of_memory; END'";
    old.sql(fail).await;
    address.point_to(old.addr());
    let db = pool.scope().timeout(Duration::from_secs(2));
    db.execute(INSERT, &[&1_i64]).await.unwrap_err();
    assert_eq!(count_numbers(&old).await, 0);
}
