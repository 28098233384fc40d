//! What a scope's terms cost, against the same work done another way.

use anyhow::{Result, bail, ensure};
use bench::peer::{ECHO, Kind, Peer};
use bench::report::{Samples, millis, table};
use deadpool_postgres::{Client, Transaction};
use mendpool::PgPool;
use mendpool::postgres::Scope;
use testkit::Proxy;

use crate::calls::{CONNECTIONS, Link};
use crate::load::turn;
use crate::{Bench, notes, plain};

const TENANTS: usize = 64;
const SET_TENANT: &str = "SELECT set_config('app.tenant', $1, true)";
const INSERT: &str = "INSERT INTO numbers VALUES ($1)";
const WRITES_PER_TRANSACTION: usize = 3;

#[derive(Clone, Copy)]
pub enum Job {
    TenantRead,
    TenantWrite,
    /// Ours is exactly once, and deadpool's plain.
    Transaction,
    SharedRead,
    /// A tenant's read through generated code, on a borrowed connection.
    GeneratedRead,
    /// The same code on an exactly-once loan, and on a plain one.
    BorrowedTransaction,
}

#[derive(Clone)]
enum Pool {
    Ours(&'static str, PgPool),
    Deadpool(deadpool_postgres::Pool),
    /// Ours, without a scope.
    Plain(PgPool),
}

pub async fn compare(bench: &Bench<'_>, job: Job, link: Link) -> Result<()> {
    let relay = Proxy::start(bench.cluster.addr()).await;
    let (mut url, over) = link.through(&relay, bench.cluster.url(), bench.options.delay);
    let tasks = bench.options.tasks.get();
    println!(
        "{}, {tasks} at a time on {CONNECTIONS} connections, {over}.\n",
        job.about()
    );
    if matches!(job, Job::GeneratedRead) {
        url = notes::set_up(bench.cluster, TENANTS, &url).await;
    }
    let build = |kind: Kind| kind.build(&plain(url.clone()), CONNECTIONS);
    let (Peer::Mendpool(ours), Peer::Mendpool(uncleaned), Peer::Deadpool(deadpool)) = (
        build(Kind::Mendpool)?,
        build(Kind::MendpoolUncleaned)?,
        build(Kind::Deadpool)?,
    ) else {
        bail!("the pools are of the wrong kind");
    };
    bench.cluster.sql(&ours.commit_table_sql()).await;
    let table_sql = "CREATE TABLE IF NOT EXISTS numbers (n int8)";
    bench.cluster.sql(table_sql).await;
    let mut pools = vec![
        Pool::Ours("a scope", ours.clone()),
        Pool::Ours("a scope, cleaning off", uncleaned),
        Pool::Deadpool(deadpool),
    ];
    // The last way is what the others are divided by.
    let mut ratio = "÷ deadpool";
    if matches!(job, Job::BorrowedTransaction) {
        pools.push(Pool::Plain(ours));
        ratio = "÷ plain get()";
    }

    let measure = async |pool: &Pool| {
        let pool = pool.clone();
        turn(tasks, bench.options.length, move |_| {
            // A task that kept its tenant could also keep its plan.
            job.call(pool.clone(), fastrand::i64(0..TENANTS as i64))
        })
        .await
    };
    for pool in &pools {
        let _warm_up = measure(pool).await?;
    }
    let results = bench.alternate(&pools, measure).await?;
    let rows = pools.iter().zip(&results).map(|(pool, turns)| {
        vec![
            match pool {
                Pool::Ours(name, _) => name.to_string(),
                Pool::Deadpool(_) => "deadpool, by hand".to_owned(),
                Pool::Plain(_) => "a plain get()".to_owned(),
            },
            Samples::of(turns, |t| t.per_second).show(0),
            format!("{:.3}", Samples::of(turns, |t| millis(t.p50)).median()),
            format!("{:.3}", Samples::of(turns, |t| millis(t.p99)).median()),
            Samples::ratio(turns, &results[pools.len() - 1], |t| t.per_second).show(2),
        ]
    });
    table(&["Way", "Calls/s", "p50, ms", "p99, ms", ratio], rows);
    Ok(())
}

impl Job {
    fn about(self) -> &'static str {
        match self {
            Self::TenantRead => "A read with one setting",
            Self::TenantWrite => "An INSERT with one setting",
            Self::Transaction => {
                "A transaction of three INSERTs, which the scope makes exactly once"
            }
            Self::SharedRead => "A read, which the scope shares",
            Self::GeneratedRead => {
                "A tenant's read under row-level security, by generated code on a borrowed connection"
            }
            Self::BorrowedTransaction => {
                "A borrower's transaction of three INSERTs, which the scope makes exactly once"
            }
        }
    }

    async fn call(self, pool: Pool, n: i64) -> Result<()> {
        match pool {
            Pool::Ours(_, pool) => self.on_scope(pool.scope(), n).await,
            Pool::Deadpool(pool) => self.by_hand(&mut pool.get().await?, n).await,
            Pool::Plain(pool) => self.by_hand(&mut *pool.get().await?, n).await,
        }
    }

    async fn on_scope(self, db: Scope, n: i64) -> Result<()> {
        let echo = async |db: Scope| {
            ensure!(db.query_one(ECHO, &[&n]).await?.get::<_, i64>(0) == n);
            Ok(())
        };
        match self {
            Self::TenantRead => echo(db.read_only().set("app.tenant", n)).await,
            Self::SharedRead => echo(db.shared()).await,
            Self::TenantWrite => {
                db.set("app.tenant", n).execute(INSERT, &[&n]).await?;
                Ok(())
            }
            Self::Transaction => {
                let db = db.exactly_once();
                let work = db.transaction(async |tx| {
                    for _ in 0..WRITES_PER_TRANSACTION {
                        tx.execute(INSERT, &[&n]).await?;
                    }
                    Ok(())
                });
                work.await
            }
            Self::GeneratedRead => notes::read(&*db.set("app.tenant", n).get().await?, n).await,
            Self::BorrowedTransaction => {
                self.by_hand(&mut *db.exactly_once().get().await?, n).await
            }
        }
    }

    /// With cached statements.
    async fn by_hand(self, client: &mut Client, n: i64) -> Result<()> {
        let (sql, runs) = match self {
            Self::SharedRead | Self::TenantRead => (ECHO, 1),
            Self::TenantWrite => (INSERT, 1),
            Self::Transaction | Self::BorrowedTransaction => (INSERT, WRITES_PER_TRANSACTION),
            Self::GeneratedRead => {
                let tx = client.transaction().await?;
                set_tenant(&tx, n).await?;
                notes::read(&tx, n).await?;
                return Ok(tx.commit().await?);
            }
        };
        let statement = client.prepare_cached(sql).await?;
        if matches!(self, Self::SharedRead) {
            client.query_one(&statement, &[&n]).await?;
            return Ok(());
        }
        let tx = client.transaction().await?;
        if matches!(self, Self::TenantRead | Self::TenantWrite) {
            set_tenant(&tx, n).await?;
        }
        for _ in 0..runs {
            tx.query(&statement, &[&n]).await?;
        }
        Ok(tx.commit().await?)
    }
}

async fn set_tenant(tx: &Transaction<'_>, tenant: i64) -> Result<()> {
    let set = tx.prepare_cached(SET_TENANT).await?;
    tx.execute(&set, &[&tenant.to_string()]).await?;
    Ok(())
}
