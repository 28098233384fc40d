//! What the queue knows of a caller.

use std::time::Duration;

use tokio::time::Instant;

use super::link::Caller;

#[derive(Clone, Copy)]
pub(crate) struct Checkout {
    pub(super) caller: Caller,
    /// When its call began. That gives its place in the queue, also when it has to come back.
    pub(super) since: Instant,
    /// For the whole call, from `since`.
    pub(super) timeout: Option<Duration>,
    /// A call that has had a connection comes back to retry, and is never turned away.
    pub(super) is_retry: bool,
    /// A read that was meant for a replica.
    pub(super) is_fallback: bool,
}

impl Checkout {
    pub(super) fn new(caller: Caller) -> Self {
        Self {
            caller,
            since: Instant::now(),
            timeout: None,
            is_retry: false,
            is_fallback: false,
        }
    }

    /// For the same caller in another pool, where it begins afresh.
    pub(crate) fn elsewhere(self) -> Self {
        Self::new(self.caller)
    }
}
