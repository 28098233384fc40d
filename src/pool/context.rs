//! What `Backend::connect` cannot be given or return: the pool's settings, and an observer.
//!
//! They go by a task-local, so an app's backend that forwards the call passes them on without knowing.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::entry::Opened;
use super::link::Link;
use super::observer::Observer;
use crate::backend::{Backend, ConnectError};

tokio::task_local! {
    static DIAL: Option<Arc<Dial>>;
}

/// One attempt to connect.
pub(crate) struct Dial {
    pub(crate) link: Link,
    pub(crate) deadline: Instant,
    observers: Mutex<Vec<Arc<dyn Observer>>>,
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

    pub(crate) fn observe_with(&self, observer: Arc<dyn Observer>) {
        self.observers.lock().push(observer);
    }

    pub(super) async fn connect<B: Backend>(
        self: Arc<Self>,
        backend: &B,
    ) -> Result<Opened<B::Connection>, ConnectError> {
        let connect = async { backend.connect().await };
        let connection = DIAL.scope(Some(self.clone()), connect).await?;
        let mut observers = std::mem::take(&mut *self.observers.lock());
        observers.retain(|observer| observer.is_held());
        // Of several connections in one, no observer can speak for the whole.
        let observer = observers.pop().filter(|_| observers.is_empty());
        let link = observer.as_ref().map(|observer| {
            observer.adopt();
            observer.link().clone()
        });
        Ok(Opened {
            connection,
            link: link.unwrap_or_else(|| self.link.sibling()),
            observer,
        })
    }
}
