//! An app that writes through one pool on one route, and keeps a record of every call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use bench::peer::Peer;
use parking_lot::Mutex;
use testkit::{Ledger, Told};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_postgres::Client;

use crate::route::Route;
use crate::style::Style;
use crate::way::{Failure, Insert, Way};

pub const CONNECTIONS: usize = 8;
pub const WRITERS: u32 = 12;
pub const PACE: Duration = Duration::from_millis(100);
/// Longer than a pool's timeouts in a row: for a connection, for a silent server, and for retries.
pub const HANG: Duration = Duration::from_secs(150);
/// How long writes must go on without an error for an app to be well.
const STEADY: Duration = Duration::from_secs(3);

/// No key, so that a repeated write shows. `port` tells which node took the write.
pub const CREATE_TABLE: &str =
    "CREATE TABLE numbers (app text, n int8, port text DEFAULT current_setting('port'))";

/// A call that has ended, or was given up as hung.
pub struct Call {
    pub number: i64,
    pub way: Way,
    pub start: Instant,
    pub end: Instant,
    pub failure: Option<Failure>,
}

pub struct App {
    pub name: String,
    pub style: Style,
    pub ledger: Ledger,
    pub calls: Mutex<Vec<Call>>,
    peer: Peer,
    insert: Insert,
    stopped: AtomicBool,
}

/// An app's numbers, in order.
pub struct Stored {
    pub all: Vec<i64>,
    pub by_this_leader: Vec<i64>,
}

impl App {
    pub async fn new(route: Route, style: Style, url: &str) -> Result<Self> {
        let name = format!("{route}, {style}");
        let peer = style.kind().build(url, CONNECTIONS)?;
        if let (Style::ExactlyOnce, Peer::Mendpool(pool)) = (style, &peer) {
            pool.create_commit_table().await?;
        }
        // It sleeps, so that the fault also finds writes that have not reached their commit.
        let sql = format!("INSERT INTO numbers SELECT '{name}', $1::int8 FROM pg_sleep(0.02)");
        Ok(Self {
            name,
            style,
            ledger: Ledger::default(),
            calls: Mutex::default(),
            peer,
            insert: Insert {
                sql,
                behind_pooler: route == Route::PgBouncer,
            },
            stopped: false.into(),
        })
    }

    /// Each writer starts a write every [`PACE`], unless its last one is still under way.
    pub fn start_writers(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        let ways = self.style.ways().iter().cycle();
        for (writer, &way) in (0..WRITERS).zip(ways) {
            let app = self.clone();
            let mut ticks = interval_at(Instant::now() + PACE * writer / WRITERS, PACE);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            tasks.spawn(async move {
                while !app.stopped.load(Relaxed) {
                    ticks.tick().await;
                    app.write(way).await;
                }
            });
        }
    }

    /// The calls that are under way go on to their end.
    pub fn stop_writers(&self) {
        self.stopped.store(true, Relaxed);
    }

    /// Whether calls have ended lately, and all of them in success.
    pub fn is_well(&self) -> bool {
        let calls = self.calls.lock();
        let is_recent = |call: &&Call| call.end.elapsed() < STEADY;
        let mut recent = calls.iter().rev().take_while(is_recent).peekable();
        recent.peek().is_some() && recent.all(|call| call.failure.is_none())
    }

    pub async fn stored(&self, leader: &Client) -> Result<Stored> {
        let sql = "SELECT ARRAY(SELECT n FROM numbers WHERE app = $1 ORDER BY n),
                          ARRAY(SELECT n FROM numbers WHERE app = $1
                                AND port = current_setting('port') ORDER BY n)";
        let row = leader.query_one(sql, &[&self.name]).await?;
        Ok(Stored {
            all: row.try_get(0)?,
            by_this_leader: row.try_get(1)?,
        })
    }

    async fn write(&self, way: Way) {
        let (number, start) = (self.ledger.next_number(), Instant::now());
        let failure = match timeout(HANG, way.write(&self.peer, &self.insert, number)).await {
            Ok(written) => written.err(),
            Err(_) => Some(Failure {
                told: Told::Nothing,
                message: "hung".into(),
            }),
        };
        let told = failure.as_ref().map_or(Told::Acknowledged, |f| f.told);
        self.ledger.record(number, told);
        self.calls.lock().push(Call {
            number,
            way,
            start,
            end: Instant::now(),
            failure,
        });
    }
}
