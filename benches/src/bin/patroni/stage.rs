//! Plays a fault to all routes and pools at once, on a new cluster.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use testkit::{CREATE_TABLE, HaProxy, Patroni, Writers};
use tokio::time::{Instant, sleep};

use crate::app::{ADD_COLUMNS, App};
use crate::figures::Figures;
use crate::route::Route;
use crate::style::Style;

pub const COMMIT_DELAY: Duration = Duration::from_millis(25);
const WARM_UP: Duration = Duration::from_secs(3);
/// Long enough to show who finds the new leader while the old one is still silent.
const THAW_AFTER: Duration = Duration::from_secs(20);
/// A round of Patroni's, in which the old leader finds its new place.
const SHORTEST_WATCH: Duration = Duration::from_secs(10);
const LONGEST_WATCH: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Switchover,
    Kill,
    Freeze,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::Switchover, Self::Kill, Self::Freeze];

    pub fn about(self) -> String {
        match self {
            Self::Switchover => "`patronictl switchover`. The old leader becomes a standby.".into(),
            Self::Kill => {
                "SIGKILL for the leader's Patroni and PostgreSQL, which stay down.".into()
            }
            Self::Freeze => format!(
                "SIGSTOP for the leader's Patroni and PostgreSQL. \
                 {THAW_AFTER:?} after another node has taken over, PostgreSQL is thawed and \
                 Patroni restarted."
            ),
        }
    }

    /// Returns when another node took over.
    async fn strike(self, patroni: &Patroni) -> Instant {
        let leader = patroni.first_leader();
        let fault = async {
            match self {
                Self::Switchover => leader.switch_over().await,
                Self::Kill => leader.kill(),
                Self::Freeze => leader.freeze(),
            }
        };
        let takeover = async {
            patroni.successor().await;
            Instant::now()
        };
        let ((), taken_over) = tokio::join!(fault, takeover);
        if self == Self::Freeze {
            sleep(THAW_AFTER).await;
            leader.thaw().await;
        }
        taken_over
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switchover => "switchover",
            Self::Kill => "kill",
            Self::Freeze => "freeze",
        })
    }
}

/// Returns how long the takeover took, and the figures of each pool on each route.
pub async fn play(
    fault: Fault,
    routes: Vec<Route>,
    pools: Vec<Style>,
) -> Result<(Duration, Vec<Figures>)> {
    let patroni = Patroni::start(COMMIT_DELAY).await;
    let haproxy = HaProxy::start(&patroni).await;
    let leader = patroni.first_leader();
    let schema = format!("{CREATE_TABLE}; {ADD_COLUMNS}");
    leader.client().await.batch_execute(&schema).await?;

    let (mut apps, mut poolers, mut writers) = (Vec::new(), Vec::new(), Writers::default());
    for route in routes {
        for &style in &pools {
            let (url, pooler) = route.open(style.kind(), &patroni, &haproxy).await;
            let app = Arc::new(App::new(route, style, &url).await?);
            app.start_writers(&mut writers);
            apps.push(app);
            poolers.extend(pooler);
        }
    }
    sleep(WARM_UP).await;
    leader.lock_renewal().await;
    for app in &apps {
        ensure!(app.is_well(), "{} fails before the fault", app.name);
    }

    let struck = Instant::now();
    let taken_over = fault.strike(&patroni).await;
    watch(&apps).await;
    writers.stop().await;

    let final_leader = patroni.successor().await.client().await;
    let mut figures = Vec::new();
    for app in &apps {
        figures.push(Figures::new(app, &app.stored(&final_leader).await, struck));
    }
    Ok((taken_over - struck, figures))
}

async fn watch(apps: &[Arc<App>]) {
    let began = Instant::now();
    sleep(SHORTEST_WATCH).await;
    while began.elapsed() < LONGEST_WATCH && !apps.iter().all(|app| app.is_well()) {
        sleep(Duration::from_millis(250)).await;
    }
}
