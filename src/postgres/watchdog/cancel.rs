//! Cancelling what a connection is running, without harm to a commit.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Watchdog;
use super::admin::Task;
use crate::backend::ConnectError;
use crate::pool::backoff;
use crate::postgres::connection::{Session, Signalled};
use crate::postgres::protocol::{CommitRisk, Pooler};

/// Between two looks at a backend that waits for its standby.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

impl Watchdog {
    /// Cancels once. Work that may commit is looked at first, since a standby can have become
    /// synchronous at any time. Where that fails, the risks from `spared_unseen` up are spared.
    pub async fn cancel(
        self: &Arc<Self>,
        session: &Arc<Session>,
        spared_unseen: CommitRisk,
        limit: Duration,
    ) -> Result<Signalled, ConnectError> {
        let server = session.server();
        let synchronous = if server.is_traceable() && session.commit_risk() > CommitRisk::Nothing {
            match self.send_admin_request(session, Task::Cancel).await {
                Some(Ok(signalled)) => return Ok(signalled),
                Some(Err(server)) => server.synchronous,
                // The look failed. Behind a session pooler that may only mean that it is full.
                None if server.pooler == Pooler::Session => self.dialer.has_met_synchronous(),
                // Commits that wait for a standby can use up the server's connections, so a failed
                // login is a reason to assume that there is one.
                None => !server.standby,
            }
        } else {
            self.dialer.has_met_synchronous()
        };
        session
            .cancel_unseen(synchronous, spared_unseen, limit)
            .await
    }

    /// Cancels until nothing is running, or else ends the connection. One cancel is not enough: it
    /// may land between two statements, or more may be pipelined behind the first.
    ///
    /// It lasts for as long as the server shows a commit that waits for a standby.
    pub async fn cancel_work(self: &Arc<Self>, session: &Arc<Session>) {
        let config = session.config();
        let mut since = Instant::now();
        let mut looks = 0;
        while session.is_working() {
            let signalled = self
                .cancel(session, CommitRisk::Write, config.check_timeout)
                .await;
            let patience = match signalled {
                Ok(Signalled::Sent) => config.check_timeout,
                Ok(Signalled::Withheld) => config.silence_timeout,
                Ok(Signalled::Spared) => Duration::MAX,
                Ok(Signalled::Gone) | Err(_) => Duration::ZERO,
            };
            let pause = backoff::doubling(config.overdue_after(), LONGEST_PAUSE, looks);
            session.wait_for_rest(pause.min(patience)).await;
            if matches!(signalled, Ok(Signalled::Spared)) {
                since = Instant::now();
            } else if since.elapsed() >= patience && session.is_working() {
                return session.abort("its statement was abandoned, and does not end");
            }
            looks += usize::from(!matches!(signalled, Ok(Signalled::Sent)));
        }
    }
}
