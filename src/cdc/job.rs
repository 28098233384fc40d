//! What the two jobs share: a task, a connection of their own, and rounds with a deadline.

use std::time::Duration;

use metrics::{Label, describe_gauge, gauge};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::backend::Backend;
use crate::error::{Error, ErrorKind};
use crate::pool::{Pool, Pooled};
use crate::shield::shield;
use crate::verdict::Action;

pub(super) struct Job<B: Backend> {
    /// Never the app's own pool, which a clone would keep open.
    companion: Pool<B>,
    /// The name of the app's pool.
    pub(super) pool: String,
    timeout: Duration,
}

impl<B: Backend> Job<B> {
    /// Runs `work` until the handle is dropped, or the pool is closed or dropped.
    pub(super) fn spawn<F: Future<Output = ()> + Send + 'static>(
        pool: &Pool<B>,
        name: &str,
        timeout: Duration,
        work: impl FnOnce(Self) -> F,
    ) -> Result<AbortOnDropHandle<()>, Error> {
        let runtime = Handle::try_current().map_err(|_| {
            Error::config(format_args!(
                "{name} must be started inside a tokio runtime"
            ))
        })?;
        if pool.is_closed() {
            return Err(Error::closed());
        }
        let companion = pool.companion(name);
        let work = work(Self {
            companion: companion.clone(),
            pool: pool.config().name.clone(),
            timeout,
        });
        Ok(AbortOnDropHandle::new(runtime.spawn(async move {
            companion.until_closed(work).await;
        })))
    }

    pub(super) fn backend(&self) -> &B {
        self.companion.backend()
    }

    pub(super) fn labels(&self) -> Vec<Label> {
        vec![
            Label::new("pool", self.pool.clone()),
            Label::new("endpoint", self.backend().endpoint()),
        ]
    }

    pub(super) async fn begin_round(&self) -> Result<Round<B>, Error> {
        Ok(Round {
            companion: self.companion.clone(),
            deadline: Instant::now() + self.timeout,
            connection: self.companion.get_timeout(self.timeout).await?,
            in_flight: false,
        })
    }
}

/// A few requests on one connection, under one deadline. None is ever repeated.
pub(super) struct Round<B: Backend> {
    companion: Pool<B>,
    connection: Pooled<B>,
    deadline: Instant,
    in_flight: bool,
}

impl<B: Backend> Round<B> {
    /// Makes one request. A failure has the backend's error, if there is one, as its source.
    pub(super) async fn ask<'r, T, F>(
        &'r mut self,
        request: impl FnOnce(&'r mut B::Connection) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, B::Error>>,
    {
        let late = || Error::new(ErrorKind::OutcomeUnknown, "no answer within the timeout");
        if Instant::now() >= self.deadline {
            return Err(late());
        }
        let link = self.connection.link().clone();
        self.in_flight = true;
        let answer = timeout_at(self.deadline, request(&mut self.connection)).await;
        let answer = answer.map_err(|_| late())?;
        self.in_flight = false;
        answer.map_err(|error| {
            let verdict = self.companion.backend().classify(&error);
            if verdict.action != Action::Keep {
                link.report(verdict.action, verdict.reason);
            }
            Error::caused(ErrorKind::Statement, "statement failed", error)
        })
    }

    /// Whether the time is up or the connection is lost.
    pub(super) fn is_over(&self) -> bool {
        Instant::now() >= self.deadline || self.connection.link().doomed().is_some()
    }
}

impl<B: Backend> Drop for Round<B> {
    fn drop(&mut self) {
        // Half a request leaves a connection in a state that nobody knows.
        if self.in_flight {
            self.connection.link().doom("abandoned");
        }
    }
}

/// Keeps no handle: one made before the recorder is installed would stay dead.
pub(super) fn set_gauge(name: &'static str, help: &'static str, labels: &[Label], value: f64) {
    shield(|| {
        describe_gauge!(name, help);
        gauge!(name, labels.iter()).set(value);
    });
}
