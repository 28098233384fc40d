//! Connections whose server is dead, cut off or frozen, and says nothing.

mod orphans;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use mendpool::{Error, PoolConfig};
use testkit::{Cluster, Logs, Mode, Namespace, Proxy, Shutdown};
use tokio::time::sleep;

use crate::process::Process;
use crate::support::{Writers, cluster, config, ends, pool, waiting_in, warm};

const SHORT: Duration = Duration::from_millis(300);

fn watchful(name: &str) -> PoolConfig {
    config(name).check_after_silence(SHORT)
}

#[tokio::test]
async fn idle_black_holed_connections_are_not_lent() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&proxy.url(), config("idle_hole").check_after_idle(SHORT));
    warm(&pool, 8).await;
    proxy.black_hole();
    sleep(2 * SHORT).await;
    let client = pool.get().await.unwrap();
    client.batch_execute("SELECT 1").await.unwrap();
}

/// `behind` runs while the pool's connections are cut off, and `finding` is the evidence.
async fn assert_busy_connections_are_ended(
    name: &str,
    finding: &str,
    behind: impl AsyncFnOnce(&Cluster, &Proxy) -> Option<Cluster>,
) {
    let primary = cluster().await;
    let proxy = Proxy::start(primary.addr()).await;
    let pool = pool(&proxy.url(), watchful(name));
    let writers = Writers::start(&pool).await;
    let held = pool.get().await.unwrap();
    // Its probe is answered now, so the statement below is the first to meet silence.
    held.batch_execute("SELECT 1").await.unwrap();
    // However long `behind` takes, the pool must meet one fault and not two.
    proxy.on_connect(Mode::Refuse);
    proxy.black_hole();
    let _new_primary = behind(&primary, &proxy).await;
    proxy.on_connect(Mode::Forward);
    let error = ends(held.batch_execute("SELECT 1")).await.unwrap_err();
    assert!(format!("{error:?}").contains(finding), "{error:?}");
    writers.progress().await;
    assert!(writers.finish().await.errors.len() < 8);
}

#[tokio::test]
async fn a_black_hole_before_a_live_server() {
    assert_busy_connections_are_ended("hole", "waiting for us", async |_, _| None).await;
}

#[tokio::test]
async fn a_black_hole_before_a_restarted_server() {
    assert_busy_connections_are_ended("hole_restart", "no longer has", async |primary, _| {
        primary.restart(Shutdown::Fast).await;
        None
    })
    .await;
}

#[tokio::test]
async fn a_black_hole_with_a_promotion_behind_it() {
    assert_busy_connections_are_ended("hole_promotion", "promoted", async |primary, proxy| {
        let standby = primary.standby().await;
        standby.promote().await;
        proxy.point_to(standby.addr());
        Some(standby)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root: a network namespace"]
async fn lost_packets_end_calls() {
    let namespace = Namespace::new().await;
    let cluster = Cluster::builder().namespace(&namespace).start().await;
    let tcp = "tcp_user_timeout=2000&keepalives_idle=1&keepalives_interval=1";
    let never = Duration::from_secs(3600);
    let config = config("packet_loss").check_after_silence(never);
    let pool = pool(&format!("{}?{tcp}", cluster.url()), config);
    let (waiting, sending) = (pool.get().await.unwrap(), pool.get().await.unwrap());
    let (waited, sent) = ends(async {
        tokio::join!(waiting.batch_execute("SELECT pg_sleep(600)"), async {
            waiting_in(&cluster, "PgSleep", 1).await;
            namespace.drop_packets().await;
            sending.batch_execute("SELECT 1").await
        })
    })
    .await;
    assert!(waited.is_err() && sent.is_err());
    namespace.restore().await;
    pool.query("SELECT 1", &[]).await.unwrap();
}

#[tokio::test]
async fn a_frozen_server_ends_calls() {
    let cluster = Cluster::start().await;
    let config = watchful("frozen_server").silence_timeout(SHORT);
    let pool = pool(&cluster.url(), config.check_timeout(SHORT));
    let client = pool.get().await.unwrap();
    cluster.freeze();
    let error = ends(client.batch_execute("SELECT 1")).await.unwrap_err();
    assert!(
        format!("{error:?}").contains("answers nothing"),
        "{error:?}"
    );
    cluster.thaw();
    pool.query("SELECT 1", &[]).await.unwrap();
}

#[tokio::test]
async fn a_frozen_client_thaws_without_harm() {
    if let Some(url) = Process::argument() {
        let logs = Logs::of("thawed");
        let config = watchful("thawed").silence_timeout(SHORT);
        let pool = pool(&url, config);
        warm(&pool, 4).await;
        let client = pool.get().await.unwrap();
        client.batch_execute("TABLE numbers").await.unwrap();
        let next = pool.get().await.unwrap();
        next.batch_execute("SELECT 1").await.unwrap();
        assert!(pool.status().opened <= 5, "{:?}", pool.status());
        return assert!(!logs.all().join("\n").contains("silent"));
    }
    let cluster = cluster().await;
    let locker = cluster.client().await;
    locker.batch_execute("BEGIN; LOCK numbers").await.unwrap();
    let app = Process::start(
        "silence::a_frozen_client_thaws_without_harm",
        &cluster.url(),
    );
    waiting_in(&cluster, "relation", 1).await;
    app.signal("STOP").await;
    // While the app is suspended, its idle connections are ended and its statement is answered.
    let end_idle = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state = 'idle'";
    cluster.sql(end_idle).await;
    locker.batch_execute("COMMIT").await.unwrap();
    sleep(10 * SHORT).await;
    app.signal("CONT").await;
    app.assert_passes().await;
}

/// The transaction is cut off while it holds a row lock, which its rerun needs.
async fn assert_rerun_gets_its_lock(cluster: &Cluster, user: &str, config: PoolConfig) {
    cluster.sql("INSERT INTO numbers VALUES (0)").await;
    let proxy = Proxy::start(cluster.addr()).await;
    let pool = pool(&format!("{}?user={user}", proxy.url()), config);
    let runs = AtomicUsize::new(0);
    let call = pool.transaction(async |tx| {
        tx.batch_execute("UPDATE numbers SET n = n + 1").await?;
        if runs.fetch_add(1, SeqCst) == 0 {
            proxy.black_hole();
        }
        tx.batch_execute("SELECT 1").await
    });
    ends(call).await.unwrap();
    assert_eq!(cluster.value::<i64>("SELECT n FROM numbers").await, 1);
}

#[tokio::test]
async fn the_backend_of_a_black_holed_transaction_is_ended() {
    let cluster = cluster().await;
    let _standby = cluster.sync_standby().await;
    assert_rerun_gets_its_lock(&cluster, "postgres", watchful("hole_lock")).await;
}

#[tokio::test]
async fn a_login_that_sets_its_role_can_still_see_and_end_its_backends() {
    let cluster = cluster().await;
    let roles = "CREATE ROLE guest; GRANT ALL ON numbers TO guest; \
        CREATE USER app IN ROLE guest; ALTER ROLE app SET role = guest";
    cluster.sql(roles).await;
    assert_rerun_gets_its_lock(&cluster, "app", config("hole_role")).await;
}

#[tokio::test]
async fn a_frozen_primary_is_left_for_the_last_of_three_hosts() {
    let primary = cluster().await;
    let (second, third) = tokio::join!(primary.standby(), primary.standby());
    let ports = [&primary, &second, &third].map(|server| server.port().to_string());
    let url = format!(
        "host=127.0.0.1,127.0.0.1,127.0.0.1 port={} user=postgres target_session_attrs=read-write",
        ports.join(",")
    );
    // Only the news of the promotion can end the call.
    let pool = pool(
        &url,
        config("three_hosts").silence_timeout(Duration::from_secs(3600)),
    );
    let client = pool.get().await.unwrap();
    primary.freeze();
    let (call, ()) = tokio::join!(ends(client.batch_execute("SELECT 1")), third.promote());
    let error = Error::from(call.unwrap_err());
    assert!(error.to_string().contains("promoted"), "{error}");
    pool.execute("INSERT INTO numbers VALUES (1)", &[])
        .await
        .unwrap();
    // Dropping the cluster would block this thread, while the server waits for a half-done dial
    // that only this thread can finish.
    primary.stop(Shutdown::Immediate).await;
}
