//! Running a request with retries, on any backend.

use std::fmt;

use futures_util::future::OptionFuture;
use scopeguard::ScopeGuard;

use super::call::{Call, Failure, Limits};
use super::{Pool, Pooled};
use crate::backend::Backend;
use crate::error::{Error, ErrorKind};
use crate::verdict::Effect;

impl<B: Backend> Pool<B> {
    /// Runs `request` on a connection, and again while [`Backend::classify`] says that it took no
    /// effect, for up to `acquire_timeout`. The verdict covers the whole closure, so it should
    /// make one request, and none that can commit and then fail. `method` labels the metrics and logs.
    ///
    /// On PostgreSQL the verdict and the [`Outcome`](crate::Outcome) are those of the requests that
    /// the closure made, by the same rules as for `execute`. It fails if the closure leaves a
    /// transaction open.
    ///
    /// Cancelling it closes the connection in use; the request may still take effect.
    ///
    /// # Errors
    /// Those of [`get`](Self::get), or the backend's last error as the source of
    /// [`ErrorKind::Statement`] or [`ErrorKind::OutcomeUnknown`].
    #[track_caller]
    pub fn run<T, F>(
        &self,
        method: &'static str,
        request: F,
    ) -> impl Future<Output = Result<T, Error>>
    where
        F: AsyncFnOnce(&mut B::Connection) -> Result<T, B::Error> + Clone,
    {
        self.retry(
            Call::new(method, Limits::default()),
            async move |connection| attempt(connection, request).await,
        )
    }

    /// Declares that the next call does no harm if it takes effect twice. It is then repeated
    /// even when its outcome is unknown.
    pub fn idempotent(&self) -> Idempotent<'_, B> {
        Idempotent(self)
    }
}

/// A pool's calls, for work that is safe to repeat. See [`Pool::idempotent`].
#[must_use]
pub struct Idempotent<'a, B: Backend>(pub(crate) &'a Pool<B>);

impl<B: Backend> Idempotent<'_, B> {
    /// Like [`Pool::run`], also in what cancelling it does.
    #[track_caller]
    pub fn run<T, F>(
        self,
        method: &'static str,
        request: F,
    ) -> impl Future<Output = Result<T, Error>>
    where
        F: AsyncFnOnce(&mut B::Connection) -> Result<T, B::Error> + Clone,
    {
        self.0.retry(
            Call::new(method, Limits::idempotent()),
            async move |connection| attempt(connection, request).await,
        )
    }
}

impl<B: Backend> fmt::Debug for Idempotent<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Idempotent").field(self.0).finish()
    }
}

async fn attempt<B: Backend, T>(
    connection: &mut Pooled<B>,
    request: impl AsyncFnOnce(&mut B::Connection) -> Result<T, B::Error>,
) -> Result<T, Failure<Error>> {
    let if_dropped = connection.link().clone().close_if_dropped();
    let result = request(connection).await;
    ScopeGuard::into_inner(if_dropped);
    let error = match result {
        Ok(output) => return Ok(output),
        Err(error) => error,
    };
    let report = connection.observer().map(|it| it.report(Some(&error)));
    let report = OptionFuture::from(report).await;
    let verdict = connection.act_on(&error);
    let error = Error::caused(ErrorKind::Statement, "request failed", error);
    let Some(mut report) = report else {
        return Err(Failure::new(verdict, error.with_outcome(verdict.outcome())));
    };
    // The backend has the last word, since it may know errors or effects that its observer does not.
    // And an error of which the observer knows nothing may have come from another connection.
    if !verdict.defers_to_observer || report.verdict.effect == Effect::Failed {
        if verdict.effect != report.verdict.effect {
            report.outcome = verdict.outcome();
        }
        report.verdict = verdict;
    }
    Err(Failure::reported(report, error))
}
