//! How a pool of replicas has done lately.

use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::samples::PATIENCE;
use crate::error::Error;
use crate::pool::{Pool, SingleFlight, patiently};
use crate::postgres::backend::PgBackend;
use crate::shield::{info, warn};

/// For this long after a check has failed, reads wait for their own check's answer before they
/// are sent. A slow read that is sent with a failing check is cancelled, at the cost of its connection.
const WARY_FOR: Duration = Duration::from_secs(3);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Standing {
    /// No read waits for it until a trial has succeeded.
    is_out: AtomicBool,
    trial: SingleFlight,
    last_behind: Mutex<Option<Instant>>,
    last_warning: Mutex<Option<Instant>>,
}

impl Standing {
    pub fn of<B: PgBackend>(replicas: &Pool<B>) -> Arc<Self> {
        replicas.backend().postgres().extensions.get()
    }

    pub fn is_out(&self) -> bool {
        self.is_out.load(Relaxed)
    }

    pub fn is_wary(&self) -> bool {
        (self.last_behind.lock()).is_some_and(|at| at.elapsed() < WARY_FOR)
    }

    pub fn note_behind(&self) {
        *self.last_behind.lock() = Some(Instant::now());
    }

    pub fn take_out<B: PgBackend>(&self, replicas: &Pool<B>) {
        if !self.is_out.swap(true, Relaxed) {
            let pool = &replicas.config().name;
            info!(pool, "no replica is at hand: reading from the primary");
        }
    }

    pub fn warn<B: PgBackend>(&self, replicas: &Pool<B>, trouble: impl Display) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS) {
            *last = Some(Instant::now());
            drop(last);
            let pool = &replicas.config().name;
            warn!(pool, "{trouble}: passing it over");
        }
    }

    pub fn try_again<B: PgBackend>(self: &Arc<Self>, replicas: &Pool<B>) {
        drop(self.trial.start(|| self.clone().trial(replicas.clone())));
    }

    async fn trial<B: PgBackend>(self: Arc<Self>, replicas: Pool<B>) -> Duration {
        let config = replicas.config();
        let mut answer = pin!(async {
            let connection = replicas.get_timeout(Duration::MAX).await?;
            let rows = connection.pg().session.ask("SELECT 1");
            Ok::<_, Error>(rows.await?.is_some())
        });
        let mut answered = patiently(PATIENCE, &mut answer).await;
        if answered.is_none() {
            self.take_out(&replicas);
            answered = timeout(config.check_timeout, answer).await.ok();
        }
        if matches!(answered, Some(Ok(true))) && self.is_out.swap(false, Relaxed) {
            info!(pool = config.name, "reading from the replicas again");
        }
        Duration::ZERO
    }
}
