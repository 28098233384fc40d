//! The one retry loop.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::state::Caller;
use super::{Pool, Pooled, backoff};
use crate::backend::Backend;
use crate::config::PoolConfig;
use crate::error::{Error, ErrorKind};
use crate::shield::{info, warn};
use crate::telemetry::{Count, Timing};
use crate::verdict::{Effect, Verdict};

/// Retries that follow each other more closely than this, back-off aside, share one warning.
const SAME_OUTAGE: Duration = Duration::from_secs(10);
/// Work that is stale more often than this is simply wrong.
const STALE_RETRIES: usize = 4;

pub(crate) struct Failure<E> {
    pub(crate) verdict: Verdict,
    /// What went wrong and what became of the work, as far as the pool can tell.
    pub(crate) error: Error,
    /// The app's own error, which the caller gets instead unless the outcome is unknown.
    pub(crate) own: Option<E>,
}

impl<E> Failure<E> {
    pub(crate) fn new(verdict: Verdict, error: Error) -> Self {
        Self {
            verdict,
            error,
            own: None,
        }
    }
}

/// What the failed attempts of one call add up to.
#[derive(Default)]
struct History {
    retries: usize,
    stale: usize,
    /// Failures whose verdict limits the reruns.
    limited: usize,
    /// The reply to one of them was lost, so it may have taken effect.
    in_doubt: bool,
}

impl History {
    /// Takes in a failure, and returns the delay before the next attempt, if there is to be one.
    fn add(
        &mut self,
        verdict: Verdict,
        call: Call,
        stale_limit: usize,
        config: &PoolConfig,
    ) -> Option<Duration> {
        self.in_doubt |= verdict.effect == Effect::Unknown;
        self.stale += usize::from(verdict.effect == Effect::Stale);
        self.limited += usize::from(verdict.reruns.is_some());
        let delay = match verdict.effect {
            _ if verdict.reruns.is_some_and(|most| self.limited > most) => return None,
            Effect::Failed => return None,
            Effect::Unknown if !call.idempotent => return None,
            Effect::Stale if self.stale > stale_limit => return None,
            Effect::Conflict | Effect::Stale => backoff::after_conflict(self.retries),
            Effect::NotRun | Effect::ReadOnly | Effect::Unknown => {
                backoff::delay(config, self.retries)
            }
        };
        self.retries += 1;
        Some(delay)
    }
}

/// Who asked for some work, and on what terms.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    method: &'static str,
    idempotent: bool,
    caller: Caller,
}

impl Call {
    #[track_caller]
    pub(crate) fn new(method: &'static str, idempotent: bool) -> Self {
        Self {
            method,
            idempotent,
            caller: std::panic::Location::caller(),
        }
    }
}

impl<B: Backend> Pool<B> {
    /// The bound on `attempt` is the one that compiles everywhere. With `AsyncFnMut`, or a trait
    /// of our own, the compiler cannot prove the future `Send` once a closure borrows anything.
    pub(crate) async fn retry<T, E, F>(&self, call: Call, attempt: F) -> Result<T, E>
    where
        F: AsyncFnOnce(&mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
        E: From<Error>,
    {
        let shared = self.shared();
        let _timer = CallTimer(self, call.method, Instant::now());
        let limit = shared.config.acquire_timeout;
        let mut connection = shared.get(limit, call.caller).await?;
        let mut deadline = None;
        let mut history = History::default();
        let failure = loop {
            if let Some(observer) = connection.observer() {
                // Other calls may have filled the cache since, with statements as stale for this one.
                observer.begin_attempt(history.stale > 0);
            }
            let mut failure = match attempt.clone()(&mut connection).await {
                Ok(output) => {
                    connection
                        .observer()
                        .inspect(|observer| observer.attempt_succeeded());
                    return Ok(output);
                }
                Err(failure) => failure,
            };
            // Staleness that only closing cures may be met once on every connection.
            let doomed = connection.link().doomed();
            let stale_limit = STALE_RETRIES + doomed.map_or(0, |_| shared.status().max_size);
            let refused_by_role = (connection.observer())
                .filter(|_| failure.verdict.effect == Effect::ReadOnly)
                .map(|observer| observer.refused_by_role());
            drop(connection);
            if let Some(refused_by_role) = refused_by_role
                && !refused_by_role.await
            {
                failure.verdict = Verdict::failed();
            }

            let Some(delay) = history.add(failure.verdict, call, stale_limit, &shared.config)
            else {
                break failure;
            };
            let now = Instant::now();
            let deadline = *deadline.get_or_insert(now + limit);
            if now + delay >= deadline {
                break failure;
            }
            self.announce_retry(call.method, failure.verdict, &failure.error, delay);

            shared.until_closed(sleep(delay)).await;
            connection = match shared.get(deadline - Instant::now(), call.caller).await {
                Ok(connection) => connection,
                // An error with no source says less than the one that started the retries.
                Err(error) if error.kind() != ErrorKind::Closed && !error.has_source() => {
                    break failure;
                }
                Err(error) => break Failure::new(Verdict::failed(), error),
            };
        };
        if history.in_doubt {
            shared.telemetry.count(Count::UnknownOutcome);
            return Err(failure.error.into_unknown().into());
        }
        Err(failure.own.unwrap_or_else(|| failure.error.into()))
    }

    fn announce_retry(&self, method: &str, verdict: Verdict, error: &Error, delay: Duration) {
        let shared = self.shared();
        let (pool, reason) = (shared.config.name.as_str(), verdict.reason);
        shared.telemetry.count(Count::Retry(reason));
        if matches!(verdict.effect, Effect::Conflict | Effect::Stale) {
            return info!(pool, method, reason, %error, "retrying");
        }
        let now = Instant::now();
        let previous = shared.last_retry.lock().replace(now + delay);
        if previous.is_some_and(|at| now < at + SAME_OUTAGE) {
            info!(pool, method, reason, %error, "retrying");
        } else {
            warn!(pool, method, reason, %error, "retrying");
        }
    }
}

/// Times a call however it ends, cancellation included.
struct CallTimer<'a, B: Backend>(&'a Pool<B>, &'static str, Instant);

impl<B: Backend> Drop for CallTimer<'_, B> {
    fn drop(&mut self) {
        let Self(pool, method, started) = self;
        pool.shared()
            .telemetry
            .time(Timing::Call(method), started.elapsed());
    }
}
