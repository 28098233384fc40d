//! The one retry loop.

mod failures;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::future::pending;
use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either::{self, Left, Right};
use scopeguard::ScopeGuard;
use tokio::time::{Instant, sleep};

use super::call::{Call, Clock, Failure};
use super::checkout::Checkout;
use super::trace::Trace;
use super::{Pool, Pooled};
use crate::backend::Backend;
use crate::error::{Error, ErrorKind, Outcome};
use crate::shield::{info, warn};
use crate::telemetry::{Count, Timing};
use crate::verdict::{Effect, Verdict};
use failures::{Failures, STALE_RETRIES};

/// Retries that follow each other more closely than this, back-off aside, share one warning.
const SAME_OUTAGE: Duration = Duration::from_secs(10);

/// A call that has begun. It is timed however it ends, cancellation included.
pub(crate) struct Underway<'a, B: Backend> {
    pool: &'a Pool<B>,
    call: Call<'a>,
    trace: Trace,
    started: Instant,
    clock: Clock,
    failures: Failures,
    is_fallback: bool,
}

impl<B: Backend> Pool<B> {
    pub(crate) fn begin<'a>(&'a self, call: Call<'a>) -> Result<Underway<'a, B>, Error> {
        call.validate()?;
        let started = Instant::now();
        Ok(Underway {
            pool: self,
            call,
            trace: Trace::begin(self.config(), &call),
            started,
            clock: Clock::new(call.limits, self.config().acquire_timeout, started),
            failures: Failures::default(),
            is_fallback: false,
        })
    }

    /// The bound on `attempt` is the one that compiles everywhere. With `AsyncFnMut`, or a trait
    /// of our own, the compiler cannot prove the future `Send` once a closure borrows anything.
    pub(crate) async fn retry<T, E, F>(&self, call: Call<'_>, attempt: F) -> Result<T, E>
    where
        F: AsyncFnOnce(&mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
        E: From<Error>,
    {
        let mut underway = self.begin(call)?;
        let trace = underway.trace();
        let never = pin!(pending::<Infallible>());
        let attempts = underway.retry(attempt, never).map(|Left(result)| result);
        trace.around(pin!(attempts)).await
    }
}

impl<B: Backend> Underway<'_, B> {
    pub(crate) fn trace(&self) -> Trace {
        self.trace.clone()
    }

    /// From now on it is a read that was meant for a replica, and gives way to the pool's own callers.
    pub(crate) fn fall_back(&mut self) {
        self.is_fallback = true;
    }

    pub(crate) fn checkout(&self) -> Checkout {
        Checkout {
            caller: self.call.caller,
            since: self.started,
            timeout: self.clock.timeout,
            is_retry: self.failures.retries > 0,
            is_fallback: self.is_fallback,
        }
    }

    /// Gives the next attempt to `shortcut`, which finds a connection of its own, and must store
    /// nothing. It returns `Ok(None)` if it has made no attempt. `None` if the call goes on.
    pub(crate) async fn shortcut<T, E: From<Error>>(
        &mut self,
        shortcut: Pin<&mut impl Future<Output = Result<Option<T>, Failure<E>>>>,
    ) -> Option<Result<T, E>> {
        let failure = match self.clock.limit(shortcut).await {
            Some(Ok(output)) => return output.map(Ok),
            Some(Err(failure)) => failure,
            None => interrupted(Outcome::NotApplied),
        };
        self.clock.note_failure();
        let delay = (self.failures).add(&failure, self.call, STALE_RETRIES, self.pool.config());
        if delay.is_none() {
            return Some(Err(self.give_up(failure)));
        }
        // There is no pause, since the next attempt goes another way.
        self.announce_retry(&failure, Duration::ZERO);
        None
    }

    /// Makes attempts until the call ends, or `elsewhere` resolves while it waits for a connection.
    pub(crate) async fn retry<T, E, F, W>(
        &mut self,
        attempt: F,
        mut elsewhere: Pin<&mut impl Future<Output = W>>,
    ) -> Either<Result<T, E>, W>
    where
        F: AsyncFnOnce(&mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
        E: From<Error>,
    {
        let (shared, mut last_failure) = (self.pool.shared(), None);
        let failure = loop {
            let (checkout, waiting) = (self.checkout(), self.trace.waiting());
            let entered = shared.enter(checkout, self.clock.left(), &mut elsewhere);
            let mut connection = match entered.await {
                Ok(Left(connection)) => connection,
                Ok(Right(output)) => {
                    self.clock.note_failure();
                    return Right(output);
                }
                Err(error) => {
                    // An error with no source says less than the one that started the retries.
                    let says_less = error.kind() != ErrorKind::Closed && error.get_ref().is_none();
                    let earlier = last_failure.filter(|_| says_less);
                    break earlier.unwrap_or_else(|| Failure::new(Verdict::failed(), error));
                }
            };
            drop(waiting);
            self.trace.attempt_begins(connection.observer());
            if let Some(observer) = connection.observer() {
                // Other calls may have filled the cache since, with statements as stale for this one.
                observer.begin_attempt(self.failures.stale > 0);
            }
            let lent_at = connection.lent_at();
            let if_abandoned = scopeguard::guard((), |()| {
                (shared.state.lock().queue).note_abandoned(&checkout, lent_at, Instant::now());
            });
            let result = (self.clock.limit(pin!(attempt.clone()(&mut connection)))).await;
            match result {
                Some(_) => ScopeGuard::into_inner(if_abandoned),
                None => drop(if_abandoned),
            }
            if checkout.timeout.is_some() && matches!(result, Some(Ok(_))) {
                (shared.state.lock().queue).note_success(&checkout, lent_at, Instant::now());
            }
            let failure = match result {
                Some(Ok(output)) => match connection.end_attempt().await {
                    Ok(()) => return Left(Ok(output)),
                    Err(failure) => failure,
                },
                Some(Err(failure)) => failure,
                None => interrupted(match connection.observer().cloned() {
                    Some(observer) => observer.report(None).await.outcome,
                    None => Outcome::Unknown,
                }),
            };
            self.clock.note_failure();
            // If it costs this connection, each of the others may fail in the same way once.
            let close_reason = connection.link().close_reason();
            let stale_limit = STALE_RETRIES + close_reason.map_or(0, |_| shared.status().max_size);
            let failure = Box::pin(self.look_into(failure, connection)).await;

            let delay = (self.failures).add(&failure, self.call, stale_limit, &shared.config);
            let Some(delay) = delay else {
                break failure;
            };
            if delay >= self.clock.left() {
                if self.clock.timeout.is_some() {
                    shared.until_closed(sleep(self.clock.left())).await;
                }
                break failure;
            }
            self.announce_retry(&failure, delay);

            tokio::select! {
                biased;
                _ = shared.until_closed(sleep(delay)) => last_failure = Some(failure),
                output = &mut elsewhere => return Right(output),
            }
        };
        Left(Err(self.give_up(failure)))
    }

    /// What the caller is told of the last failure.
    fn give_up<E: From<Error>>(&self, failure: Failure<E>) -> E {
        let (error, own) = match self.failures.in_doubt {
            true => {
                self.pool.count(Count::UnknownOutcome);
                (failure.error.into_unknown(), None)
            }
            false => (failure.error, failure.own),
        };
        // If others were served meanwhile, nothing is slow or stuck: there are too many callers.
        let state = &self.pool.shared().state;
        let is_overload =
            error.kind() == ErrorKind::Busy && state.lock().queue.has_moved_since(self.started);
        let (error, own) = match self.clock.timed_out(&error).filter(|_| !is_overload) {
            Some(timed_out) => (timed_out, None),
            None => (error, own),
        };
        self.trace.gives_up(&error);
        own.unwrap_or_else(|| error.into())
    }

    /// Returns the connection, and asks what can only be asked after that.
    async fn look_into<E>(&self, mut failure: Failure<E>, connection: Pooled<B>) -> Failure<E> {
        let refused_by_role = (connection.observer())
            .filter(|_| failure.verdict.effect == Effect::ReadOnly)
            .map(|observer| observer.refused_by_role());
        drop(connection);
        if let Some(mut refused_by_role) = refused_by_role
            && self.clock.limit(Pin::new(&mut refused_by_role)).await == Some(false)
        {
            failure.verdict = Verdict::failed();
        }
        failure
    }

    fn announce_retry<E>(&self, failure: &Failure<E>, delay: Duration) {
        let Failure { verdict, error, .. } = failure;
        let (shared, method) = (self.pool.shared(), self.call.method);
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

impl<B: Backend> Drop for Underway<'_, B> {
    fn drop(&mut self) {
        let (shared, elapsed) = (self.pool.shared(), self.started.elapsed());
        shared
            .telemetry
            .time(Timing::Call(self.call.method), elapsed);
        self.trace.end(&shared.config, &self.call, elapsed);
    }
}

/// The failure of an attempt that its timeout has ended. Returning its connection cancels it.
fn interrupted<E>(outcome: Outcome) -> Failure<E> {
    let verdict = match outcome {
        Outcome::Unknown => Verdict::unknown("timeout").at_most(0),
        Outcome::Applied | Outcome::NotApplied => Verdict::failed(),
    };
    let error = Error::new(ErrorKind::Statement, "the work had not finished");
    Failure::new(verdict, error.with_outcome(outcome))
}
