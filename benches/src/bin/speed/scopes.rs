//! What a scope's terms cost, against the same work done another way.

use anyhow::{Result, bail, ensure};
use bench::peer::{ECHO, Kind, Peer};
use bench::report::{Samples, millis, table};
use mendpool::PgPool;
use testkit::Proxy;

use crate::calls::{CONNECTIONS, Link};
use crate::load::turn;
use crate::{Bench, plain};

const TASKS: usize = 64;
const SET_TENANT: &str = "SELECT set_config('app.tenant', $1, true)";
const INSERT: &str = "INSERT INTO numbers VALUES ($1)";

#[derive(Clone, Copy)]
pub enum Way {
    ReadOnlyScope,
    DeadpoolByHand,
    ExactlyOnce,
    PlainTransaction,
    SharedScope,
    DeadpoolCached,
}

/// Our way of making the call, and the one that it is compared with.
pub type Pair = [Way; 2];

pub const TENANT_READ: Pair = [Way::ReadOnlyScope, Way::DeadpoolByHand];
pub const WRITE: Pair = [Way::ExactlyOnce, Way::PlainTransaction];
pub const SHARED_READ: Pair = [Way::SharedScope, Way::DeadpoolCached];

#[derive(Clone)]
struct Pools {
    ours: PgPool,
    deadpool: deadpool_postgres::Pool,
}

pub async fn compare(bench: &Bench<'_>, pair: Pair, link: Link) -> Result<()> {
    let relay = Proxy::start(bench.cluster.addr()).await;
    let (url, over) = link.through(&relay, bench.cluster.url(), bench.options.delay);
    println!("{TASKS} at a time on {CONNECTIONS} connections, {over}.\n");
    let build = |kind: Kind| kind.build(&plain(url.clone()), CONNECTIONS);
    let (Peer::Mendpool(ours), Peer::Deadpool(deadpool)) =
        (build(Kind::Mendpool)?, build(Kind::Deadpool)?)
    else {
        bail!("the pools are of the wrong kind");
    };
    ours.create_commit_table().await?;
    let table_sql = "CREATE TABLE IF NOT EXISTS numbers (n int8)";
    ours.execute(table_sql, &[]).await?;
    let pools = Pools { ours, deadpool };

    let measure = async |&way: &Way| {
        let pools = pools.clone();
        let call = move |n| way.call(pools.clone(), n);
        turn(TASKS, bench.options.length, call).await
    };
    for way in &pair {
        let _warm_up = measure(way).await?;
    }
    let results = bench.alternate(&pair, measure).await?;
    let rows = pair.iter().zip(&results).map(|(way, turns)| {
        vec![
            way.about().to_owned(),
            Samples::of(turns, |t| t.per_second).show(0),
            format!("{:.3}", Samples::of(turns, |t| millis(t.p50)).median()),
            format!("{:.3}", Samples::of(turns, |t| millis(t.p99)).median()),
            Samples::ratio(&results[0], turns, |t| t.per_second).show(2),
        ]
    });
    let header = ["Way", "Calls/s", "p50, ms", "p99, ms", "The first ÷ this"];
    table(&header, rows);
    Ok(())
}

impl Way {
    fn about(self) -> &'static str {
        match self {
            Self::ReadOnlyScope => "a read-only scope with one setting",
            Self::DeadpoolByHand => "deadpool: BEGIN, set_config, the statement, COMMIT",
            Self::ExactlyOnce => "a transaction of one INSERT, exactly once",
            Self::PlainTransaction => "the same in `pool.transaction`",
            Self::SharedScope => "a shared scope",
            Self::DeadpoolCached => "deadpool: the cached statement, unchecked",
        }
    }

    async fn call(self, pools: Pools, n: i64) -> Result<()> {
        let pool = &pools.ours;
        match self {
            Self::ReadOnlyScope => {
                let db = pool.scope().read_only().set("app.tenant", n);
                ensure!(db.query_one(ECHO, &[&n]).await?.get::<_, i64>(0) == n);
            }
            Self::DeadpoolByHand => {
                let mut client = pools.deadpool.get().await?;
                let tx = client.transaction().await?;
                let set = tx.prepare_cached(SET_TENANT).await?;
                tx.execute(&set, &[&n.to_string()]).await?;
                let row = tx.query_one(&tx.prepare_cached(ECHO).await?, &[&n]).await?;
                ensure!(row.get::<_, i64>(0) == n);
                tx.commit().await?;
            }
            Self::ExactlyOnce => {
                let db = pool.scope().exactly_once();
                db.transaction(async |tx| tx.execute(INSERT, &[&n]).await)
                    .await?;
            }
            Self::PlainTransaction => {
                let work = pool.transaction(async |tx| {
                    anyhow::Ok(tx.execute(&tx.prepare_cached(INSERT).await?, &[&n]).await?)
                });
                work.await?;
            }
            Self::SharedScope => {
                let db = pool.scope().shared();
                ensure!(db.query_one(ECHO, &[&n]).await?.get::<_, i64>(0) == n);
            }
            Self::DeadpoolCached => {
                let client = pools.deadpool.get().await?;
                let statement = client.prepare_cached(ECHO).await?;
                ensure!(client.query_one(&statement, &[&n]).await?.get::<_, i64>(0) == n);
            }
        }
        Ok(())
    }
}
