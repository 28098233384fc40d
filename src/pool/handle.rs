//! A borrowed connection.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::time::Instant;

use super::call::Failure;
use super::entry::{Entry, Returned};
use super::link::{Caller, Link};
use super::observer::{Condition, Observer};
use super::shared::Shared;
use crate::backend::Backend;
use crate::telemetry::Timing;
use crate::verdict::{Action, Verdict};

const OWNED: &str = "a handle owns its entry until it is consumed";

/// A borrowed connection. It derefs to the backend's own, and goes back to the pool when dropped.
///
/// Dropping it never blocks, and is safe on any thread, with or without a runtime.
pub struct Pooled<B: Backend> {
    shared: Arc<Shared<B>>,
    entry: Option<Box<Entry<B::Connection>>>,
    lent_at: Instant,
}

impl<B: Backend> Pooled<B> {
    pub(super) fn new(
        shared: Arc<Shared<B>>,
        entry: Box<Entry<B::Connection>>,
        borrower: Caller,
        now: Instant,
    ) -> Self {
        if let Some(observer) = &entry.observer {
            observer.lend(borrower);
        }
        Self {
            shared,
            entry: Some(entry),
            lent_at: now,
        }
    }

    /// Closes the connection instead of returning it.
    pub fn discard(self) {
        self.link().mark_for_close("discarded");
    }

    /// Takes the connection out of the pool for good, which frees its slot.
    pub fn detach(mut self) -> B::Connection {
        let entry = self.entry.take().expect(OWNED);
        self.shared
            .update(|state| state.detach(&entry, Instant::now()));
        entry.connection
    }

    /// Tells the pool of an error on this connection, so that it can close it or reset, as
    /// [`Backend::classify`] says. PostgreSQL needs no such call: there the pool sees every error.
    pub fn report(&self, error: &B::Error) {
        self.act_on(error);
    }

    pub(super) fn act_on(&self, error: &B::Error) -> Verdict {
        let verdict = self.shared.backend.classify(error);
        if verdict.action != Action::Keep {
            self.link().report(verdict.action, verdict.reason);
        }
        verdict
    }

    /// Fails if work that returned `Ok` has left a transaction open, which the pool would roll back.
    pub(crate) fn end_attempt<E>(&self) -> impl Future<Output = Result<(), Failure<E>>> + Send {
        let inquiry = self.observer().and_then(|observer| observer.end_attempt());
        async {
            let Some(Some(report)) = OptionFuture::from(inquiry).await else {
                return Ok(());
            };
            let error = report.explain("the work left a transaction open, which is rolled back");
            Err(Failure::reported(report, error))
        }
    }

    /// Moves the loan into a new handle. Nothing but `end_attempt` may be called on this one.
    pub(crate) fn take(&mut self) -> Self {
        Self {
            shared: self.shared.clone(),
            entry: self.entry.take(),
            lent_at: self.lent_at,
        }
    }

    pub(super) fn lent_at(&self) -> Instant {
        self.lent_at
    }

    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.entry().link
    }

    pub(crate) fn observer(&self) -> Option<&Arc<dyn Observer>> {
        self.entry.as_ref()?.observer.as_ref()
    }

    /// A loan can outlast a migration, and nothing else reaches its connection meanwhile.
    fn refresh(&self) {
        if self.observer().is_some_and(|it| it.take_stale_types()) {
            B::forget_types(&self.entry().connection);
        }
    }

    fn entry(&self) -> &Entry<B::Connection> {
        self.entry.as_ref().expect(OWNED)
    }
}

impl<B: Backend> Deref for Pooled<B> {
    type Target = B::Connection;

    fn deref(&self) -> &B::Connection {
        self.refresh();
        &self.entry().connection
    }
}

impl<B: Backend> DerefMut for Pooled<B> {
    fn deref_mut(&mut self) -> &mut B::Connection {
        self.refresh();
        &mut self.entry.as_mut().expect(OWNED).connection
    }
}

impl<B: Backend> Drop for Pooled<B> {
    fn drop(&mut self) {
        let Some(entry) = self.entry.take() else {
            return;
        };
        let exercise = self.shared.config.exercise_on_return;
        let observer = entry.observer.as_deref();
        let probe = exercise && observer.is_some() && B::IS_PROBED_BY_OBSERVER;
        let returned = match observer.map(|o| o.release(probe)) {
            Some(Condition::Untidy) => Returned::Untidy,
            Some(Condition::Uncleaned) => Returned::Unexercised,
            _ if exercise && !probe => Returned::Unexercised,
            _ => Returned::Ready,
        };
        let now = Instant::now();
        self.shared
            .update(|state| state.take_back(entry, returned, self.lent_at, now));
        self.shared.telemetry.time(Timing::Hold, now - self.lent_at);
    }
}

impl<B: Backend> fmt::Debug for Pooled<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pooled")
            .field("pool", &self.shared.config.name)
            .finish_non_exhaustive()
    }
}
