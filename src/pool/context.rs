//! What the engine tells a backend on the side, in the task that calls it.
//!
//! `Backend` has no parameters for any of this, so an app's backend that forwards its calls to one
//! of ours passes all of it on without knowing.

use std::any::TypeId;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::entry::Opened;
use super::link::Link;
use super::observer::Observer;
use crate::backend::{Backend, ConnectError};
use crate::verdict::Verdict;

tokio::task_local! {
    static DIAL: Option<Arc<Dial>>;
    static OBSERVED: Verdict;
}

/// One attempt to connect.
pub(crate) struct Dial {
    pub(crate) link: Link,
    pub(crate) deadline: Instant,
    /// Each with the type of the backend that it belongs to.
    observers: Mutex<Vec<(Arc<dyn Observer>, TypeId)>>,
}

impl Dial {
    pub(super) fn new(link: Link) -> Arc<Self> {
        Arc::new(Self {
            deadline: Instant::now() + link.config.connect_timeout,
            link,
            observers: Mutex::default(),
        })
    }

    /// The dial that `Backend::connect` was called for, or else one that belongs to no pool.
    pub(crate) fn current() -> Arc<Self> {
        let current = DIAL.try_with(Clone::clone).ok().flatten();
        current.unwrap_or_else(|| Self::new(Link::unpooled(Arc::default())))
    }

    /// Runs code, such as a hook, that may open connections for purposes of its own.
    pub(crate) fn hidden_from<F: Future>(future: F) -> impl Future<Output = F::Output> {
        DIAL.scope(None, future)
    }

    pub(crate) fn observe_with<B: Backend>(&self, observer: Arc<dyn Observer>) {
        self.observers.lock().push((observer, TypeId::of::<B>()));
    }

    pub(super) async fn connect<B: Backend>(
        self: Arc<Self>,
        backend: &B,
    ) -> Result<Opened<B::Connection>, ConnectError> {
        let connect = async { backend.connect().await };
        let connection = DIAL.scope(Some(self.clone()), connect).await?;
        let mut observers = std::mem::take(&mut *self.observers.lock());
        observers.retain(|(observer, _)| observer.is_held());
        // Of several connections in one, no observer can speak for the whole.
        let (observer, owner) = observers.pop().filter(|_| observers.is_empty()).unzip();
        let link = observer.as_ref().map(|observer| {
            observer.adopt();
            observer.link().clone()
        });
        Ok(Opened {
            connection,
            link: link.unwrap_or_else(|| self.link.sibling()),
            observer,
            observer_probes: owner == Some(TypeId::of::<B>()),
        })
    }
}

/// Runs `Backend::classify` with the observer's verdict on the whole attempt at hand.
pub(super) fn with_observed(verdict: Verdict, classify: impl FnOnce() -> Verdict) -> Verdict {
    OBSERVED.sync_scope(verdict, classify)
}

/// That verdict, if `Backend::classify` was called for an attempt.
pub(crate) fn observed_verdict() -> Option<Verdict> {
    OBSERVED.try_with(|verdict| *verdict).ok()
}
