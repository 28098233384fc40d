//! The task that opens one connection. It belongs to the pool, so no caller can abort it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::context::Dial;
use super::entry::Opened;
use super::link::{Link, Sink};
use super::shared::{Duty, Shared};
use super::state::{State, Ticket};
use crate::backend::{Backend, ConnectError, DialFailure};

/// Lets a backend that keeps the deadline itself report first: it knows more about the cause.
const GRACE: Duration = Duration::from_millis(50);

pub(super) fn task<B: Backend>(
    shared: &Arc<Shared<B>>,
    ticket: Ticket,
) -> impl Future<Output = ()> + use<B> {
    let mut duty = Duty::new(shared, State::dial_ended);
    async move {
        let shared = duty.shared.clone();
        let pool = Arc::downgrade(&(shared.clone() as Arc<dyn Sink>));
        let link = Link {
            pool: Some(pool),
            config: shared.config.clone(),
            id: ticket.id,
            generation: ticket.generation,
            era: shared.era.load(Relaxed),
            current_era: shared.era.clone(),
            needs: shared.needs,
            close_reason: SetOnce::new(),
        };
        let over = ticket.generation_over;
        let outcome = over
            .run_until_cancelled(attempt(&*shared.backend, link))
            .await;
        let now = Instant::now();
        match outcome {
            None => duty.finish(|state| state.dispatch(now)),
            Some(Ok(opened)) => duty.finish(|state| state.dial_succeeded(opened, now)),
            Some(Err(error)) => {
                let retry_at = duty.finish(|state| state.dial_failed(ticket.round, error, now));
                shared.until_closed(sleep_until(retry_at)).await;
                shared.update(|state| state.dispatch(Instant::now()));
            }
        }
    }
}

async fn attempt<B: Backend>(
    backend: &B,
    link: Link,
) -> Result<Opened<B::Connection>, ConnectError> {
    let limit = link.config.connect_timeout;
    let dial = Dial::new(link);
    let deadline = dial.deadline + GRACE;
    match timeout_at(
        deadline,
        AssertUnwindSafe(dial.connect(backend)).catch_unwind(),
    )
    .await
    {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_)) => Err(ConnectError::new(
            DialFailure::Unreachable,
            "connecting panicked",
        )),
        Err(_) => Err(ConnectError::timed_out(&format!(
            "timed out after {limit:?}"
        ))),
    }
}
