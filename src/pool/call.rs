//! One of the pool's own calls: its limits, and how an attempt at it can fail.

use std::pin::Pin;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};

use super::link::Caller;
use super::observer::AttemptReport;
use super::trace::Database;
use crate::config::MAX_DURATION;
use crate::error::{Error, ErrorKind};
use crate::verdict::Verdict;

/// When a call is repeated, and for how long.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) idempotent: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_attempts: Option<usize>,
}

impl Limits {
    pub(crate) fn idempotent() -> Self {
        Self {
            idempotent: true,
            ..Self::default()
        }
    }
}

/// Who asked for some work, and within what limits.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(super) method: &'static str,
    pub(super) limits: Limits,
    pub(super) caller: Caller,
    pub(super) database: Option<&'a dyn Database>,
    pub(super) sql: Option<&'a str>,
    mistake: Option<&'static str>,
}

impl<'a> Call<'a> {
    #[track_caller]
    pub(crate) fn new(method: &'static str, limits: Limits) -> Self {
        Self {
            method,
            limits,
            caller: std::panic::Location::caller(),
            database: None,
            sql: None,
            mistake: None,
        }
    }

    /// Gives its span something to say.
    pub(crate) fn on(mut self, database: &'a dyn Database, sql: Option<&'a str>) -> Self {
        (self.database, self.sql) = (Some(database), sql);
        self
    }

    /// With a `mistake` in its terms, it fails before it begins.
    pub(crate) fn unless(mut self, mistake: Option<&'static str>) -> Self {
        self.mistake = mistake;
        self
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        if let Some(mistake) = self.mistake {
            Err(Error::config(mistake))
        } else if self.limits.max_attempts == Some(0) {
            Err(Error::config("max_attempts must be at least 1"))
        } else if self.limits.timeout.is_some() && Handle::try_current().is_err() {
            Err(Error::no_runtime())
        } else {
            Ok(())
        }
    }
}

pub(crate) struct Failure<E> {
    pub(crate) verdict: Verdict,
    /// What went wrong and what became of the work, as far as the pool can tell.
    pub(crate) error: Error,
    /// The app's own error, which the caller gets instead unless the outcome is unknown.
    pub(crate) own: Option<E>,
    /// See `AttemptReport`.
    pub(crate) needs_idempotence: bool,
}

impl<E> Failure<E> {
    pub(crate) fn new(verdict: Verdict, error: Error) -> Self {
        Self {
            verdict,
            error,
            own: None,
            needs_idempotence: false,
        }
    }

    pub(crate) fn reported(report: AttemptReport, error: Error) -> Self {
        let error = error.adding(report.cause_of_end);
        Self {
            needs_idempotence: report.needs_idempotence,
            ..Self::new(report.verdict, error.with_outcome(report.outcome))
        }
    }
}

/// A call's time. With a timeout, everything ends then. Without one, the first wait for a
/// connection gets `acquire_timeout`, the first failure as much again, and
/// attempts have no limit.
pub(super) struct Clock {
    pub(super) timeout: Option<Duration>,
    acquire_timeout: Duration,
    deadline: Option<Instant>,
}

impl Clock {
    pub(super) fn new(limits: Limits, acquire_timeout: Duration, started: Instant) -> Self {
        let timeout = limits.timeout.map(|timeout| timeout.min(MAX_DURATION));
        Self {
            timeout,
            acquire_timeout,
            deadline: timeout.map(|timeout| started + timeout),
        }
    }

    pub(super) fn note_failure(&mut self) {
        let from_now = Instant::now() + self.acquire_timeout;
        self.deadline.get_or_insert(from_now);
    }

    pub(super) fn left(&self) -> Duration {
        (self.deadline).map_or(self.acquire_timeout, |end| end - Instant::now())
    }

    /// `None` if the timeout comes first. An attempt that has no time left is not begun.
    pub(super) async fn limit<F: Future>(&self, attempt: Pin<&mut F>) -> Option<F::Output> {
        match self.timeout.and(self.deadline) {
            None => Some(attempt.await),
            Some(end) if end <= Instant::now() => None,
            Some(end) => Box::pin(timeout_at(end, attempt)).await.ok(),
        }
    }

    /// The error of a call that had to stop with `error`, if its timeout is why.
    pub(super) fn timed_out(&self, error: &Error) -> Option<Error> {
        let timeout = self.timeout.filter(|_| self.left().is_zero())?;
        let context = format!("timed out after {timeout:?}");
        Some(error.clone().within(ErrorKind::TimedOut, &context))
    }
}
