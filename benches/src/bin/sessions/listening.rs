//! How soon a listener hears again.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::report::table;
use mendpool::postgres::ListenEvent;
use mendpool::{PgPool, PoolConfig};
use sqlx::postgres::PgListener;
use testkit::{Cluster, Proxy, Shutdown};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};

use crate::{WATCH, cells};

const OUTAGE: Duration = Duration::from_secs(3);
const PACE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Restart,
    /// The primary crashes, and its address leads to a standby that is promoted later.
    Promotion,
    /// The address leads to a promoted standby, and the old primary stays writable.
    SplitBrain,
    BlackHole,
    /// With the watchdog off, as where the server gives no evidence.
    UnprovenBlackHole,
}

pub async fn run(rounds: u32) -> Result<()> {
    use Fault::*;
    println!("Seconds from when a new connection would work until a notification arrives.\n");
    let mut rows = Vec::new();
    for fault in [Restart, Promotion, SplitBrain, BlackHole, UnprovenBlackHole] {
        let cells = cells(rounds, async |delay| round(fault, delay).await).await?;
        rows.push([[format!("{fault:?}")].as_slice(), &cells].concat());
    }
    table(&["Fault", "mendpool", "sqlx"], rows);
    Ok(())
}

async fn round(fault: Fault, delay: Duration) -> Result<[Option<Duration>; 2]> {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let address = Proxy::start(primary.addr()).await;
    let config = match fault {
        Fault::UnprovenBlackHole => PoolConfig::default().check_after_silence(WATCH * 2),
        _ => PoolConfig::default(),
    };
    let mut ours = PgPool::new(&address.url(), config)?.listen(["a"]).await?;
    let mut theirs = PgListener::connect(&address.url()).await?;
    theirs.listen("a").await?;

    let mended = SetOnce::new();
    let notify = async {
        sleep(delay).await;
        let server = strike(fault, &primary, &standby, &address).await;
        mended.set(Instant::now())?;
        let client = server.client().await;
        loop {
            client.batch_execute("NOTIFY a").await?;
            sleep(PACE).await;
        }
    };
    let hear_ours = timeout(WATCH, async {
        let first = ours.recv().await?;
        ensure!(matches!(first, ListenEvent::Gap), "no gap: {first:?}");
        while let ListenEvent::Gap = ours.recv().await? {}
        Ok(mended.wait().await.elapsed())
    });
    let hear_theirs = timeout(WATCH, async {
        while theirs.recv().await.is_err() {
            sleep(PACE).await;
        }
        mended.wait().await.elapsed()
    });
    tokio::select! {
        failed = notify => failed,
        (ours, theirs) = async { tokio::join!(hear_ours, hear_theirs) } => {
            Ok([ours.ok().transpose()?, theirs.ok()])
        }
    }
}

/// Returns the writable server, once there is one.
async fn strike<'a>(
    fault: Fault,
    primary: &'a Cluster,
    standby: &'a Cluster,
    address: &Proxy,
) -> &'a Cluster {
    match fault {
        Fault::Restart => {
            primary.stop(Shutdown::Fast).await;
            sleep(OUTAGE).await;
            primary.start_again().await;
            primary
        }
        Fault::Promotion | Fault::SplitBrain => {
            address.point_to(standby.addr());
            if fault == Fault::Promotion {
                primary.stop(Shutdown::Immediate).await;
                sleep(OUTAGE).await;
            }
            standby.promote().await;
            standby
        }
        Fault::BlackHole | Fault::UnprovenBlackHole => {
            address.black_hole();
            primary
        }
    }
}
