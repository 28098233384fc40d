//! How soon a holder hears of its loss, and how soon another pool has the lock.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::report::table;
use mendpool::{PgPool, PoolConfig};
use testkit::{Cluster, Mode, Proxy};
use tokio::time::{Instant, sleep, timeout};

use crate::{WATCH, cells};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Termination,
    /// New connections work.
    BlackHole,
    /// New connections fail, so only the lease frees the lock.
    CutOff,
}

pub async fn run(rounds: u32) -> Result<()> {
    println!("Seconds from the fault.\n");
    let mut rows = Vec::new();
    for fault in [Fault::Termination, Fault::BlackHole, Fault::CutOff] {
        let cells = cells(rounds, async |delay| round(fault, delay).await).await?;
        rows.push([[format!("{fault:?}")].as_slice(), &cells].concat());
    }
    table(&["Fault", "`lost()`", "Another pool holds it"], rows);
    Ok(())
}

async fn round(fault: Fault, delay: Duration) -> Result<[Option<Duration>; 2]> {
    let cluster = Cluster::start().await;
    let address = Proxy::start(cluster.addr()).await;
    let holder = PgPool::new(&address.url(), PoolConfig::default())?;
    let other = PgPool::new(&cluster.url(), PoolConfig::default())?;
    let lock = holder.advisory_lock(7).await?;
    let killer = cluster.client().await;
    sleep(delay).await;

    let began = Instant::now();
    if fault == Fault::Termination {
        let sql = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'";
        killer.batch_execute(sql).await?;
    } else {
        address.black_hole();
    }
    if fault == Fault::CutOff {
        address.on_connect(Mode::Hold);
    }
    let lost = timeout(WATCH, async {
        lock.lost().await;
        began.elapsed()
    });
    let taken = timeout(WATCH, async {
        other.advisory_lock(7).await.map(|_| began.elapsed())
    });
    let (lost, taken) = tokio::join!(lost, taken);
    let (lost, taken) = (lost.ok(), taken.ok().transpose()?);
    let overlap = taken.is_some_and(|taken| lost.is_none_or(|lost| lost > taken));
    ensure!(fault == Fault::Termination || !overlap, "two holders");
    Ok([lost, taken])
}
