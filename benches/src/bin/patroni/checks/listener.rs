//! Every acknowledged notification arrives, or a gap does.

use std::collections::HashSet;
use std::mem;
use std::time::Duration;

use anyhow::Result;
use mendpool::postgres::ListenEvent;
use testkit::{Call, Ledger, Pace, Writers, told_by};
use tokio::time::{Instant, sleep};

use super::record::Record;
use super::{Findings, pool};
use crate::app::{PACE, STEADY};
use crate::fault::Timeline;
use crate::figures::seconds;
use crate::route::{Network, Route};

const NOTIFY: &str = "SELECT pg_notify($1, $2)";
/// The longest that the docs of `Listener` give it to notice any fault.
const LONGEST_DRAIN: Duration = Duration::from_secs(40);

pub const HEADER: [&str; 7] = [
    "Route, listener",
    "Acknowledged",
    "Arrived",
    "Covered by a gap",
    "Missed",
    "Gaps",
    "Listening again, s",
];

pub struct ListenerCheck {
    name: String,
    sent: Ledger<String>,
    arrivals: Record<Arrival>,
    gaps: Record<Instant>,
    notifier: Writers,
    _listener: Writers,
}

struct Arrival {
    at: Instant,
    payload: String,
}

/// What became of the acknowledged notifications.
#[derive(Default)]
struct Fates {
    arrived: usize,
    covered: usize,
    missed: Vec<Call<String>>,
}

impl ListenerCheck {
    pub async fn start(route: Route, network: &mut Network) -> Result<Self> {
        let (name, channel) = (format!("{route}, listener"), route.to_string());
        let url = network.open(route, "postgres").await;
        let mut events = pool(name.clone(), &url)?.listen([&channel]).await?;
        let (arrivals, gaps, mut listener) = (Record::new(), Record::new(), Writers::default());
        let (arrived, gapped) = (arrivals.clone(), gaps.clone());
        listener.start_one(async move {
            while let Ok(event) = events.recv().await {
                let at = Instant::now();
                match event {
                    ListenEvent::Notification(notification) => {
                        let payload = notification.payload().into();
                        arrived.entries().push(Arrival { at, payload });
                    }
                    ListenEvent::Gap => gapped.entries().push(at),
                    _ => {}
                }
            }
        });

        // The host list finds the new leader first, so it notifies while a listener is still away.
        let url = network.open(Route::HostList, "postgres").await;
        let sender = pool(format!("{route}, notifier"), &url)?;
        let notify = async move |_, n: i64| {
            let sent = sender.execute(NOTIFY, &[&channel, &n.to_string()]).await;
            sent.map_err(|error| (told_by!(error), error.to_string()))
        };
        let (sent, mut notifier) = (Ledger::default(), Writers::default());
        notifier.start(&sent, 1, Pace::Every(PACE), notify);
        Ok(Self {
            name,
            sent,
            arrivals,
            gaps,
            notifier,
            _listener: listener,
        })
    }

    pub fn unwell(&self) -> Option<String> {
        let arrivals = self.arrivals.entries();
        let hears = arrivals
            .last()
            .is_some_and(|last| last.at.elapsed() < STEADY);
        (!hears).then(|| self.name.clone())
    }

    /// Stops notifying, and waits for what is still on its way.
    pub async fn drain(&mut self) {
        mem::take(&mut self.notifier).abort().await;
        let began = Instant::now();
        while !self.fates().missed.is_empty() && began.elapsed() < LONGEST_DRAIN {
            sleep(PACE).await;
        }
    }

    fn fates(&self) -> Fates {
        let last_gap = self.gaps.entries().last().copied();
        let arrivals = self.arrivals.entries();
        let payloads: HashSet<_> = arrivals.iter().map(|arrival| &arrival.payload).collect();
        let (sent, mut fates) = (self.sent.calls(), Fates::default());
        for call in sent.iter().filter(|call| call.succeeded_at().is_some()) {
            if payloads.contains(&call.number.to_string()) {
                fates.arrived += 1;
            } else if last_gap.is_some_and(|gap| gap > call.start) {
                fates.covered += 1;
            } else {
                fates.missed.push(call.clone());
            }
        }
        fates
    }

    pub fn judge(&self, timeline: Timeline, findings: &mut Findings) {
        let Fates {
            arrived,
            covered,
            missed,
        } = self.fates();
        let (name, gaps) = (&self.name, self.gaps.entries().clone());
        // A gap is delivered once the listener is listening again.
        let back = gaps.iter().find(|&&gap| gap > timeline.struck);
        let acknowledged = arrived + covered + missed.len();
        let counts = [acknowledged, arrived, covered, missed.len(), gaps.len()];
        let mut row = vec![name.clone()];
        row.extend(counts.map(|count| count.to_string()));
        row.push(seconds(back.map(|&at| at - timeline.struck)));
        findings.rows.push(row);
        findings.note_errors(name, self.sent.calls().iter().filter_map(Call::error));

        if let Some(first) = missed.first() {
            let gaps: Vec<_> = gaps.iter().map(|&gap| timeline.show(gap)).collect();
            findings.misses.push(format!(
                "{name}: {} missed without a gap. The first was sent at {}. Gaps came at {gaps:?}",
                missed.len(),
                timeline.show(first.start),
            ));
        }
        let last_arrival = self.arrivals.entries().last().map(|last| last.at);
        if last_arrival.is_none_or(|at| at < timeline.taken_over) {
            findings
                .misses
                .push(format!("{name}: heard nothing from the new leader"));
        }
    }
}

pub fn print_legend() {
    println!(
        "Listeners, on the routes that keep a session: a pool on the host list notifies every {PACE:?}.

- Covered by a gap: did not arrive, but a `Gap` was delivered after it was sent. Missed: neither came.
- Listening again: from the fault until the first `Gap`.
"
    );
}
