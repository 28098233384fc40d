//! Replica reads, listeners and advisory locks, which meet each fault beside the writers.

mod findings;
mod listener;
mod lock;
mod reads;
mod record;

use anyhow::Result;
use futures_util::future::join_all;
use mendpool::{PgPool, PoolConfig};
use tokio::time::Instant;

pub use findings::Findings;

use crate::fault::{Fault, Timeline};
use crate::route::{Network, Route};
use listener::ListenerCheck;
use lock::LockCheck;
use reads::ReadCheck;

/// Enough for a writer and its readers.
const CONNECTIONS: usize = 4;

#[derive(Default)]
pub struct Checks {
    reads: Vec<ReadCheck>,
    listeners: Vec<ListenerCheck>,
    locks: Vec<LockCheck>,
}

impl Checks {
    pub const SCHEMA: &str = reads::SCHEMA;

    pub async fn start(routes: &[Route], network: &mut Network) -> Result<Self> {
        let mut checks = Self::default();
        for &route in routes {
            checks.reads.push(ReadCheck::start(route, network).await?);
            if route.has_sessions() {
                checks
                    .listeners
                    .push(ListenerCheck::start(route, network).await?);
                checks.locks.push(LockCheck::start(route, network).await?);
            }
        }
        Ok(checks)
    }

    /// Names one that does not work just now.
    pub fn unwell(&self) -> Option<String> {
        let reads = self.reads.iter().find_map(ReadCheck::unwell);
        reads
            .or_else(|| self.listeners.iter().find_map(ListenerCheck::unwell))
            .or_else(|| self.locks.iter().find_map(LockCheck::unwell))
    }

    pub async fn finish(
        mut self,
        fault: Fault,
        timeline: Timeline,
        checkpointed: Instant,
    ) -> Vec<Findings> {
        let mut reads = Findings::new(&reads::HEADER);
        for check in &self.reads {
            check.judge(timeline, checkpointed, &mut reads);
        }
        let mut locks = Findings::new(&lock::HEADER);
        for check in &self.locks {
            check.judge(fault, timeline, &mut locks);
        }
        join_all(self.listeners.iter_mut().map(ListenerCheck::drain)).await;
        let mut listeners = Findings::new(&listener::HEADER);
        for check in &self.listeners {
            check.judge(timeline, &mut listeners);
        }
        vec![reads, listeners, locks]
    }
}

pub fn print_legend() {
    println!("Beside the writers, further mendpool pools with default times meet each fault.\n");
    reads::print_legend();
    listener::print_legend();
    lock::print_legend();
}

fn pool(name: String, url: &str) -> Result<PgPool> {
    let config = PoolConfig::default().name(name).max_size(CONNECTIONS);
    Ok(PgPool::new(url, config)?)
}
