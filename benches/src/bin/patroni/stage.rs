//! Plays a fault to all routes and pools at once, on a new cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use testkit::{CREATE_TABLE, Patroni, Writers};
use tokio::time::{Instant, sleep};

use crate::app::{ADD_COLUMNS, App};
use crate::checks::{Checks, Findings};
use crate::fault::Fault;
use crate::figures::Figures;
use crate::route::{Network, Route};
use crate::style::Style;

pub const COMMIT_DELAY: Duration = Duration::from_millis(25);
const WARM_UP: Duration = Duration::from_secs(3);
/// A round of Patroni's, in which the old leader finds its new place.
const SHORTEST_WATCH: Duration = Duration::from_secs(10);
const LONGEST_WATCH: Duration = Duration::from_secs(60);
const AFTER_CHECKPOINT: Duration = Duration::from_secs(5);

pub struct Played {
    pub takeover: Duration,
    /// Of each pool on each route.
    pub figures: Vec<Figures>,
    pub findings: Vec<Findings>,
}

pub async fn play(fault: Fault, routes: Vec<Route>, pools: Vec<Style>) -> Result<Played> {
    let patroni = Patroni::start(COMMIT_DELAY).await;
    let mut network = Network::start(&patroni).await;
    let leader = patroni.first_leader();
    let schema = format!("{CREATE_TABLE}; {ADD_COLUMNS}; {}", Checks::SCHEMA);
    leader.client().await.batch_execute(&schema).await?;

    let checks = Checks::start(&routes, &mut network).await?;
    let (mut apps, mut writers) = (Vec::new(), Writers::default());
    for route in routes {
        for &style in &pools {
            let app = Arc::new(App::new(route, style, &mut network).await?);
            app.start_writers(&mut writers);
            apps.push(app);
        }
    }
    sleep(WARM_UP).await;
    leader.lock_renewal().await;
    for app in &apps {
        ensure!(app.is_well(), "{} fails before the fault", app.name);
    }
    if let Some(name) = checks.unwell() {
        bail!("{name} fails before the fault");
    }

    let timeline = fault.strike(&patroni).await;
    watch(|| apps.iter().all(|app| app.is_well()) && checks.unwell().is_none()).await;
    writers.stop().await;

    let checkpointed = Instant::now();
    checkpoint(&patroni).await?;
    sleep(AFTER_CHECKPOINT).await;
    let findings = checks.finish(fault, timeline, checkpointed).await;

    let final_leader = patroni.successor().await.client().await;
    let mut figures = Vec::new();
    for app in &apps {
        let stored = app.stored(&final_leader).await;
        figures.push(Figures::new(app, &stored, timeline.struck));
    }
    Ok(Played {
        takeover: timeline.taken_over - timeline.struck,
        figures,
        findings,
    })
}

/// A standby shows its new timeline only after a restartpoint. Without one, the check of replica
/// reads would meet nothing but the new leader.
async fn checkpoint(patroni: &Patroni) -> Result<()> {
    let leader = patroni.successor().await.client().await;
    leader.batch_execute("CHECKPOINT").await?;
    // A restartpoint needs that checkpoint replayed.
    sleep(10 * COMMIT_DELAY).await;
    // The first leader may be down.
    for node in &patroni.nodes()[1..] {
        node.client().await.batch_execute("CHECKPOINT").await?;
    }
    Ok(())
}

async fn watch(all_is_well: impl Fn() -> bool) {
    let began = Instant::now();
    sleep(SHORTEST_WATCH).await;
    while began.elapsed() < LONGEST_WATCH && !all_is_well() {
        sleep(Duration::from_millis(250)).await;
    }
}
