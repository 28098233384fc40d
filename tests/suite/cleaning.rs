//! Each borrower finds the session as the hook left it.

pub mod hooks;
mod prefix;

use mendpool::postgres::{Executor, Pooler};
use mendpool::{Error, ErrorKind, Outcome, PgPool, Postgres};
use testkit::{Cluster, PgBouncer, PgPoolII, eventually};

use crate::sessions::{SLEEP, hooked, single, text};
use crate::support::{backend_pid, cluster, config, has_locks, pool, told, version};

pub const SCHEMA: &str = "CREATE ROLE guest; CREATE ROLE other;
    CREATE FUNCTION become(text) RETURNS text LANGUAGE sql AS
        $$ SELECT set_config('app.tenant', $1, false) $$";
pub const HOOK: &str = "SET lock_timeout = '7s'; SET ROLE guest";
const TENANT: &str = "coalesce(current_setting('app.tenant', true), '')";

/// What a borrower does, an expression that shows it, and the value of that after [`HOOK`].
#[rustfmt::skip]
pub const LEFTOVERS: [(&str, &str, &str); 16] = [
    ("SET ROLE other", "current_user", "guest"),
    ("RESET ROLE", "current_user", "guest"),
    ("SET SESSION AUTHORIZATION other", "session_user", "postgres"),
    ("SET search_path = x", "current_setting('search_path')", "\"$user\", public"),
    ("SET synchronous_commit = off", "current_setting('synchronous_commit')", "on"),
    ("SET lock_timeout = '9s'", "current_setting('lock_timeout')", "7s"),
    ("RESET ALL", "current_setting('lock_timeout')", "7s"),
    ("SET application_name = x", "current_setting('application_name')", "given"),
    ("SET app.tenant = 'x'", TENANT, ""),
    ("SELECT set_config('app.tenant', 'x', false)", TENANT, ""),
    ("SELECT become('x')", TENANT, ""),
    ("SELECT pg_advisory_lock(1)", "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()", "0"),
    ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()", "0"),
    ("CREATE TEMP TABLE scratch ()", "to_regclass('scratch') IS NULL", "true"),
    ("DECLARE c CURSOR WITH HOLD FOR SELECT", "SELECT count(*) FROM pg_cursors WHERE name = 'c'", "0"),
    ("PREPARE p AS SELECT", "SELECT count(*) FROM pg_prepared_statements WHERE from_sql", "0"),
];

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Borrowed,
    Statement,
    Batch,
    Transaction,
    Run,
}

impl Way {
    pub const ALL: [Self; 5] = [
        Self::Borrowed,
        Self::Statement,
        Self::Batch,
        Self::Transaction,
        Self::Run,
    ];

    pub async fn run(self, pool: &PgPool, sql: &str) -> Result<(), Error> {
        match self {
            Self::Borrowed => _ = pool.get().await?.execute_typed(sql, &[]).await?,
            Self::Statement => _ = pool.execute(sql, &[]).await?,
            Self::Batch => pool.batch_execute(&format!("SELECT 1; {sql}")).await?,
            Self::Transaction => {
                let db = pool.scope().set("app.request", 1);
                db.transaction(async |tx| tx.execute(sql, &[]).await)
                    .await?;
            }
            Self::Run => {
                pool.run("run", async |client| client.batch_execute(sql).await)
                    .await?
            }
        }
        Ok(())
    }
}

async fn seen_by_next(pool: &PgPool, expression: &str) -> String {
    text(&pool.get().await.unwrap(), expression).await
}

#[tokio::test]
async fn nothing_that_a_caller_leaves_reaches_the_next() {
    let cluster = Cluster::start().await;
    cluster.sql(SCHEMA).await;
    let bouncer = PgBouncer::start(&cluster, "pool_mode = session").await;
    for (url, pooler) in [
        (cluster.url(), Pooler::None),
        (bouncer.url(), Pooler::Session),
    ] {
        let postgres = hooked(&(url + "?application_name=given"), HOOK).pooler(pooler);
        let pool = single(postgres, config("leftovers"));
        for (deed, expression, when_clean) in LEFTOVERS {
            assert_eq!(pool.status().opened.max(1), 1, "{deed}");
            for way in Way::ALL {
                way.run(&pool, deed).await.unwrap();
                let seen = seen_by_next(&pool, expression).await;
                assert_eq!(seen, when_clean, "{deed}, {way:?}, {pooler:?}");
            }
        }
    }
}

#[tokio::test]
async fn with_cleaning_off_it_stays() {
    let cluster = Cluster::start().await;
    cluster.sql(SCHEMA).await;
    let postgres = hooked(&(cluster.url() + "?application_name=given"), HOOK);
    let pool = single(postgres.clean_on_return(false), config("uncleaned"));
    for (deed, expression, when_clean) in LEFTOVERS {
        pool.batch_execute(deed).await.unwrap();
        // That undoes all of the hook, so the connection is closed.
        let is_clean = deed == "RESET ALL";
        assert_eq!(
            seen_by_next(&pool, expression).await == when_clean,
            is_clean,
            "{deed}"
        );
        pool.reset();
    }
}

#[tokio::test]
async fn a_standby_behind_pgpool_keeps_nothing_either() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    for nodes in [
        [(&primary, 0), (&standby, 1)],
        [(&standby, 1), (&primary, 0)],
    ] {
        let pgpool = PgPoolII::start(&nodes).await;
        let postgres = hooked(&pgpool.url(), "SET lock_timeout = '7s'").pooler(Pooler::Session);
        let pool = single(postgres, config("pgpool_leftovers"));
        let read = "SELECT setting, (SELECT setting FROM pg_settings WHERE name = 'port') \
            FROM pg_settings WHERE name = 'lock_timeout'";
        // pgpool-II keeps queries of the catalog on the primary, but does not look into a view.
        let view = format!("CREATE OR REPLACE VIEW seen (timeout, port) AS {read}");
        primary.sql(&view).await;
        standby.wait_for_replay(&primary).await;
        for deed in ["SET lock_timeout = '9s'", "RESET ALL", "SELECT 1"] {
            pool.batch_execute(deed).await.unwrap();
            let seen = pool.query_one("SELECT * FROM seen", &[]).await.unwrap();
            let on_standby = standby.port().to_string();
            assert_eq!((seen.get(0), seen.get(1)), ("7000", on_standby), "{deed}");
        }
    }
}

#[tokio::test]
async fn a_standby_is_cleaned_though_it_refuses_the_default_isolation_level() {
    let builder = Cluster::builder().setting("default_transaction_isolation", "serializable");
    let primary = builder.start().await;
    let standby = primary.standby().await;
    let bouncer = PgBouncer::start(&standby, "pool_mode = session").await;
    for (url, pooler) in [
        (standby.url(), Pooler::None),
        (bouncer.url(), Pooler::Session),
    ] {
        let pool = single(
            Postgres::new(&url).unwrap().pooler(pooler),
            config("serializable"),
        );
        pool.batch_execute("SET work_mem = '9MB'").await.unwrap();
        let seen = pool.query_one("SHOW work_mem", &[]).await.unwrap();
        assert_eq!((seen.get(0), pool.status().opened), ("4MB", 1));
    }
}

#[tokio::test]
async fn a_lock_is_freed_with_no_next_borrower_and_one_caller_needs_one_connection() {
    let cluster = Cluster::start().await;
    for exercise in [true, false] {
        let config = config("idle_lock").check_timeout(std::time::Duration::from_secs(60));
        let pool = pool(&cluster.url(), config.exercise_on_return(exercise));
        for _ in 0..50 {
            pool.batch_execute("SELECT pg_advisory_lock(1)")
                .await
                .unwrap();
        }
        eventually("the lock is free", || has_locks(&cluster, 0)).await;
        assert_eq!((pool.status().opened, pool.status().size), (1, 1));
    }
}

#[tokio::test]
async fn cleaning_burns_no_cached_sequence_values() {
    let cluster = Cluster::start().await;
    cluster.sql("CREATE SEQUENCE ids CACHE 100").await;
    let pool = pool(&cluster.url(), config("sequences").max_size(1));
    for id in ["1", "2"] {
        assert_eq!(seen_by_next(&pool, "nextval('ids')").await, id);
    }
}

#[tokio::test]
async fn a_scope_cannot_take_the_logins_role() {
    let cluster = cluster().await;
    cluster.sql(SCHEMA).await;
    let pool = single(hooked(&cluster.url(), HOOK), config("role_none"));
    let refused = (ErrorKind::Config, Outcome::NotApplied);
    for db in [
        pool.scope(),
        pool.scope().shared(),
        pool.scope().replicas(&pool),
    ] {
        let db = db.set("role", "other").set("Role", "none");
        assert_eq!(told(db.query("TABLE numbers", &[]).await), refused);
        let read = db.transaction(async |tx| tx.query("TABLE numbers", &[]).await);
        assert_eq!(told(read.await), refused);
    }
}

#[tokio::test]
async fn a_promotion_that_only_the_cleaning_hears_of_replaces_the_connection() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let pool = single(
        hooked(&standby.url(), "SET work_mem = '9MB'"),
        config("promoted_in_loan"),
    );
    let client = pool.get().await.unwrap();
    let before = backend_pid(&client).await;
    standby.promote().await;
    drop(client);
    // The next borrower may share the cleaning's request. PostgreSQL 13 does not report a promotion.
    backend_pid(&pool.get().await.unwrap()).await;
    let is_replaced = backend_pid(&pool.get().await.unwrap()).await != before;
    assert_eq!(is_replaced, version(&standby).await >= 14);
}

#[tokio::test]
async fn a_connection_that_cannot_be_cleaned_is_closed() {
    let cluster = Cluster::start().await;
    for fault in ["SELECT 1 / 0", SLEEP] {
        let schema = format!(
            "DROP SEQUENCE IF EXISTS runs; CREATE SEQUENCE runs;
            CREATE OR REPLACE FUNCTION set_up() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
                IF nextval('runs') = 2 THEN EXECUTE '{fault}'; END IF;
                SET lock_timeout = '7s';
            END $$"
        );
        cluster.sql(&schema).await;
        let pool = single(
            hooked(&cluster.url(), "SELECT set_up()"),
            config("uncleanable"),
        );
        let first = backend_pid(&pool.get().await.unwrap()).await;
        let client = pool.get().await.unwrap();
        let second = backend_pid(&client).await;
        assert_ne!(first, second);
        assert_eq!(text(&client, "current_setting('lock_timeout')").await, "7s");
        eventually("the first backend is gone", || async {
            cluster.backend_pids().await == [second]
        })
        .await;
        assert_eq!(pool.status().resets, 0);
    }
}

#[tokio::test]
async fn cleaning_restores_the_role_that_the_session_began_with() {
    let cluster = Cluster::start().await;
    cluster
        .sql("CREATE ROLE guest; CREATE USER app IN ROLE guest; ALTER USER app SET role = guest")
        .await;
    let url = cluster.url();
    for postgres in [
        hooked(&url, "SET ROLE guest"),
        Postgres::new(&format!("{url}?options=-c%20role%3Dguest")).unwrap(),
        Postgres::new(&format!("{url}?user=app")).unwrap(),
    ] {
        let pool = single(postgres, config("first_role"));
        for _ in 0..2 {
            let client = pool.get().await.unwrap();
            assert_eq!(text(&client, "current_user").await, "guest");
            client.batch_execute("SET ROLE NONE").await.unwrap();
        }
        assert_eq!(pool.status().opened, 1);
    }
}

#[tokio::test]
async fn cleaning_keeps_the_statement_cache_also_on_a_standby() {
    let primary = Cluster::start().await;
    primary
        .sql("CREATE TYPE mood AS ENUM ('fine'); CREATE TYPE size AS ENUM ('big')")
        .await;
    let standby = primary.standby().await;
    let prepared_at =
        "SELECT prepare_time FROM pg_prepared_statements WHERE statement = 'SELECT 1'";
    for (url, hook) in [
        (primary.url(), ""),
        (primary.url(), "SET default_transaction_read_only = on"),
        (standby.url(), ""),
    ] {
        let pool = single(hooked(&url, hook), config("kept_cache"));
        let mut times = Vec::new();
        // Each new type is looked up by statements that the driver keeps to itself.
        for lookup in ["SELECT NULL::mood", "SELECT NULL::size"] {
            let client = pool.get().await.unwrap();
            client.query(lookup, &[]).await.unwrap();
            let statement = client.prepare_cached("SELECT 1").await.unwrap();
            client.query(&statement, &[]).await.unwrap();
            times.push(text(&client, prepared_at).await);
            client
                .batch_execute("BEGIN; SELECT 1 / 0")
                .await
                .unwrap_err();
        }
        assert_eq!(times[0], times[1]);
        assert_eq!((pool.status().opened, pool.status().resets), (1, 0));
    }
}
