//! The one retry loop.

#[cfg(test)]
mod tests;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::call::{Call, Clock, Failure};
use super::observer::Observer;
use super::{Pool, Pooled, backoff};
use crate::backend::Backend;
use crate::config::PoolConfig;
use crate::error::{Error, ErrorKind, Outcome};
use crate::shield::{info, warn};
use crate::telemetry::{Count, Timing};
use crate::verdict::{Effect, Verdict};

/// Retries that follow each other more closely than this, back-off aside, share one warning.
const SAME_OUTAGE: Duration = Duration::from_secs(10);
/// Work that is stale more often than this is simply wrong.
const STALE_RETRIES: usize = 4;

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
            _ if call.limits.max_attempts == Some(self.retries + 1) => return None,
            _ if verdict.reruns.is_some_and(|most| self.limited > most) => return None,
            Effect::Failed => return None,
            Effect::Unknown if !call.limits.idempotent => return None,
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

impl<B: Backend> Pool<B> {
    /// The bound on `attempt` is the one that compiles everywhere. With `AsyncFnMut`, or a trait
    /// of our own, the compiler cannot prove the future `Send` once a closure borrows anything.
    pub(crate) async fn retry<T, E, F>(&self, call: Call, attempt: F) -> Result<T, E>
    where
        F: AsyncFnOnce(&mut Pooled<B>) -> Result<T, Failure<T, E>> + Clone,
        E: From<Error>,
    {
        call.validate()?;
        let shared = self.shared();
        let timer = CallTimer(self, call.method, Instant::now());
        let mut clock = Clock::new(call.limits, shared.config.acquire_timeout, timer.2);
        let first = shared.get(clock.left(), call.caller).await;
        let mut connection = first.map_err(|error| clock.timed_out(&error).unwrap_or(error))?;
        let mut history = History::default();
        let failure = loop {
            if let Some(observer) = connection.observer() {
                // Other calls may have filled the cache since, with statements as stale for this one.
                observer.begin_attempt(history.stale > 0);
            }
            let result = clock.limit(pin!(attempt.clone()(&mut connection))).await;
            let failure = match result {
                Some(Ok(output)) => {
                    connection
                        .observer()
                        .inspect(|observer| observer.attempt_succeeded());
                    return Ok(output);
                }
                Some(Err(failure)) => failure,
                None => Box::pin(interrupted(connection.observer().cloned())).await,
            };
            clock.note_failure();
            // Staleness that only closing cures may be met once on every connection.
            let doomed = connection.link().doomed();
            let stale_limit = STALE_RETRIES + doomed.map_or(0, |_| shared.status().max_size);
            let failure = match Box::pin(self.look_into(failure, connection, &clock)).await {
                Ok(output) => return Ok(output),
                Err(failure) => failure,
            };

            let Some(delay) = history.add(failure.verdict, call, stale_limit, &shared.config)
            else {
                break failure;
            };
            if delay >= clock.left() {
                if clock.has_timeout() {
                    shared.until_closed(sleep(clock.left())).await;
                }
                break failure;
            }
            self.announce_retry(call.method, failure.verdict, &failure.error, delay);

            shared.until_closed(sleep(delay)).await;
            connection = match shared.get(clock.left(), call.caller).await {
                Ok(connection) => connection,
                // An error with no source says less than the one that started the retries.
                Err(error) if error.kind() != ErrorKind::Closed && !error.has_source() => {
                    break failure;
                }
                Err(error) => break Failure::new(Verdict::failed(), error),
            };
        };
        let (error, own) = match history.in_doubt {
            true => {
                shared.telemetry.count(Count::UnknownOutcome);
                (failure.error.into_unknown(), None)
            }
            false => (failure.error, failure.own),
        };
        Err(match clock.timed_out(&error) {
            Some(timed_out) => timed_out.into(),
            None => own.unwrap_or_else(|| error.into()),
        })
    }

    /// Returns the connection, and asks what can only be asked after that. `Ok` if the work turns
    /// out to have been applied.
    async fn look_into<T, E>(
        &self,
        mut failure: Failure<T, E>,
        connection: Pooled<B>,
        clock: &Clock,
    ) -> Result<T, Failure<T, E>> {
        let refused_by_role = (connection.observer())
            .filter(|_| failure.verdict.effect == Effect::ReadOnly)
            .map(|observer| observer.refused_by_role());
        drop(connection);
        if let Some(mut refused_by_role) = refused_by_role
            && clock.limit(Pin::new(&mut refused_by_role)).await == Some(false)
        {
            failure.verdict = Verdict::failed();
        }
        let Some(doubt) = failure.doubt.take() else {
            return Err(failure);
        };
        let settled = match timeout(clock.left_to_settle(), doubt.settling).await {
            Ok(settled) => settled.map_err(|error| error.to_string()),
            Err(_) => Err("there was no answer in time".to_owned()),
        };
        let count = |outcome| self.shared().telemetry.count(Count::settling(outcome));
        let (reason, error) = (failure.verdict.reason, failure.error);
        match settled {
            Ok(true) => {
                count(Outcome::Applied);
                Ok(doubt.output)
            }
            Ok(false) => {
                count(Outcome::NotApplied);
                let error = error.with_outcome(Outcome::NotApplied);
                Err(Failure::new(Verdict::not_run(reason), error))
            }
            Err(why) => {
                count(Outcome::Unknown);
                let error = error.adding(Some(format!("cannot settle it: {why}")));
                Err(Failure::new(failure.verdict, error))
            }
        }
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

/// The failure of an attempt that its timeout has ended. Returning its connection cancels it.
async fn interrupted<T, E>(observer: Option<Arc<dyn Observer>>) -> Failure<T, E> {
    let outcome = match observer {
        Some(observer) => observer.outcome_so_far().await,
        None => Outcome::Unknown,
    };
    let verdict = match outcome {
        Outcome::Unknown => Verdict::unknown("timeout").at_most(0),
        Outcome::Applied | Outcome::NotApplied => Verdict::failed(),
    };
    let error = Error::new(ErrorKind::Statement, "the work had not finished");
    Failure::new(verdict, error.with_outcome(outcome))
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
