//! A call's limits, on the paused clock.

use std::cell::Cell;
use std::future::pending;
use std::io;

use futures_util::FutureExt;

use super::*;
use crate::backend::ConnectError;
use crate::config::PoolConfig;
use crate::pool::Limits;

const SECOND: Duration = Duration::from_secs(1);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);

struct AlwaysUp;

impl Backend for AlwaysUp {
    type Connection = ();
    type Error = io::Error;

    async fn connect(&self) -> Result<(), ConnectError> {
        Ok(())
    }

    async fn exercise(&self, (): &mut ()) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Step {
    Succeeds,
    Hangs,
    IsNotRun,
    /// Its reply is lost, and a second later the settling says whether it was applied.
    Settles(bool),
    NeverSettles,
}

/// An attempt that takes a second, and whose result is its own number.
async fn take(step: Step, number: usize) -> Result<usize, Failure<usize, Error>> {
    sleep(SECOND).await;
    let error = Error::new(ErrorKind::Statement, "cut");
    let settling = match step {
        Step::Succeeds => return Ok(number),
        Step::Hangs => return pending().await,
        Step::IsNotRun => return Err(Failure::new(Verdict::not_run("cut"), error)),
        Step::Settles(applied) => sleep(SECOND).map(move |()| Ok(applied)).boxed(),
        Step::NeverSettles => pending().boxed(),
    };
    Err(Failure {
        output: Some(number),
        settling: Some(settling),
        ..Failure::new(Verdict::unknown("cut"), error.into_unknown())
    })
}

/// The call's result, its attempts, and its whole seconds. The last step repeats.
async fn play(limits: Limits, steps: &[Step]) -> (Result<usize, (ErrorKind, Outcome)>, usize, u64) {
    let config = PoolConfig::default().max_size(1);
    let pool = Pool::with_backend(AlwaysUp, config.acquire_timeout(ACQUIRE_TIMEOUT)).unwrap();
    let (attempts, began) = (Cell::new(0), Instant::now());
    let call = pool.retry(Call::new("test", limits), async |_: &mut Pooled<_>| {
        let earlier = attempts.replace(attempts.get() + 1);
        take(steps[earlier.min(steps.len() - 1)], earlier + 1).await
    });
    let result = call.await.map_err(|error| (error.kind(), error.outcome()));
    let seconds = began.elapsed().as_secs();
    assert!(pool.get().await.is_ok(), "the slot is lost");
    (result, attempts.get(), seconds)
}

fn within(seconds: u32) -> Limits {
    Limits {
        timeout: Some(SECOND * seconds),
        ..Limits::default()
    }
}

fn at_most(attempts: usize) -> Limits {
    Limits {
        max_attempts: Some(attempts),
        ..Limits::default()
    }
}

#[tokio::test(start_paused = true)]
async fn a_settling_returns_the_result_or_runs_the_work_again() {
    let applied = play(Limits::default(), &[Step::Settles(true)]).await;
    assert_eq!(applied, (Ok(1), 1, 2));
    let rerun = play(Limits::default(), &[Step::Settles(false), Step::Succeeds]).await;
    assert_eq!(rerun, (Ok(2), 2, 3));
}

#[tokio::test(start_paused = true)]
async fn a_settling_ends_at_the_timeout_or_else_after_acquire_timeout() {
    let timed_out = Err((ErrorKind::TimedOut, Outcome::Unknown));
    let played = play(within(60), &[Step::NeverSettles]).await;
    assert_eq!(played, (timed_out, 1, 60));
    let unknown = Err((ErrorKind::OutcomeUnknown, Outcome::Unknown));
    let played = play(Limits::default(), &[Step::NeverSettles]).await;
    assert_eq!(played, (unknown, 1, 1 + ACQUIRE_TIMEOUT.as_secs()));
}

#[tokio::test(start_paused = true)]
async fn one_timeout_covers_every_attempt() {
    let steps = [Step::IsNotRun, Step::Settles(false), Step::Hangs];
    let timed_out = Err((ErrorKind::TimedOut, Outcome::Unknown));
    assert_eq!(play(within(30), &steps).await, (timed_out, 3, 30));
}

#[tokio::test(start_paused = true)]
async fn the_last_attempt_is_still_settled() {
    let (result, attempts, _) = play(at_most(3), &[Step::Settles(false)]).await;
    let outcome = result.map_err(|(_, outcome)| outcome);
    assert_eq!((outcome, attempts), (Err(Outcome::NotApplied), 3));
    let applied = play(at_most(1), &[Step::Settles(true)]).await;
    assert_eq!(applied, (Ok(1), 1, 2));
}
