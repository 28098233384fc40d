//! A call's limits, on the paused clock.

mod overload;

use std::cell::Cell;
use std::future::pending;
use std::io;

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
}

/// An attempt that takes a second, and whose result is its own number.
async fn take(step: Step, number: usize) -> Result<usize, Failure<Error>> {
    sleep(SECOND).await;
    let error = Error::new(ErrorKind::Statement, "cut").with_outcome(Outcome::NotApplied);
    match step {
        Step::Succeeds => Ok(number),
        Step::Hangs => pending().await,
        Step::IsNotRun => Err(Failure::new(Verdict::not_run("cut"), error)),
    }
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
async fn one_timeout_covers_every_attempt() {
    let steps = [Step::IsNotRun, Step::IsNotRun, Step::Hangs];
    let timed_out = Err((ErrorKind::TimedOut, Outcome::Unknown));
    assert_eq!(play(within(30), &steps).await, (timed_out, 3, 30));
}

#[tokio::test(start_paused = true)]
async fn the_last_attempt_has_the_last_word() {
    let (result, attempts, _) = play(at_most(3), &[Step::IsNotRun]).await;
    let outcome = result.map_err(|(_, outcome)| outcome);
    assert_eq!((outcome, attempts), (Err(Outcome::NotApplied), 3));
    let (result, ..) = play(at_most(2), &[Step::IsNotRun, Step::Succeeds]).await;
    assert_eq!(result, Ok(2));
}
