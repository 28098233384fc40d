//! The same work through every pooler, declared in every way that is true of it.

use std::io::Cursor;

use futures_util::future::{join_all, try_join_all};
use futures_util::{SinkExt, TryStreamExt};
use mendpool::postgres::Pooler;
use mendpool::tokio_postgres::IsolationLevel::Serializable;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::types::Kind;
use mendpool::tokio_postgres::{Client, Row};
use mendpool::{Error, ErrorKind, Outcome, PgPool, Pool, Postgres};
use testkit::{Cluster, PgBouncer, PgPoolII, Rules, Shutdown, StandIn};

use crate::support::{INSERT, Writers, cluster, config, ends};

const TYPES: &str = "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE size AS ENUM ('big'); \
    CREATE TYPE pair AS (a int, b size); CREATE TYPE hue AS ENUM ('red'); \
    CREATE TABLE copied (t text)";

type Declaration = fn(Postgres) -> Postgres;

const UNDECLARED: Declaration = |postgres| postgres;
const NONE: Declaration = |postgres| postgres.pooler(Pooler::None);
const SESSION: Declaration = |postgres| postgres.pooler(Pooler::Session);
const TRANSACTION: Declaration = |postgres| postgres.pooler(Pooler::Transaction);
const TRACKING: Declaration = |postgres| postgres.pooler_supports_prepared_statements(true);

fn assert_echo(row: &Row, n: i64, custom_type: &str) {
    assert_eq!(row.get::<_, i64>(0), n);
    let found = row.columns()[1].type_();
    assert_eq!(found.name(), custom_type);
    assert!(matches!(found.kind(), Kind::Enum(_) | Kind::Composite(_)));
}

async fn own_calls(pool: &PgPool) {
    let worker = async |n: i64| {
        for _ in 0..5 {
            let row = pool.query_one("SELECT $1::int8, 'calm'::mood", &[&n]).await;
            assert_echo(&row.unwrap(), n, "mood");
            let refusal = pool.execute("SELECT 1 / ($1::int8 * 0)", &[&n]).await;
            assert_eq!(refusal.unwrap_err().outcome(), Outcome::NotApplied);
            // Each row keeps its statement, which is then closed under another caller.
            let rows = pool.transaction(async |tx| {
                let cached = tx
                    .prepare_cached("SELECT $1::int8, (1, 'big')::pair")
                    .await?;
                let fresh = tx
                    .client()
                    .query_one("SELECT $1::int8, 'big'::size", &[&n])
                    .await?;
                Ok::<_, Error>((tx.client().query_one(&cached, &[&n]).await?, fresh))
            });
            let (cached, fresh) = rows.await.unwrap();
            let undone = pool
                .transaction(async |tx| Ok::<_, Error>(tx.batch_execute("SELECT 1 / 0").await?));
            assert_eq!(undone.await.unwrap_err().kind(), ErrorKind::Statement);
            assert_echo(&cached, n, "pair");
            assert_echo(&fresh, n, "size");
        }
    };
    join_all((0..6).map(worker)).await;
}

/// Each way in which the pool puts statements of its own around the work.
async fn scoped_calls(cluster: &Cluster, pool: &PgPool) {
    const ADD: &str = "INSERT INTO numbers VALUES (current_setting('app.n')::int8)";
    const LOOK: &str = "SELECT current_setting('app.n')";
    cluster.sql("TRUNCATE numbers").await;
    pool.create_commit_table().await.unwrap();
    let db = pool.scope().set("app.n", 1);
    for db in [db.clone(), db.clone().exactly_once()] {
        db.execute(ADD, &[]).await.unwrap();
        db.batch_execute(ADD).await.unwrap();
        let savepoints_first = db.transaction(async |tx| {
            let undone = tx.savepoint(async |tx| tx.batch_execute("SELECT 1 / 0").await);
            undone.await.unwrap_err();
            tx.savepoint(async |tx| tx.execute(ADD, &[]).await).await
        });
        savepoints_first.await.unwrap();
        let savepoint_later = db.transaction(async |tx| {
            tx.batch_execute(ADD).await?;
            tx.savepoint(async |tx| tx.execute(ADD, &[]).await).await
        });
        savepoint_later.await.unwrap();
        db.transaction(async |_| Ok::<_, Error>(())).await.unwrap();
    }
    let reads = db.read_only();
    for reads in [reads.clone(), reads.isolation_level(Serializable)] {
        let inside = reads.transaction(async |tx| tx.query_one(LOOK, &[]).await);
        for row in [inside.await, reads.query_one(LOOK, &[]).await] {
            assert_eq!(row.unwrap().get::<_, &str>(0), "1");
        }
    }
    assert_eq!((pool.status().retries, pool.status().closed), (0, 0));
    let bad = pool.scope().set("app.n", 1).set("no_such", 1);
    let error = bad.execute(ADD, &[]).await.unwrap_err();
    assert!(error.to_string().contains("cannot set"), "{error}");
    // With a standby, pgpool-II now and then loses the setting's own error.
    let error = bad.batch_execute(ADD).await.unwrap_err();
    assert_eq!(error.outcome(), Outcome::NotApplied, "{error}");
    assert_eq!(cluster.numbers().await, [1; 10]);
}

/// What a borrower prepared and looked up still holds after the pool's own calls.
async fn a_borrower_around_own_calls(pool: &PgPool) {
    pool.resize(1).unwrap();
    let client = pool.get().await.unwrap();
    let kept = client
        .prepare("SELECT $1::int8, 'big'::size")
        .await
        .unwrap();
    drop(client);
    own_calls(pool).await;
    let client = pool.get().await.unwrap();
    assert_echo(
        &client.query_one(&kept, &[&1_i64]).await.unwrap(),
        1,
        "size",
    );
    let unmet = client.query_one("SELECT $1::int8, 'red'::hue", &[&2_i64]);
    assert_echo(&unmet.await.unwrap(), 2, "hue");
    assert_eq!(pool.status().opened, 1);
}

async fn pipelines(client: &Client) {
    let echo = client.prepare("SELECT $1::int8").await.unwrap();
    let ask = async |n: i64| Ok::<i64, Error>(client.query_one(&echo, &[&n]).await?.get(0));
    assert_eq!(try_join_all([1, 2, 3].map(ask)).await.unwrap(), [1, 2, 3]);
    let (probed, answer) = tokio::join!(biased; client.check_connection(), ask(4));
    assert_eq!((probed.unwrap(), answer.unwrap()), ((), 4));
    let refusal = client.batch_execute("SELECT 1 / 0").await.unwrap_err();
    assert_eq!(refusal.code(), Some(&SqlState::DIVISION_BY_ZERO));
    assert_eq!(ask(5).await.unwrap(), 5);
}

async fn portals(client: &mut Client) {
    let transaction = client.transaction().await.unwrap();
    let numbers = "SELECT generate_series(1, 9)";
    let portal = transaction.bind(numbers, &[]).await.unwrap();
    for first in [1, 4] {
        let rows = transaction.query_portal(&portal, 3).await.unwrap();
        assert_eq!((rows.len(), rows[0].get(0)), (3, first));
        transaction.execute("SELECT 1", &[]).await.unwrap();
    }
    let other = transaction.bind(numbers, &[]).await.unwrap();
    drop((transaction, portal, other));
    client.execute("SELECT 1", &[]).await.unwrap();
}

async fn copies(client: &Client) {
    let mut sink = Box::pin(client.copy_in("COPY copied FROM STDIN").await.unwrap());
    // More than one read of the socket takes.
    let lines = format!("{}\n", "a line ".repeat(40)).repeat(500);
    sink.send(Cursor::new(lines.clone())).await.unwrap();
    assert_eq!(sink.as_mut().finish().await.unwrap(), 500);

    let copy = client.copy_out("COPY (DELETE FROM copied RETURNING t) TO STDOUT");
    let chunks: Vec<_> = copy.await.unwrap().try_collect().await.unwrap();
    assert_eq!(chunks.concat(), lines.as_bytes());
}

/// A known flaw of pgpool-II.
#[derive(PartialEq)]
enum Flaw {
    /// The driver's COPY fails, with or without a pool.
    NoCopy,
    /// When its primary goes down it may leave a call unanswered for good. In transaction mode the
    /// pool has no evidence to end that on.
    Stalls,
}

/// What each writer was told agrees with the table, both ways.
async fn restarts(cluster: &Cluster, pool: &PgPool) {
    cluster.sql("TRUNCATE numbers").await;
    let writers = Writers::start_with(pool, async |pool, n| {
        let with_enum = "INSERT INTO numbers VALUES ($1) RETURNING 'calm'::mood";
        let transaction =
            pool.transaction(async |tx| Ok::<_, Error>(tx.execute(INSERT, &[&n]).await?));
        match n % 2 {
            0 => _ = pool.query_one(with_enum, &[&n]).await?,
            _ => _ = transaction.await?,
        }
        Ok(())
    })
    .await;
    for mode in [Shutdown::Fast, Shutdown::Immediate] {
        cluster.restart(mode).await;
        writers.progress().await;
    }
    let outcomes = writers.finish().await;
    outcomes.ledger.assert_agrees_with(cluster).await;
    for error in &outcomes.errors {
        let kind = error.downcast_ref().map(Error::kind);
        assert_eq!(kind, Some(ErrorKind::OutcomeUnknown), "{error}");
    }
}

/// `front` starts the pooler, and returns its URL and whatever keeps it running.
async fn serves<P>(
    declarations: &[Declaration],
    flaws: &[Flaw],
    front: impl AsyncFnOnce(&Cluster) -> (String, P),
) -> P {
    let cluster = cluster().await;
    cluster.sql(TYPES).await;
    let (url, pooler) = front(&cluster).await;
    let build = |declare: Declaration| {
        let postgres = declare(Postgres::new(&url).unwrap());
        Pool::with_backend(postgres, config("everywhere").max_size(4)).unwrap()
    };
    for &declare in declarations {
        let pool = build(declare);
        ends(own_calls(&pool)).await;
        let mut client = pool.get().await.unwrap();
        ends(pipelines(&client)).await;
        ends(portals(&mut client)).await;
        if !flaws.contains(&Flaw::NoCopy) {
            ends(copies(&client)).await;
        }
        drop(client);
        let status = pool.status();
        assert_eq!((status.retries, status.closed), (0, 0), "{status:?}");
        ends(scoped_calls(&cluster, &build(declare))).await;
        ends(a_borrower_around_own_calls(&build(declare))).await;
    }
    if !flaws.contains(&Flaw::Stalls) {
        restarts(&cluster, &build(UNDECLARED)).await;
    }
    restarts(&cluster, &build(declarations[1])).await;
    pooler
}

const PER_TRANSACTION: &str =
    "default_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 1";
const PER_SESSION: &str = "pool_mode = session\nserver_login_retry = 1";

#[tokio::test]
async fn pgbouncer_1_18_in_transaction_mode() {
    serves(&[UNDECLARED, TRANSACTION], &[], async |cluster| {
        let bouncer = PgBouncer::start(cluster, PER_TRANSACTION).await;
        (bouncer.url(), bouncer)
    })
    .await;
}

#[tokio::test]
async fn pgbouncer_1_24_in_transaction_mode() {
    serves(&[UNDECLARED, TRACKING, TRANSACTION], &[], async |cluster| {
        let bouncer = PgBouncer::start_1_24(cluster, PER_TRANSACTION).await;
        (bouncer.url(), bouncer)
    })
    .await;
}

#[tokio::test]
async fn pgbouncer_1_18_in_session_mode() {
    serves(&[UNDECLARED, SESSION, TRANSACTION], &[], async |cluster| {
        let bouncer = PgBouncer::start(cluster, PER_SESSION).await;
        (bouncer.url(), bouncer)
    })
    .await;
}

#[tokio::test]
async fn pgbouncer_1_24_in_session_mode() {
    serves(&[UNDECLARED, SESSION, TRACKING], &[], async |cluster| {
        let bouncer = PgBouncer::start_1_24(cluster, PER_SESSION).await;
        (bouncer.url(), bouncer)
    })
    .await;
}

#[tokio::test]
async fn pgpool_with_one_node() {
    serves(
        &[UNDECLARED, SESSION, TRANSACTION],
        &[Flaw::NoCopy],
        async |cluster| {
            let pgpool = PgPoolII::start(&[(cluster, 1)]).await;
            (pgpool.url(), pgpool)
        },
    )
    .await;
}

/// pgpool-II begins a transaction on every node, and sends a batch to the primary alone.
#[tokio::test]
async fn no_transaction_stays_open_on_a_standby_of_pgpool() {
    let cluster = cluster().await;
    let standby = cluster.standby().await;
    let pgpool = PgPoolII::start(&[(&cluster, 0), (&standby, 1)]).await;
    let postgres = SESSION(Postgres::new(&pgpool.url()).unwrap()).clean_on_return(false);
    let pool = Pool::with_backend(postgres, config("pgpool_nodes").max_size(1)).unwrap();
    pool.create_commit_table().await.unwrap();
    let open = "SELECT count(*) FROM pg_stat_activity WHERE xact_start IS NOT NULL \
        AND backend_type = 'client backend' AND pid <> pg_backend_pid()";
    let db = pool.scope();
    for db in [
        db.clone().set("app.n", 1),
        db.clone().exactly_once(),
        db.read_only().isolation_level(Serializable),
    ] {
        let assert_closed = async || assert_eq!(standby.value::<i64>(open).await, 0, "{db:?}");
        db.execute("SELECT 1", &[]).await.unwrap();
        assert_closed().await;
        db.batch_execute("SELECT 1").await.unwrap();
        assert_closed().await;
        db.transaction(async |_| Ok::<_, Error>(())).await.unwrap();
        assert_closed().await;
    }
}

#[tokio::test]
async fn pgpool_with_a_standby() {
    let flaws = [Flaw::NoCopy, Flaw::Stalls];
    serves(&[UNDECLARED, SESSION], &flaws, async |cluster| {
        let standby = cluster.standby().await;
        let pgpool = PgPoolII::start(&[(cluster, 0), (&standby, 1)]).await;
        (pgpool.url(), (pgpool, standby))
    })
    .await;
}

async fn stand_in_serves(rules: Rules, declarations: &[Declaration]) {
    let stand_in = serves(declarations, &[], async |cluster| {
        let stand_in = StandIn::start(cluster.addr(), rules).await;
        (stand_in.url(), stand_in)
    });
    assert_eq!(stand_in.await.losses(), 0);
}

#[tokio::test]
async fn a_stand_in_for_supavisor() {
    stand_in_serves(Rules::Supavisor, &[UNDECLARED, TRANSACTION]).await;
}

#[tokio::test]
async fn a_stand_in_for_an_older_supavisor() {
    stand_in_serves(Rules::OldSupavisor, &[UNDECLARED, TRANSACTION]).await;
}

#[tokio::test]
async fn a_stand_in_for_odyssey() {
    stand_in_serves(Rules::Odyssey, &[UNDECLARED, TRANSACTION]).await;
}

#[tokio::test]
async fn a_stand_in_for_pgdog() {
    stand_in_serves(Rules::PgDog, &[UNDECLARED, TRANSACTION]).await;
}

#[tokio::test]
async fn a_stand_in_for_neon() {
    stand_in_serves(Rules::Neon, &[UNDECLARED, NONE, SESSION]).await;
}
