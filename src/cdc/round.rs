//! A few requests on a dedicated connection, under one deadline. None is ever repeated.

use std::time::Duration;

use scopeguard::ScopeGuard;
use tokio::time::{Instant, timeout_at};

use crate::backend::Backend;
use crate::error::{Error, ErrorKind};
use crate::pool::{Dedicated, Pooled};
use crate::verdict::Action;

pub(super) struct Round<B: Backend> {
    dedicated: Dedicated<B>,
    connection: Pooled<B>,
    deadline: Instant,
}

impl<B: Backend> Round<B> {
    pub(super) async fn begin(dedicated: &Dedicated<B>, timeout: Duration) -> Result<Self, Error> {
        Ok(Self {
            dedicated: dedicated.clone(),
            deadline: Instant::now() + timeout,
            connection: dedicated.get(timeout).await?,
        })
    }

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
        let in_flight = self.connection.link().clone().close_if_dropped();
        let answer = timeout_at(self.deadline, request(&mut self.connection)).await;
        let answer = answer.map_err(|_| late())?;
        let link = ScopeGuard::into_inner(in_flight);
        answer.map_err(|error| {
            let verdict = self.dedicated.backend().classify(&error);
            if verdict.action != Action::Keep {
                link.report(verdict.action, verdict.reason);
            }
            Error::caused(ErrorKind::Statement, "statement failed", error)
        })
    }

    /// Whether the time is up or the connection is lost.
    pub(super) fn is_over(&self) -> bool {
        Instant::now() >= self.deadline || self.connection.link().close_reason().is_some()
    }
}
