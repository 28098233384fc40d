//! The slot watch: gauges and warnings for PostgreSQL's replication slots.

mod config;
mod gauges;
mod health;
mod reading;
mod watcher;

use tokio_util::task::AbortOnDropHandle;

use crate::error::Error;
use crate::pool::{Dedicated, Needs};
use crate::postgres::PgPool;
pub use config::SlotWatchConfig;
use watcher::Watcher;

/// Reads the server's replication slots at each interval, publishes their gauges and warns of those
/// in trouble, until it is dropped or its pool is closed or dropped. It needs no privilege. Run one
/// watch for each pool name and endpoint.
///
/// ```no_run
/// use mendpool::cdc::{SlotWatch, SlotWatchConfig};
///
/// # async fn serve(pool: mendpool::PgPool) -> Result<(), mendpool::Error> {
/// let _watch = SlotWatch::start(&pool, SlotWatchConfig::default().slots(["debezium"]))?;
/// # Ok(()) }
/// ```
///
/// It warns once when a slot reaches 70% and 85% of `max_slot_wal_keep_size`, stays inactive, or is
/// unreserved, lost or gone, and when it cannot read the slots. A percentage warning stands until
/// the slot is 5 points below it. Without that setting, only the alert on retained bytes notices a
/// consumer that falls behind.
#[derive(Debug)]
#[must_use = "the watch stops when this is dropped"]
pub struct SlotWatch {
    task: Option<AbortOnDropHandle<()>>,
}

impl SlotWatch {
    /// Starts watching, the first time at once. It does not wait for the server. If `config` turns
    /// the watch off, it checks nothing and starts nothing.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if a setting is invalid or there is no tokio runtime;
    /// [`Closed`](crate::ErrorKind::Closed) if the pool is closed.
    pub fn start(pool: &PgPool, config: SlotWatchConfig) -> Result<Self, Error> {
        if config.is_off() {
            return Ok(Self { task: None });
        }
        config.validate()?;
        let task = Dedicated::new(pool, "slot_watch", Needs::PrimaryIfListed)?
            .spawn(|dedicated| Watcher::new(dedicated, config).run());
        Ok(Self { task: Some(task) })
    }

    /// False if it was turned off, and once its pool has closed. It says nothing of the slots.
    pub fn is_running(&self) -> bool {
        self.task.as_ref().is_some_and(|task| !task.is_finished())
    }
}
