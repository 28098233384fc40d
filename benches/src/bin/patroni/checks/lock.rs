//! Two contenders believe that they hold one advisory lock for no longer than is documented.

use std::time::Duration;

use anyhow::Result;
use mendpool::PgPool;
use testkit::Writers;
use tokio::time::{Instant, sleep};

use super::record::Record;
use super::{Findings, pool};
use crate::app::PACE;
use crate::fault::{Fault, Timeline};
use crate::figures::seconds;
use crate::route::{Network, Route};

const CONTENDERS: usize = 3;
// What the docs of `AdvisoryLock` allow. Even "at once" takes a moment on a busy machine.
const AT_ONCE: Duration = Duration::from_millis(250);
const ON_A_SILENT_LINK: Duration = Duration::from_secs(12);

pub const HEADER: [&str; 6] = [
    "Route, lock",
    "Periods held",
    "Lost, s",
    "Held again, s",
    "Longest overlap, s",
    "Allowed, s",
];

pub struct LockCheck {
    name: String,
    /// In the order of their starts.
    periods: Record<Period>,
    errors: Record<String>,
    contenders: Writers,
}

/// A time in which a contender believed that it held the lock.
#[derive(Clone, Copy)]
struct Period {
    contender: usize,
    start: Instant,
    end: Option<Instant>,
}

impl LockCheck {
    pub async fn start(route: Route, network: &mut Network) -> Result<Self> {
        let mut check = Self {
            name: format!("{route}, lock"),
            periods: Record::new(),
            errors: Record::new(),
            contenders: Writers::default(),
        };
        for contender in 0..CONTENDERS {
            let url = network.open(route, "postgres").await;
            let pool = pool(format!("{route}, contender {contender}"), &url)?;
            // Each route has a lock of its own.
            check.add_contender(contender, pool, route as i64);
        }
        Ok(check)
    }

    fn add_contender(&mut self, contender: usize, pool: PgPool, key: i64) {
        let (periods, errors) = (self.periods.clone(), self.errors.clone());
        self.contenders.start_one(async move {
            loop {
                match pool.advisory_lock(key).await {
                    Ok(lock) => {
                        let index = begin_period(&periods, contender);
                        lock.lost().await;
                        periods.entries()[index].end = Some(Instant::now());
                    }
                    Err(error) => {
                        errors.entries().push(error.to_string());
                        sleep(PACE).await;
                    }
                }
            }
        });
    }

    pub fn unwell(&self) -> Option<String> {
        let periods = self.periods.entries();
        let holders = periods.iter().filter(|period| period.end.is_none()).count();
        (holders != 1).then(|| self.name.clone())
    }

    pub fn judge(&self, fault: Fault, timeline: Timeline, findings: &mut Findings) {
        let (name, periods) = (&self.name, self.periods.entries().clone());
        let since_fault = |at: Instant| at.checked_duration_since(timeline.struck);
        let lost = periods.iter().filter_map(|p| since_fault(p.end?)).min();
        let held_again = periods.iter().find_map(|p| since_fault(p.start));
        let overlap = longest_overlap(&periods, Instant::now());
        let allowed = match fault {
            Fault::Switchover | Fault::Kill => AT_ONCE,
            Fault::Freeze => ON_A_SILENT_LINK,
        };
        findings.rows.push(vec![
            name.clone(),
            periods.len().to_string(),
            seconds(lost),
            seconds(held_again),
            format!("{:.3}", overlap.as_secs_f64()),
            allowed.as_secs_f64().to_string(),
        ]);

        let history: Vec<_> = periods.iter().map(|period| period.show(timeline)).collect();
        let history = history.join("; ");
        findings.details.push(format!("{name}: {history}"));
        findings.note_errors(name, &*self.errors.entries());
        if overlap > allowed {
            findings
                .misses
                .push(format!("{name}: two holders for {overlap:?}: {history}"));
        }
        if held_again.is_none() || self.unwell().is_some() {
            findings.misses.push(format!(
                "{name}: did not end with one new holder: {history}"
            ));
        }
    }
}

impl Period {
    fn show(&self, timeline: Timeline) -> String {
        let end = self.end.map_or("the end".into(), |end| timeline.show(end));
        let (contender, start) = (self.contender, timeline.show(self.start));
        format!("contender {contender} from {start} to {end}")
    }
}

/// Returns its index.
fn begin_period(periods: &Record<Period>, contender: usize) -> usize {
    let mut periods = periods.entries();
    periods.push(Period {
        contender,
        start: Instant::now(),
        end: None,
    });
    periods.len() - 1
}

fn longest_overlap(periods: &[Period], now: Instant) -> Duration {
    let mut longest = Duration::ZERO;
    for (index, later) in periods.iter().enumerate() {
        for earlier in &periods[..index] {
            let first_end = earlier.end.unwrap_or(now).min(later.end.unwrap_or(now));
            longest = longest.max(first_end.saturating_duration_since(later.start));
        }
    }
    longest
}

pub fn print_legend() {
    println!(
        "Locks, on the same routes: {CONTENDERS} contenders with pools of their own stand for one advisory lock. Each holds it until `lost()`, and stands again.

- Lost, Held again: from the fault until `lost()`, and until a contender next got the lock.
- Allowed: the overlap that `AdvisoryLock` states. That is {ON_A_SILENT_LINK:?} on a silent link, and otherwise \"at once\", taken as {AT_ONCE:?}.
"
    );
}
