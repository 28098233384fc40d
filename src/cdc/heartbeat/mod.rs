//! The heartbeat: one small row per interval.

mod backend;
mod beater;
mod config;
mod meter;
#[cfg(feature = "postgres")]
mod postgres;

use tokio_util::task::AbortOnDropHandle;

use crate::error::Error;
use crate::pool::{Dedicated, Needs, Pool};
pub use backend::{HeartbeatBackend, HeartbeatFault, HeartbeatTable};
use beater::Beater;
pub use config::HeartbeatConfig;

/// Writes one small row per interval, until it is dropped or its pool is closed or dropped.
/// It keeps a serverless database awake.
///
/// ```no_run
/// use mendpool::cdc::{Heartbeat, HeartbeatBackend, HeartbeatConfig};
///
/// # async fn serve(pool: mendpool::Pool<impl HeartbeatBackend>) -> Result<(), mendpool::Error> {
/// let _heartbeat = Heartbeat::start(&pool, HeartbeatConfig::default().stream("orders"))?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the heartbeat stops when this is dropped"]
pub struct Heartbeat {
    task: Option<AbortOnDropHandle<()>>,
}

impl Heartbeat {
    /// Starts beating, the first time at once. It does not wait for the server. If `config` turns
    /// the heartbeat off, it checks nothing and starts nothing.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if a setting is invalid or there is no tokio runtime;
    /// [`Closed`](crate::ErrorKind::Closed) if the pool is closed.
    pub fn start<B: HeartbeatBackend>(
        pool: &Pool<B>,
        config: HeartbeatConfig,
    ) -> Result<Self, Error> {
        if config.is_off() {
            return Ok(Self { task: None });
        }
        config.validate::<B>()?;
        let task = Dedicated::new(pool, "heartbeat", Needs::PrimaryIfListed)?
            .spawn(|dedicated| Beater::new(dedicated, config).run());
        Ok(Self { task: Some(task) })
    }

    /// False if it was turned off, and once its pool has closed. It says nothing of success.
    pub fn is_running(&self) -> bool {
        self.task.as_ref().is_some_and(|task| !task.is_finished())
    }
}
