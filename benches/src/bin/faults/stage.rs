//! Plays a scenario to all pools at once: the same servers, and a proxy for each.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bench::peer::Kind;
use futures_util::future::try_join_all;
use testkit::{Cluster, Mode, Proxy, Shutdown, Writers};
use tokio::time::{Instant, sleep, sleep_until};

use crate::app::App;
use crate::outcome::{Outcome, Timeline};
use crate::scenarios::Scenario;
use crate::servers::Servers;

pub const CONNECTIONS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// A standby that gets promoted.
    Successor,
    /// A standby that stays one.
    Replica,
    /// A network that can lose packets, instead of the proxies. It takes root.
    Cable,
    ConnectionLimit,
    OneConnection,
    SilentFirstHost,
}

/// Times are in seconds.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    // The apps.
    Warm,
    /// Starts the writers, and lets them get under way.
    Writers,
    Callers(usize),
    Leak,
    Abandon,
    // The clock.
    /// Connection attempts count from here.
    Fault,
    /// From here a new connection works, and recovery is timed.
    Mended,
    Wait(f64),
    /// Waits until this long after the fault.
    Until(f64),
    /// Waits until all pools are well, but no longer than this.
    Watch(f64),
    // The servers.
    Stop(Shutdown),
    Start,
    CrashBackend,
    Terminate,
    ReadOnly,
    Promote,
    Freeze,
    Thaw,
    // The network.
    Connects(Mode),
    LeadToSuccessor,
    LeadToReplica,
    BlackHole,
    DropPackets,
    RestorePackets,
}

struct Stage {
    writers: Writers,
    lanes: Vec<Lane>,
    servers: Servers,
    size: usize,
    timeline: Timeline,
}

/// One pool, and its way to the servers.
struct Lane {
    app: Arc<App>,
    /// One for each host of the connection string.
    proxies: Vec<Proxy>,
}

pub async fn play(scenario: &Scenario, pools: &[Kind]) -> Result<(Timeline, Vec<Outcome>)> {
    let mut stage = Stage {
        writers: Writers::default(),
        lanes: Vec::new(),
        servers: Servers::start(scenario, pools).await,
        size: if scenario.needs(Need::OneConnection) {
            1
        } else {
            CONNECTIONS
        },
        timeline: Timeline::new(scenario.steps.contains(&Step::Writers)),
    };
    // Whoever starts first has a slight edge at the server, so mendpool starts last.
    for &kind in pools.iter().rev().filter(|&&kind| scenario.suits(kind)) {
        let lane = stage.lane(scenario, kind).await?;
        stage.lanes.push(lane);
    }
    for &step in &scenario.steps {
        stage.take(step).await?;
    }
    stage.timeline.end = Instant::now();
    stage.writers.abort().await;

    let Stage {
        lanes,
        servers,
        timeline,
        ..
    } = stage;
    // A proxy cannot count the attempts that the kernel refuses.
    let counted =
        !scenario.needs(Need::Cable) && !scenario.steps.contains(&Step::Connects(Mode::Refuse));
    let (mut outcomes, mut ledgers) = (Vec::new(), Vec::new());
    for Lane { app, proxies } in lanes.into_iter().rev() {
        let times = proxies.iter().flat_map(Proxy::attempt_times);
        let attempts = times.filter(|&at| at >= timeline.fault.into_std()).count();
        let attempts = counted.then_some(attempts as u64);
        outcomes.push(Outcome::new(&app, &timeline, attempts));
        ledgers.push(app.ledger.clone());
    }
    for (outcome, ledger) in outcomes.iter_mut().zip(ledgers) {
        let audit = servers.stored(outcome.kind).await.map(|n| ledger.audit(&n));
        outcome.wrong_writes = audit.map(|audit| audit.lost.len() + audit.strays.len());
    }
    Ok((timeline, outcomes))
}

impl Stage {
    async fn lane(&self, scenario: &Scenario, kind: Kind) -> Result<Lane> {
        let server = self.servers.primary.addr();
        let mut proxies = Vec::new();
        if scenario.needs(Need::SilentFirstHost) {
            proxies.push(Proxy::start(server).await);
            proxies[0].on_connect(Mode::Hold);
        }
        let hosts = if scenario.needs(Need::Cable) {
            server.to_string()
        } else {
            proxies.push(Proxy::start(server).await);
            let hosts: Vec<_> = proxies.iter().map(|p| p.addr().to_string()).collect();
            hosts.join(",")
        };
        let url = format!("postgres://{kind}@{hosts}/postgres?sslmode=disable");
        let app = Arc::new(App::new(kind, kind.build(&url, self.size)?));
        Ok(Lane { app, proxies })
    }

    async fn take(&mut self, step: Step) -> Result<()> {
        let Self {
            writers,
            lanes,
            servers,
            size,
            timeline,
        } = self;
        let apps = lanes.iter().map(|lane| &*lane.app);
        let proxies = lanes.iter().flat_map(|lane| &lane.proxies);
        let (primary, seconds) = (&servers.primary, Duration::from_secs_f64);
        match step {
            Step::Warm => {
                for lane in &*lanes {
                    lane.app.warm(*size).await?;
                }
            }
            Step::Writers => {
                lanes
                    .iter()
                    .for_each(|lane| lane.app.start_writers(writers));
                sleep(seconds(2.0)).await;
            }
            Step::Callers(count) => lanes
                .iter()
                .for_each(|lane| lane.app.start_callers(count, writers)),
            Step::Leak => _ = try_join_all(apps.map(App::leak_transaction)).await?,
            Step::Abandon => _ = try_join_all(apps.map(App::abandon_statement)).await?,

            Step::Fault => {
                timeline.fault = Instant::now();
                apps.for_each(App::note_fault);
            }
            Step::Mended => timeline.mended = Some(Instant::now()),
            Step::Wait(time) => sleep(seconds(time)).await,
            Step::Until(time) => sleep_until(timeline.fault + seconds(time)).await,
            Step::Watch(time) => {
                let limit = Instant::now() + seconds(time);
                while Instant::now() < limit
                    && !lanes.iter().all(|lane| timeline.is_well(&lane.app))
                {
                    sleep(seconds(0.25)).await;
                }
            }

            Step::Stop(mode) => primary.stop(mode).await,
            Step::Start => primary.start_again().await,
            Step::CrashBackend => primary.crash_and_recover().await,
            Step::Terminate => primary.terminate_backends().await,
            Step::ReadOnly => primary.set("default_transaction_read_only", "on").await,
            Step::Promote => servers.successor()?.promote().await,
            Step::Freeze => primary.freeze(),
            Step::Thaw => primary.thaw(),

            Step::Connects(mode) => proxies.for_each(|proxy| proxy.on_connect(mode)),
            Step::LeadToSuccessor => lead(proxies, servers.successor()?),
            Step::LeadToReplica => lead(proxies, servers.replica()?),
            Step::BlackHole => proxies.for_each(Proxy::black_hole),
            Step::DropPackets => servers.cable()?.drop_packets().await,
            Step::RestorePackets => servers.cable()?.restore().await,
        }
        Ok(())
    }
}

fn lead<'a>(proxies: impl Iterator<Item = &'a Proxy>, server: &Cluster) {
    proxies.for_each(|proxy| proxy.point_to(server.addr()));
}
