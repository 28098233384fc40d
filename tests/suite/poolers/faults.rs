//! What a pooler's refusals, errors and silences mean.

use std::time::Duration;

use mendpool::postgres::{Pooler, Tx};
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Error, ErrorKind, PgPool, Pool, Postgres};
use testkit::{Cluster, Ledger, Mode, PgBouncer, PgPoolII, Proxy, Rules, StandIn, eventually};
use tokio::task::JoinSet;

use crate::support::{
    INSERT, cluster, config, drop_at, ends, pool, scrape, waiting_in, warm, within_polls,
};

const SHORT: Duration = Duration::from_millis(300);

fn watchful(url: &str, pooler: Option<Pooler>) -> PgPool {
    let postgres = pooler
        .into_iter()
        .fold(Postgres::new(url).unwrap(), Postgres::pooler);
    Pool::with_backend(postgres, config("watchful").check_after_silence(SHORT)).unwrap()
}

#[tokio::test]
async fn a_declared_proxy_leaves_the_watchdog_its_evidence() {
    let cluster = cluster().await;
    let neon = StandIn::start(cluster.addr(), Rules::Neon).await;
    let bouncer = PgBouncer::start_1_24(&cluster, "pool_mode = session").await;
    for (front, pooler) in [
        (neon.addr(), Pooler::None),
        (bouncer.addr(), Pooler::Session),
    ] {
        let proxy = Proxy::start(front).await;
        let pool = watchful(&proxy.url(), Some(pooler));
        let client = pool.get().await.unwrap();
        client.batch_execute("SELECT pg_sleep(3)").await.unwrap();
        proxy.black_hole();
        let error = ends(client.batch_execute("SELECT 1")).await.unwrap_err();
        assert!(format!("{error:?}").contains("waiting for us"), "{error:?}");
    }
}

/// With the primary as its last node, pgpool-II announces the true process id.
async fn reads_on_a_standby() -> (PgPoolII, Cluster, Cluster) {
    let primary = cluster().await;
    let standby = primary.standby().await;
    let pgpool = PgPoolII::start(&[(&standby, 1), (&primary, 0)]).await;
    (pgpool, standby, primary)
}

/// pgpool-II sends a call of a volatile function to the primary, but does not look into a view.
async fn create_slow_view(primary: &Cluster, standby: &Cluster, seconds: u32) {
    let view = format!("CREATE VIEW slow AS SELECT pg_is_in_recovery() FROM pg_sleep({seconds})");
    primary.sql(&view).await;
    standby.wait_for_replay(primary).await;
}

#[tokio::test]
async fn a_slow_read_on_a_standby_of_pgpool_is_left_alone() {
    let (pgpool, standby, primary) = reads_on_a_standby().await;
    create_slow_view(&primary, &standby, 5).await;
    let read = async |pooler| {
        let pool = watchful(&pgpool.url(), pooler);
        let on_standby: bool = pool
            .query_one("SELECT * FROM slow", &[])
            .await
            .unwrap()
            .get(0);
        assert_eq!((on_standby, pool.status().resets), (true, 0));
    };
    tokio::join!(read(None), read(Some(Pooler::Session)));
}

#[tokio::test]
async fn a_read_on_a_standby_of_pgpool_can_be_cancelled() {
    let (pgpool, standby, primary) = reads_on_a_standby().await;
    create_slow_view(&primary, &standby, 600).await;
    let url = format!("{}?target_session_attrs=read-write", pgpool.url());
    let pool = pool(&url, config("pgpool_cancel"));
    let client = pool.get().await.unwrap();
    let cancel = async {
        waiting_in(&standby, "PgSleep", 1).await;
        client.cancel_handle().cancel().await.unwrap();
    };
    let (read, ()) = tokio::join!(ends(client.batch_execute("SELECT * FROM slow")), cancel);
    assert_eq!(read.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));

    let read = pool.query("SELECT * FROM slow", &[]);
    drop_at(read, waiting_in(&standby, "PgSleep", 1)).await;
    waiting_in(&standby, "PgSleep", 0).await;
    assert_eq!(pool.status().resets, 0);
}

#[tokio::test]
async fn a_standby_of_pgpool_does_not_answer_for_the_primarys_session() {
    let (pgpool, _standby, _primary) = reads_on_a_standby().await;
    // After a hook the pool asks whether that has made the session read-only.
    let postgres = Postgres::new(&pgpool.url()).unwrap();
    let postgres = postgres.on_connect(|_| Box::pin(async { Ok(()) }));
    let pool = Pool::with_backend(postgres, config("pgpool_role").max_size(1)).unwrap();
    let leak = "SET default_transaction_read_only = on";
    pool.get().await.unwrap().batch_execute(leak).await.unwrap();
    let write = pool.execute("INSERT INTO numbers VALUES (1)", &[]).await;
    assert_eq!(write.unwrap(), 1);
}

#[tokio::test]
async fn an_idle_connection_that_the_pooler_ends_closes_alone() {
    let cluster = cluster().await;
    let odyssey = StandIn::start(cluster.addr(), Rules::Odyssey).await;
    let pool = pool(&odyssey.url(), config("idle_08006").max_size(4));
    warm(&pool, 4).await;
    odyssey.end_an_idle_client();
    eventually("it is closed", || async { pool.status().closed > 0 }).await;
    warm(&pool, 4).await;
    assert_eq!((pool.status().closed, pool.status().resets), (1, 0));
}

#[tokio::test]
async fn pgdog_gets_no_query_that_mixes_set_with_other_commands() {
    let cluster = cluster().await;
    let pgdog = StandIn::start(cluster.addr(), Rules::PgDog).await;
    let proxy = Proxy::start(pgdog.addr()).await;
    let pool = pool(&proxy.url(), config("pgdog").max_size(1));
    pool.create_commit_table().await.unwrap();
    let db = pool.scope().set("synchronous_commit", "local");
    for sql in [
        "SET LOCAL app.a = 1; SET LOCAL app.b = 2",
        "SET TRANSACTION READ WRITE",
        "RESET app.a",
    ] {
        let first = db.transaction(async |tx| tx.batch_execute(sql).await);
        first.await.expect(sql);
    }

    // The connection takes a new row in the commit table on the way, and the last write is settled.
    let client = db.exactly_once().get().await.unwrap();
    let sets = "SET LOCAL app.a = 1; RESET app.b";
    client.batch_execute(sets).await.unwrap();
    for n in 0..260_i64 {
        client.execute(INSERT, &[&n]).await.unwrap();
    }
    proxy.drop_reply_to(b"COMMIT AND CHAIN");
    client.execute(INSERT, &[&260_i64]).await.unwrap();
    assert_eq!(cluster.numbers().await, Vec::from_iter(0..=260));
}

#[tokio::test]
async fn a_refusal_that_waiting_will_not_mend_fails_at_once() {
    let proxy = Proxy::start(([127, 0, 0, 1], testkit::free_port()).into()).await;
    for (code, message) in [
        ("XX000", "(ENOTFOUND) tenant/user postgres.abc not found"),
        ("XX000", "Tenant or user not found"),
        ("XX000", "SSL connection is required"),
        ("XX000", "Address not in tenant allow_list: {192, 0, 2, 1}"),
        (
            "XX000",
            "connection is insecure (try using `sslmode=require`)",
        ),
        ("XX000", "Endpoint ID is not specified."),
        (
            "XX000",
            "This IP address 192.0.2.1 is not allowed to connect",
        ),
        ("XX000", "endpoint cannot be found"),
        ("08004", "only TLS connections are allowed"),
        ("08P01", "SSL is required"),
        ("58000", "No pool configured for database: \"app\""),
    ] {
        proxy.on_connect(Mode::Reject { code, message });
        let pool = pool(&proxy.url(), config("proxy_refusal"));
        let error = pool.get().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LoginRefused, "{error}");
        assert_eq!(pool.status().acquire_timeouts, 0);
    }
}

/// `reach_limit` runs once the pool has one connection.
async fn assert_limit(name: &str, url: &str, reach_limit: impl FnOnce()) {
    let pool = pool(url, config(name));
    let held = pool.get().await.unwrap();
    reach_limit();
    let refused = eventually("a dial fails", || async {
        pool.status().connect_errors > 0
    });
    drop_at(pool.get(), refused).await;
    assert_eq!(
        pool.get_timeout(SHORT).await.unwrap_err().kind(),
        ErrorKind::Busy
    );
    let labels = [("pool", name), ("reason", "too_many_connections")];
    let counted = scrape(name).sum("mendpool_connect_errors_total", &labels);
    assert!(counted > 0.0, "{name}");
    drop(held);
}

#[tokio::test]
async fn a_poolers_limit_counts_as_too_many_connections() {
    let cluster = cluster().await;
    for limit in [
        "max_client_conn",
        "max_db_client_connections",
        "max_user_client_connections",
    ] {
        // An administrator is exempt.
        let ini = format!("admin_users =\n{limit} = 1");
        let bouncer = PgBouncer::start_1_24(&cluster, &ini).await;
        assert_limit(limit, &bouncer.url(), || {}).await;
    }
    for (name, message) in [
        ("supavisor_limit", "Max client connections reached"),
        (
            "supavisor_sessions",
            "(EMAXCONNSESSION) max clients reached in session mode",
        ),
    ] {
        let (proxy, code) = (Proxy::start(cluster.addr()).await, "XX000");
        assert_limit(name, &proxy.url(), || {
            proxy.on_connect(Mode::Reject { code, message })
        })
        .await;
    }
}

/// The pooler has no backend to spare, so the watchdog cannot look at the write before it cancels.
#[tokio::test]
async fn a_dropped_write_is_cancelled_behind_a_full_session_pooler() {
    let cluster = cluster().await;
    let bouncer = PgBouncer::start(&cluster, "pool_mode = session\ndefault_pool_size = 1").await;
    let postgres = Postgres::new(&bouncer.url())
        .unwrap()
        .pooler(Pooler::Session);
    let pool = Pool::with_backend(postgres, config("full_sessions").max_size(1)).unwrap();
    let write = pool.execute("INSERT INTO numbers SELECT 1 FROM pg_sleep(600)", &[]);
    drop_at(write, waiting_in(&cluster, "PgSleep", 1)).await;
    waiting_in(&cluster, "PgSleep", 0).await;
    assert!(cluster.log().contains("canceling statement"));
}

/// Returns the number that the server says it has stored.
async fn write(pool: &PgPool, n: i64) -> Result<i64, Error> {
    const SQL: &str = "INSERT INTO numbers VALUES ($1) RETURNING n";
    let in_transaction = async |tx: &Tx<'_>| Ok(tx.client().query_one(SQL, &[&n]).await?);
    let row = match n % 3 {
        0 => pool.query_one(SQL, &[&n]).await?,
        1 => pool.get().await?.query_one(SQL, &[&n]).await?,
        _ => pool.transaction::<_, Error, _>(in_transaction).await?,
    };
    Ok(row.get(0))
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_that_are_dropped_anywhere_disturb_no_other() {
    let cluster = cluster().await;
    let lossy = StandIn::start(cluster.addr(), Rules::OldSupavisor).await;
    let pool = pool(&lossy.url(), config("dropped_anywhere").max_size(4));
    let (ledger, mut writers) = (Ledger::<()>::default(), JoinSet::new());
    for seed in 0..6 {
        let (pool, ledger) = (pool.clone(), ledger.clone());
        let mut random = fastrand::Rng::with_seed(seed);
        writers.spawn(async move {
            for _ in 0..200 {
                let call = ledger.write(async |n| {
                    assert_eq!(write(&pool, n).await.unwrap(), n);
                    Ok(())
                });
                let _ = within_polls(random.usize(1..12), call).await;
            }
        });
    }
    ends(writers.join_all()).await;
    let audit = ledger.assert_agrees_with(&cluster).await;
    assert_eq!(lossy.losses(), 0);
    assert!(
        audit.acknowledged > 100 && audit.unanswered > 100,
        "{audit:?}"
    );
}
