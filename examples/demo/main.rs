//! Fails a throwaway database over under four apps, and shows what each of them notices.
//!
//! Metrics are served on 127.0.0.1:9464, or at the address given as the first argument. With
//! `--stay` after it, they are served until the input is closed.

mod app;

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use mendpool::deadpool_postgres::{self, Manager};
use mendpool::postgres::Scope;
use mendpool::tokio_postgres::NoTls;
use mendpool::{PgPool, PoolConfig};
use testkit::{CREATE_TABLE, Cluster, Proxy, Shutdown, Told, Writers, free_port, numbers_where};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use app::{App, Database, INSERT, WRITERS};

const CONNECTIONS: usize = 8;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let metrics = serve_metrics()?;
    println!("Starting a primary and a synchronous standby...");
    let primary = Cluster::start().await;
    primary.sql(CREATE_TABLE).await;
    primary.sql("ALTER TABLE numbers ADD app text").await;
    let standby = primary.sync_standby().await;
    // As with a distant standby, the crash then finds writes that are stored but not yet answered.
    standby.set("recovery_min_apply_delay", "15ms").await;
    primary.set("synchronous_commit", "remote_apply").await;
    // Stands for the DNS name that a failover moves.
    let address = Proxy::start(primary.addr()).await;

    let deadpool = deadpool_postgres::Pool::builder(Manager::new(address.url().parse()?, NoTls));
    let deadpool = deadpool.max_size(CONNECTIONS).build()?;
    let config = PoolConfig::default().max_size(CONNECTIONS);
    let plain = PgPool::new(&address.url(), config.clone().name("plain"))?;
    let pool = PgPool::new(&address.url(), config.clone().name("exactly-once"))?;
    let lender = PgPool::new(&address.url(), config.name("scope-get"))?;
    pool.create_commit_table().await?;
    let exactly_once = pool.scope().exactly_once();
    let borrowed = lender.scope().exactly_once();
    let mut writers = Writers::default();
    let apps = [
        ("deadpool-postgres", Database::Deadpool(deadpool)),
        ("mendpool", Database::Mendpool(plain.scope())),
        ("exactly_once()", Database::Mendpool(exactly_once.clone())),
        ("exactly_once().get()", Database::Borrowed(borrowed)),
    ];
    let apps = apps.map(|(name, database)| App::start(name, database, &mut writers));
    let promoted = CancellationToken::new();
    let transaction = tokio::spawn(span_the_failover(exactly_once, promoted.clone()));
    println!(
        "Each app has {WRITERS} writers on {CONNECTIONS} connections. Scrape http://{metrics}/metrics\n"
    );
    let failover = async {
        sleep(Duration::from_secs(3)).await;
        println!("-- the primary crashes, and its address now leads to the standby");
        primary.stop(Shutdown::Immediate).await;
        address.point_to(standby.addr());
        sleep(Duration::from_secs(2)).await;
        standby.promote().await;
        println!("-- the standby is promoted");
        promoted.cancel();
        sleep(Duration::from_secs(4)).await;
    };
    tokio::select! {
        () = failover => {}
        () = print_timeline(&apps) => {}
    }
    writers.stop().await;
    transaction.await??;
    print_results(&apps, &standby).await?;
    if std::env::args().nth(2).as_deref() == Some("--stay") {
        tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
    }
    Ok(())
}

fn serve_metrics() -> Result<SocketAddr, Box<dyn Error>> {
    let mut addr = SocketAddr::from(([127, 0, 0, 1], 9464));
    if let Some(given) = std::env::args().nth(1) {
        addr = given.parse()?;
    } else if std::net::TcpListener::bind(addr).is_err() {
        addr.set_port(free_port());
    }
    mendpool::prometheus::serve(addr)?;
    Ok(addr)
}

/// A transaction that is open during the crash, so the pool runs it again.
async fn span_the_failover(db: Scope, promoted: CancellationToken) -> Result<(), mendpool::Error> {
    db.transaction(async |tx| {
        tx.execute(INSERT, &[&"a long transaction", &0_i64]).await?;
        while !promoted.is_cancelled() {
            tx.batch_execute("SELECT pg_sleep(0.1)").await?;
        }
        Ok(())
    })
    .await
}

async fn print_timeline(apps: &[App; 4]) {
    let columns = |cell: &dyn Fn(&App) -> String| {
        let cells = apps.each_ref().map(|app| format!("{:>22}", cell(app)));
        cells.concat()
    };
    println!("      {}", columns(&|app| app.name.to_owned()));
    println!("  time{}", columns(&|_| "writes  errors".to_owned()));
    let started = Instant::now();
    let mut period = started..started;
    loop {
        sleep(Duration::from_millis(500)).await;
        period = period.end..Instant::now();
        let counts = columns(&|app| {
            let calls = app.ledger.calls();
            let ended =
                (calls.iter()).filter(|call| call.end.is_some_and(|at| period.contains(&at)));
            let errors = ended.clone().filter(|call| call.failure.is_some()).count();
            format!("{}{errors:>8}", ended.count() - errors)
        });
        println!("{:>5.1}s{counts}", started.elapsed().as_secs_f64());
    }
}

/// Holds what each app was told against the table.
async fn print_results(apps: &[App; 4], server: &Cluster) -> Result<(), Box<dyn Error>> {
    println!(
        "\n{:20} acknowledged  errors  unknown  stored despite an error  lost  doubled",
        ""
    );
    let mut mismatches = Vec::new();
    for app in apps {
        let stored = numbers_where(&server.client().await, &format!("app = '{}'", app.name)).await;
        let audit = app.ledger.audit(&stored);
        let stored_despite_an_error =
            audit.applied + audit.unknown_stored + audit.misreported.len();
        println!(
            "{:<20}{:>13}{:>8}{:>9}{:>25}{:>6}{:>9}",
            app.name,
            audit.acknowledged,
            audit.not_applied + audit.applied + audit.unknown,
            audit.unknown,
            stored_despite_an_error,
            audit.lost.len(),
            audit.doubled.len(),
        );
        mismatches.extend(audit.mismatches());
    }
    println!();
    for app in apps {
        if let Some(error) = app.first_error() {
            println!("The first error of {}: {error}", app.name);
        }
    }
    let [.., exactly_once, borrowed] = apps;
    mismatches.extend(exactly_once.first_error());
    // A borrower's work is never run again, so it may fail, but only as not applied.
    mismatches.extend(borrowed.an_error_other_than(Told::NotApplied));
    match mismatches.is_empty() {
        true => Ok(()),
        false => Err(mismatches.join("; ").into()),
    }
}
