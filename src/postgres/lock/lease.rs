//! How long a holder may believe in its lock.
//!
//! The server ends a session that has sent nothing for the length of the lease. The holder counts
//! from when it sent its last answered request, which is earlier, and gives up sooner. Once it has,
//! the watchdog may end the session without waiting for the server to.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::pool::Link;

pub(super) const ON_THE_SERVER: Duration = Duration::from_secs(20);
const IN_THE_HOLDER: Duration = Duration::from_secs(12);
pub(super) const GIVEN_UP: &str = "released";
pub(super) const POOL_CLOSED: &str = "pool_closed";

/// It is over once its connection is marked for close, which nothing undoes.
pub(super) struct Lease {
    link: Arc<Link>,
    renewed_at: Mutex<Instant>,
    /// Cancelled by `release()`, by which the holder says that its work is done.
    pub(super) released: CancellationToken,
}

impl Lease {
    pub(super) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            renewed_at: Mutex::new(Instant::now()),
            released: CancellationToken::new(),
        }
    }

    pub(super) fn renew(&self, asked_at: Instant) {
        *self.renewed_at.lock() = asked_at;
    }

    pub(super) fn give_up(&self) {
        self.link.mark_for_close(GIVEN_UP);
    }

    /// Ends it because the pool has closed. False if it was over before that.
    pub(super) fn end_with_pool(&self) -> bool {
        self.link.mark_for_close(POOL_CLOSED);
        self.link.close_reason() == Some(POOL_CLOSED)
    }

    /// Resolves with the reason. Each caller keeps the time itself, since the runtime that should
    /// renew the lease may have stopped.
    pub(super) async fn ended(&self) -> &'static str {
        loop {
            let expiry = *self.renewed_at.lock() + IN_THE_HOLDER;
            if Instant::now() >= expiry {
                self.link.mark_for_close("lease_expired");
            }
            if Handle::try_current().is_err() {
                return self.link.until_marked_for_close().await;
            }
            if let Ok(reason) = timeout_at(expiry, self.link.until_marked_for_close()).await {
                return reason;
            }
        }
    }
}
