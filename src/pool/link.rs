//! A connection's line to its pool.

use std::sync::{Arc, OnceLock, Weak};

use crate::config::PoolConfig;
use crate::verdict::Action;

pub(super) trait Listener: Send + Sync {
    fn hear(self: Arc<Self>, link: &Link, action: Action, reason: &'static str);
}

pub(crate) struct Link {
    pub(super) pool: Option<Weak<dyn Listener>>,
    pub(crate) config: Arc<PoolConfig>,
    pub(super) id: u64,
    pub(super) generation: u64,
    /// How often the app had called `reset()` when the dial began.
    pub(crate) era: u64,
    pub(super) doom: OnceLock<&'static str>,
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
            doom: OnceLock::new(),
        }
    }

    /// A dial may try several servers. Each gets a link of its own, so that it alone is doomed.
    /// The pool hears only the one whose connection it took.
    pub(crate) fn sibling(&self) -> Arc<Self> {
        Arc::new(Self {
            pool: self.pool.clone(),
            config: self.config.clone(),
            doom: OnceLock::new(),
            ..*self
        })
    }

    /// Marks the connection never to be lent again. The first reason stands.
    pub(crate) fn doom(&self, reason: &'static str) {
        let _ = self.doom.set(reason);
    }

    pub(crate) fn doomed(&self) -> Option<&'static str> {
        self.doom.get().copied()
    }

    /// Has the pool act on a fault. With `Keep`, it only looks over its idle connections.
    pub(crate) fn report(&self, action: Action, reason: &'static str) {
        if action != Action::Keep {
            self.doom(reason);
        }
        if let Some(pool) = self.pool.as_ref().and_then(Weak::upgrade) {
            pool.hear(self, action, reason);
        }
    }
}
