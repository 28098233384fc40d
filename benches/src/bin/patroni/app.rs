//! An app that writes through one pool on one route, and keeps a record of every call.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bench::peer::{ACQUIRE_TIMEOUT, Kind, Peer};
use testkit::{Call, Ledger, Pace, Told, Writers, numbers_where};
use tokio::time::{Instant, timeout};
use tokio_postgres::Client;

use crate::route::{Network, Route};
use crate::style::Style;
use crate::way::{Insert, Way};

pub const CONNECTIONS: usize = 8;
pub const WRITERS: u32 = 12;
pub const PACE: Duration = Duration::from_millis(100);
/// Longer than a pool's timeouts in a row: for a connection, for a silent server, and for retries.
pub const HANG: Duration = Duration::from_secs(2 * ACQUIRE_TIMEOUT.as_secs() + 60);
/// How long writes must go on without an error for an app to be well.
pub const STEADY: Duration = Duration::from_secs(3);

/// `port` tells which node took the write.
pub const ADD_COLUMNS: &str =
    "ALTER TABLE numbers ADD app text, ADD port text DEFAULT current_setting('port')";

pub struct App {
    pub name: String,
    pub style: Style,
    /// It keeps each error's message, and the way of writing that met it.
    pub ledger: Ledger<(Way, String)>,
    peer: Peer,
    insert: Insert,
}

/// An app's numbers, in order.
pub struct Stored {
    pub all: Vec<i64>,
    pub by_this_leader: Vec<i64>,
}

impl App {
    pub async fn new(route: Route, style: Style, network: &mut Network) -> Result<Self> {
        let name = format!("{route}, {style}");
        let mut url = network.open(route, "postgres").await;
        if style.kind() != Kind::Mendpool {
            // The driver would wait for a frozen first host at every attempt.
            url += "&load_balance_hosts=random";
        }
        let peer = style.kind().build(&url, CONNECTIONS)?;
        if let (Style::ExactlyOnce | Style::BorrowedOnce, Peer::Mendpool(pool)) = (style, &peer) {
            pool.create_commit_table().await?;
        }
        // It sleeps, so that the fault also finds writes that have not reached their commit.
        let sql = format!("INSERT INTO numbers SELECT $1::int8, '{name}' FROM pg_sleep(0.02)");
        Ok(Self {
            name,
            style,
            ledger: Ledger::default(),
            peer,
            insert: Insert {
                sql,
                behind_pooler: route == Route::PgBouncer,
            },
        })
    }

    pub fn start_writers(self: &Arc<Self>, writers: &mut Writers) {
        let (app, ways) = (self.clone(), self.style.ways());
        let write = async move |writer, n| {
            let way = ways[writer as usize % ways.len()];
            let written = timeout(HANG, way.write(&app.peer, &app.insert, n)).await;
            let written = written.unwrap_or_else(|_| Err((Told::Nothing, "hung".into())));
            written.map_err(|(told, message)| (told, (way, message)))
        };
        writers.start(&self.ledger, WRITERS, Pace::Every(PACE), write);
    }

    /// Whether calls have ended lately, and all of them in success.
    pub fn is_well(&self) -> bool {
        let calls = self.ledger.calls();
        let lately = |end: fn(&Call<_>) -> Option<Instant>| {
            let last = calls.iter().filter_map(end).max();
            last.is_some_and(|at| at.elapsed() < STEADY)
        };
        lately(Call::succeeded_at) && !lately(Call::failed_at)
    }

    pub async fn stored(&self, leader: &Client) -> Stored {
        let ours = format!("app = '{}'", self.name);
        let here = format!("{ours} AND port = current_setting('port')");
        Stored {
            all: numbers_where(leader, &ours).await,
            by_this_leader: numbers_where(leader, &here).await,
        }
    }
}
