//! What is noted of one call, for its span and for the warning that it was slow.

mod span;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::call::Call;
use super::observer::Observer;
use crate::config::PoolConfig;
use crate::error::Error;
use crate::shield::warn;
use span::traced_sql;
pub(crate) use span::{CallSpan, Conclusion, Database};

/// It is empty, and does nothing, unless a span or the warning is wanted.
#[derive(Clone)]
pub(crate) struct Trace(Option<Arc<Active>>);

struct Active {
    span: Option<CallSpan>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    attempts: u32,
    waited: Duration,
    /// That of the last attempt's connection.
    observer: Option<Arc<dyn Observer>>,
    conclusion: Conclusion,
}

impl Trace {
    pub(crate) const OFF: &Self = &Self(None);

    pub(super) fn begin(config: &PoolConfig, call: &Call<'_>) -> Self {
        let span = CallSpan::new(config, call.method, call.database.zip(call.sql));
        let is_wanted = span.is_some() || config.warn_slow_after.is_some();
        let notes = Mutex::default();
        Self(is_wanted.then(|| Arc::new(Active { span, notes })))
    }

    /// Runs the whole call inside its span.
    pub(crate) fn around<T, E>(
        &self,
        mut call: Pin<&mut impl Future<Output = Result<T, E>>>,
    ) -> impl Future<Output = Result<T, E>> {
        poll_fn(move |cx| {
            let polled = match self.0.as_ref().and_then(|active| active.span.as_ref()) {
                Some(span) => span.poll_inside(call.as_mut(), cx),
                None => call.as_mut().poll(cx),
            };
            polled.map_ok(|output| {
                self.note(|notes| notes.conclusion = Conclusion::Succeeded);
                output
            })
        })
    }

    /// The call counts as waiting for a connection until the result is dropped.
    pub(crate) fn waiting(&self) -> Option<impl Sized> {
        let since = self.0.as_ref().map(|_| Instant::now())?;
        Some(scopeguard::guard(since, |since| {
            self.note(|notes| notes.waited += since.elapsed());
        }))
    }

    pub(crate) fn attempt_begins(&self, observer: Option<&Arc<dyn Observer>>) {
        self.note(|notes| {
            notes.attempts += 1;
            notes.observer = observer.cloned();
            notes.conclusion = Conclusion::Cancelled;
        });
    }

    pub(super) fn gives_up(&self, error: &Error) {
        self.note(|notes| notes.conclusion = Conclusion::Failed(error.clone()));
    }

    pub(super) fn end(&self, config: &PoolConfig, call: &Call<'_>, elapsed: Duration) {
        let Some(active) = &self.0 else { return };
        let notes = std::mem::take(&mut *active.notes.lock());
        if let Some(span) = &active.span {
            let used = notes.observer.as_deref().map(Observer::database);
            span.record_effort(notes.attempts, notes.waited);
            span.record_end(used.or(call.database), &notes.conclusion);
        }
        if config.warn_slow_after.is_some_and(|limit| elapsed >= limit) {
            warn!(
                pool = config.name,
                method = call.method,
                caller = %call.caller,
                ?elapsed,
                waited = ?notes.waited,
                attempts = notes.attempts,
                sql = (call.database.zip(call.sql)).and_then(|sql| traced_sql(config, sql)),
                "a call was slow",
            );
        }
    }

    fn note(&self, change: impl FnOnce(&mut Notes)) {
        if let Some(active) = &self.0 {
            change(&mut active.notes.lock());
        }
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").finish_non_exhaustive()
    }
}
