//! Cancelling a running statement.

use std::fmt;

use crate::error::{Error, ErrorKind};
use crate::postgres::backend::PgObserver;
use crate::postgres::connection::Signalled;
use crate::postgres::protocol::CommitRisk;

/// Cancels what one borrower is running, from any task.
/// See [`PgConnection::cancel_handle`](crate::Pooled::cancel_handle).
#[derive(Clone)]
pub struct CancelHandle {
    observer: PgObserver,
    loan: u64,
}

impl CancelHandle {
    pub(crate) fn new(observer: PgObserver) -> Self {
        let loan = observer.session.versions().loan;
        Self { observer, loan }
    }

    /// Asks the server to cancel the running statement, which then fails with 57014. It does
    /// nothing once the connection has been returned.
    ///
    /// A commit that waits for a synchronous standby is left to wait, since a cancel would have it
    /// report success without its copy. One that the request may have hit fails with 08007.
    ///
    /// A request can land late, on a later statement, so the connection is closed on return. If
    /// this future is dropped, the request may or may not have been sent.
    ///
    /// # Errors
    /// [`ErrorKind::Unreachable`] if the request was not delivered within `connect_timeout`, or was
    /// held back from a `COMMIT` because the pool could not look at it.
    pub async fn cancel(&self) -> Result<(), Error> {
        let PgObserver { session, watchdog } = &self.observer;
        if !session.mark_for_close_during(self.loan, "cancelled") {
            return Ok(());
        }
        let limit = session.config().connect_timeout;
        match watchdog.cancel(session, CommitRisk::Commit, limit).await {
            Ok(Signalled::Withheld) => Err(Error::new(
                ErrorKind::Unreachable,
                "cannot cancel: the COMMIT may be waiting for a standby, and the server cannot be asked",
            )),
            Ok(_) => Ok(()),
            Err(error) => Err(error.to_error(ErrorKind::Unreachable, "cannot cancel")),
        }
    }

    /// [`cancel`](Self::cancel), as the driver's `CancelToken` calls it, also in what dropping the
    /// future does. The request goes out under the pool's own TLS settings, so `_tls` is not used.
    ///
    /// # Errors
    /// As for `cancel`.
    pub async fn cancel_query<T>(&self, _tls: T) -> Result<(), Error> {
        self.cancel().await
    }
}

impl fmt::Debug for CancelHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelHandle").finish_non_exhaustive()
    }
}
