//! A connection's line to its pool.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use scopeguard::ScopeGuard;
use tokio::sync::SetOnce;

use super::writes::Writes;
use crate::config::PoolConfig;
use crate::verdict::Action;

/// The app's code that asked for a connection.
pub(crate) type Caller = &'static std::panic::Location<'static>;

/// A pool, without the type of its backend.
pub(super) trait Sink: Send + Sync {
    fn hear(self: Arc<Self>, link: &Link, action: Action, reason: &'static str);
    fn note(&self, writes: Writes);
}

/// What a dedicated connection asks of its server, in place of the pool's choice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Needs {
    Nothing,
    /// The server that takes the writes, even if this login may not make any.
    Primary,
    /// The same if the pool lists several hosts and asks for no standby. Else the pool's choice.
    PrimaryIfListed,
    Writable,
}

pub(crate) struct Link {
    pub(super) pool: Option<Weak<dyn Sink>>,
    pub(crate) config: Arc<PoolConfig>,
    pub(super) id: u64,
    pub(crate) generation: u64,
    /// How often the app had called `reset()` when the dial began.
    pub(crate) era: u64,
    pub(super) current_era: Arc<AtomicU64>,
    pub(crate) needs: Needs,
    pub(super) close_reason: SetOnce<&'static str>,
}

impl Link {
    /// For a connection that belongs to no pool.
    pub(crate) fn unpooled(config: Arc<PoolConfig>) -> Self {
        Self {
            pool: None,
            config,
            id: 0,
            generation: 0,
            era: 0,
            current_era: Arc::default(),
            needs: Needs::Nothing,
            close_reason: SetOnce::new(),
        }
    }

    /// A dial may try several servers. Each gets a link of its own, so that it alone is closed.
    /// The pool hears only the one whose connection it took.
    pub(crate) fn sibling(&self) -> Arc<Self> {
        Arc::new(self.in_era(self.era))
    }

    /// For a login that begins now, and whose connection the pool does not take.
    pub(crate) fn renewed(&self) -> Self {
        self.in_era(self.current_era.load(Relaxed))
    }

    fn in_era(&self, era: u64) -> Self {
        Self {
            pool: self.pool.clone(),
            config: self.config.clone(),
            era,
            current_era: self.current_era.clone(),
            close_reason: SetOnce::new(),
            ..*self
        }
    }

    /// Marks the connection never to be lent again. The first reason stands.
    pub(crate) fn mark_for_close(&self, reason: &'static str) {
        let _ = self.close_reason.set(reason);
    }

    /// For the length of a request, since half of one leaves a connection in a state that nobody
    /// knows. Undo it with `ScopeGuard::into_inner`.
    pub(crate) fn close_if_dropped(self: Arc<Self>) -> ScopeGuard<Arc<Self>, fn(Arc<Self>)> {
        scopeguard::guard(self, |link| link.mark_for_close("abandoned"))
    }

    pub(crate) fn close_reason(&self) -> Option<&'static str> {
        self.close_reason.get().copied()
    }

    pub(crate) async fn until_marked_for_close(&self) -> &'static str {
        self.close_reason.wait().await
    }

    pub(crate) fn note(&self, writes: Writes) {
        if let Some(pool) = self.pool.as_ref().and_then(Weak::upgrade) {
            pool.note(writes);
        }
    }

    /// Has the pool act on a fault. With `Keep`, it only looks over its idle connections.
    pub(crate) fn report(&self, action: Action, reason: &'static str) {
        if action != Action::Keep {
            self.mark_for_close(reason);
        }
        if let Some(pool) = self.pool.as_ref().and_then(Weak::upgrade) {
            pool.hear(self, action, reason);
        }
    }
}
