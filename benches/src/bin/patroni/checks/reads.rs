//! No stale read: a read sees every write that its freshness limit promises.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use mendpool::{Error, PgPool};
use testkit::{Ledger, Pace, Writers, told_by};
use tokio::time::{Instant, sleep};

use super::record::Record;
use super::{Findings, pool};
use crate::app::{PACE, STEADY};
use crate::fault::Timeline;
use crate::route::{Network, Route};
use crate::stage::COMMIT_DELAY;

/// This role's commits wait for the standby's flush, and not for its replay. So they survive the
/// failover, and yet the standbys lag behind what is acknowledged.
pub const SCHEMA: &str = "CREATE TABLE marks (route text, n int8);
    CREATE ROLE app LOGIN SUPERUSER; ALTER ROLE app SET synchronous_commit = on";
const USER: &str = "app";
const WRITE: &str = "INSERT INTO marks VALUES ($1, $2)";
const READ: &str =
    "SELECT ARRAY(SELECT n FROM marks WHERE route = $1 ORDER BY n), pg_is_in_recovery()";
const REPLICAS: &str = "target_session_attrs=prefer-standby&load_balance_hosts=random";
const MAX_LAG: Duration = Duration::from_secs(1);

pub const HEADER: [&str; 8] = [
    "Route, read",
    "Reads",
    "Errors",
    "Stale",
    "By a standby: before",
    "in the outage",
    "after",
    "after CHECKPOINT",
];

#[derive(Clone, Copy, PartialEq)]
enum Limit {
    After,
    MaxLag,
    /// Promises nothing. Its stale reads show that the check can see one.
    AnyLag,
}

pub struct ReadCheck {
    readers: Vec<Reader>,
    _tasks: Writers,
}

#[derive(Clone)]
struct Reader {
    route: Route,
    limit: Limit,
    primary: PgPool,
    replicas: PgPool,
    writes: Ledger<()>,
    reads: Record<Read>,
    errors: Record<String>,
}

struct Read {
    start: Instant,
    by_standby: bool,
    /// Numbers that it should have seen.
    missing: Vec<i64>,
}

impl ReadCheck {
    pub async fn start(route: Route, network: &mut Network) -> Result<Self> {
        let url = network.open(route, USER).await;
        let primary = pool(format!("{route}, primary"), &url)?;
        let url = network.open(Route::HostList, USER).await;
        let replicas = pool(format!("{route}, replicas"), &format!("{url}&{REPLICAS}"))?;

        let (writes, mut tasks) = (Ledger::default(), Writers::default());
        let writer = primary.clone();
        let write = async move |_, n: i64| {
            let written = writer.execute(WRITE, &[&route.to_string(), &n]).await;
            written.map_err(|error| (told_by!(error), ()))
        };
        // At this pace some reads find a standby behind, and some do not.
        tasks.start(&writes, 1, Pace::Pause(3 * COMMIT_DELAY), write);

        let readers = [Limit::After, Limit::MaxLag, Limit::AnyLag].map(|limit| Reader {
            route,
            limit,
            primary: primary.clone(),
            replicas: replicas.clone(),
            writes: writes.clone(),
            reads: Record::new(),
            errors: Record::new(),
        });
        for reader in &readers {
            tasks.start_one(reader.clone().keep_reading());
        }
        Ok(Self {
            readers: readers.into(),
            _tasks: tasks,
        })
    }

    pub fn unwell(&self) -> Option<String> {
        let stalled = self.readers.iter().find(|reader| !reader.is_well());
        stalled.map(Reader::to_string)
    }

    pub fn judge(&self, timeline: Timeline, checkpointed: Instant, findings: &mut Findings) {
        for reader in &self.readers {
            reader.judge(timeline, checkpointed, findings);
        }
    }
}

impl Reader {
    async fn keep_reading(self) {
        loop {
            match self.read().await {
                Ok(read) => self.reads.entries().push(read),
                Err(error) => self.errors.entries().push(error.to_string()),
            }
            sleep(PACE).await;
        }
    }

    async fn read(&self) -> Result<Read, Error> {
        let start = Instant::now();
        let scope = self.primary.scope().replicas(&self.replicas);
        let (scope, horizon) = match self.limit {
            Limit::After => (scope.after(self.primary.position().await?), start),
            Limit::MaxLag => (scope.max_lag(MAX_LAG), start - MAX_LAG),
            Limit::AnyLag => (scope, start),
        };
        let row = scope.query_one(READ, &[&self.route.to_string()]).await?;
        let seen: Vec<i64> = row.get(0);
        let mut missing = self.acknowledged_before(horizon);
        missing.retain(|n| seen.binary_search(n).is_err());
        Ok(Read {
            start,
            by_standby: row.get(1),
            missing,
        })
    }

    fn acknowledged_before(&self, horizon: Instant) -> Vec<i64> {
        let writes = self.writes.calls();
        let due = writes
            .iter()
            .filter(|write| write.succeeded_at().is_some_and(|at| at < horizon));
        due.map(|write| write.number).collect()
    }

    /// Without new writes, no read could be stale.
    fn is_well(&self) -> bool {
        let is_recent = |at: Instant| at.elapsed() < STEADY;
        let has_read = self
            .reads
            .entries()
            .iter()
            .any(|read| is_recent(read.start));
        let writes = self.writes.calls();
        has_read
            && writes
                .iter()
                .any(|write| write.succeeded_at().is_some_and(is_recent))
    }

    fn judge(&self, timeline: Timeline, checkpointed: Instant, findings: &mut Findings) {
        if !self.is_well() {
            findings
                .misses
                .push(format!("{self}: reads or writes did not resume"));
        }
        let (reads, errors) = (self.reads.entries(), self.errors.entries());
        let stale: Vec<_> = reads
            .iter()
            .filter(|read| !read.missing.is_empty())
            .collect();
        let begun_before = |at| reads.partition_point(|read| read.start < at);
        let [fault, takeover, checkpoint] =
            [timeline.struck, timeline.taken_over, checkpointed].map(begun_before);
        findings.rows.push(vec![
            self.to_string(),
            reads.len().to_string(),
            errors.len().to_string(),
            stale.len().to_string(),
            standby_share(&reads[..fault]),
            standby_share(&reads[fault..takeover]),
            standby_share(&reads[takeover..checkpoint]),
            standby_share(&reads[checkpoint..]),
        ]);
        findings.note_errors(&self.to_string(), &*errors);
        if let Some(first) = stale.first()
            && self.limit != Limit::AnyLag
        {
            findings.misses.push(format!(
                "{self}: {} stale reads. The first began at {}, went to a {}, and lacked {:?}",
                stale.len(),
                timeline.show(first.start),
                if first.by_standby {
                    "standby"
                } else {
                    "primary"
                },
                first.missing,
            ));
        }
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = match self.limit {
            Limit::After => "after",
            Limit::MaxLag => "max-lag",
            Limit::AnyLag => "any-lag",
        };
        write!(f, "{}, {limit}", self.route)
    }
}

fn standby_share(reads: &[Read]) -> String {
    let served = reads.iter().filter(|read| read.by_standby).count();
    format!("{served} of {}", reads.len())
}

pub fn print_legend() {
    println!(
        "Replica reads: the primary's pool takes the route, and the replicas' pool lists all nodes with `{REPLICAS}`.
Their writer does not wait for replay, so the standbys are {COMMIT_DELAY:?} behind it. The outage lasts from the fault until another node leads.
At the end the nodes run `CHECKPOINT`, since a standby shows its new timeline only after a restartpoint.

- after: stale if it lacks a write that was acknowledged before its position was taken.
- max-lag: stale if it lacks one that was acknowledged more than {MAX_LAG:?} before it.
- any-lag: has no limit, and may be stale. It counts as such if it lacks any acknowledged write, which shows that the standbys lag.
"
    );
}
