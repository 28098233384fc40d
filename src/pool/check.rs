//! The task that checks one connection while it is out of circulation.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use scopeguard::{ScopeGuard, guard};
use tokio::time::{Instant, timeout};

use super::entry::Entry;
use super::observer::Condition;
use super::patience::patiently;
use super::shared::{Duty, Shared};
use super::state::{Job, State};
use crate::backend::Backend;
use crate::error::describe;
use crate::shield::debug;
use crate::verdict::{Action, reason};

/// Exercising an untidy connection may roll back, clean and ask the server's role, each within
/// `check_timeout`. One more leaves room for a backend that wraps it.
const TIDYING_STEPS: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

pub(super) fn task<B: Backend>(
    shared: &Arc<Shared<B>>,
    mut entry: Box<Entry<B::Connection>>,
    promised: bool,
) -> impl Future<Output = ()> + use<B> {
    let mut promise = promised.then(|| Duty::new(shared, State::release_promise));
    // Frees the slot if the task panics, or is dropped with its runtime.
    let slot = guard((shared.clone(), entry.link.clone()), |(shared, link)| {
        shared.update(|state| {
            state.forget(&link, link.close_reason().unwrap_or("probe_failed"));
            state.jobs.push(Job::Wake);
        });
    });
    async move {
        let (shared, _) = &*slot;
        {
            let observer = entry.observer.clone();
            let mut check = pin!(check(shared, &mut entry));
            let mut pause = shared.config.overdue_after();
            while timeout(pause, &mut check).await.is_err() {
                if let Some(mut promise) = promise.take() {
                    promise.finish(|state| state.check_overdue(Instant::now()));
                }
                if let Some(observer) = &observer {
                    observer.catch_up();
                }
                pause = pause.max(SHORTEST_PAUSE);
            }
        }
        let (shared, _) = ScopeGuard::into_inner(slot);
        let now = Instant::now();
        entry.exercised_at = now;
        match promise {
            Some(mut promise) => promise.finish(|state| state.offer(entry, now)),
            None => shared.update(|state| state.offer(entry, now)),
        }
    }
}

/// Leaves the entry either fit or marked for close.
async fn check<B: Backend>(shared: &Shared<B>, entry: &mut Entry<B::Connection>) {
    // Even a connection that is about to be closed may have a statement to finish or cancel.
    if let Some(observer) = &entry.observer {
        let finished = observer.finish_work(&|| B::queue_probe(&entry.connection));
        finished.await;
    }
    let suspicions = shared.state.lock().worth_checking(entry, Instant::now());
    if let Some(suspicions) = suspicions {
        exercise(shared, entry, suspicions).await;
    }
    if let Some(observer) = &entry.observer {
        observer.end_check(suspicions.is_some()).await;
    }
}

async fn exercise<B: Backend>(
    shared: &Shared<B>,
    entry: &mut Entry<B::Connection>,
    suspicions: u64,
) {
    let steps = match entry.observer.as_ref().map(|observer| observer.condition()) {
        Some(Condition::Untidy | Condition::Uncleaned) => TIDYING_STEPS,
        _ => 1,
    };
    let exercise = shared.backend.exercise(&mut entry.connection);
    match patiently(shared.config.check_timeout * steps, exercise).await {
        Some(Ok(())) => entry.cleared_of = suspicions,
        Some(Err(error)) => {
            debug!(
                pool = shared.config.name,
                error = describe(&error),
                "a probe failed"
            );
            let verdict = shared.backend.classify(&error);
            match verdict.action {
                Action::Reset => entry.link.report(Action::Reset, verdict.reason),
                Action::Keep | Action::Close => entry.link.report(Action::Close, "probe_failed"),
            }
        }
        None => {
            let observer = entry.observer.as_ref();
            let action = observer.map_or(Action::Reset, |observer| observer.on_probe_timeout());
            entry.link.report(action, reason::PROBE_TIMEOUT);
        }
    }
}
