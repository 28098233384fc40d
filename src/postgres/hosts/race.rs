//! Trying several ways to connect, without waiting out a silent one.

use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout};

use crate::backend::{ConnectError, DialFailure};

const HEAD_START: Duration = Duration::from_millis(500);

/// Starts the attempts in order, each when the one before has failed or had its head start. While
/// one hangs, those that failed get further turns. Each attempt must end by `deadline`.
///
/// Returns the first success, or the last error of each, in order.
pub(super) async fn race<'a, C, T, F>(
    candidates: &'a [C],
    deadline: Instant,
    attempt: impl Fn(&'a C) -> F,
) -> Result<T, Vec<ConnectError>>
where
    F: Future<Output = Result<T, ConnectError>>,
{
    let start = |index: usize| {
        let attempt = attempt(&candidates[index]);
        async move { (index, attempt.await) }
    };
    let mut running = FuturesUnordered::new();
    let mut untried = 0..candidates.len();
    let mut failed: Vec<(usize, ConnectError)> = Vec::new();
    loop {
        running.extend(untried.next().map(start));
        match timeout(HEAD_START, running.next()).await {
            Ok(Some((_, Ok(success)))) => return Ok(success),
            Ok(Some((index, Err(error)))) => failed.push((index, error)),
            Ok(None) => break,
            Err(_) if untried.is_empty() && Instant::now() + HEAD_START < deadline => {
                let transient =
                    failed.extract_if(.., |(_, error)| error.reason != DialFailure::LoginRefused);
                running.extend(transient.map(|(index, _)| start(index)));
            }
            Err(_) => {}
        }
    }
    failed.sort_by_key(|(index, _)| *index);
    Err(failed.into_iter().map(|(_, error)| error).collect())
}
