//! A session's part in cancelling or ending its backend.
//!
//! A signal that hits a commit waiting for a synchronous standby makes the write visible without
//! its copy, and a cancel then reports success.

use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend::cancel_request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::Session;
use super::phase::Phase;
use crate::backend::ConnectError;
use crate::postgres::protocol::{CommitRisk, WireError};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Signalled {
    Sent,
    /// The server shows that the backend is committing.
    Spared,
    /// It may be committing, and the pool cannot look.
    Withheld,
    /// The server no longer has the backend.
    Gone,
}

impl Session {
    pub fn commit_risk(&self) -> CommitRisk {
        self.take_turn();
        let state = self.state.lock();
        // What the socket has not taken yet could be anything.
        let unseen = if state.traffic.write_blocked {
            CommitRisk::Write
        } else {
            CommitRisk::Nothing
        };
        state.machine.commit_risk().max(unseen)
    }

    /// Call it before signalling a backend whose commits wait for a standby. The session then
    /// believes no commit that is sent before the result is dropped. Set that to false if the
    /// signal was not sent after all.
    pub fn distrust_commits(&self) -> impl DerefMut<Target = bool> {
        self.update(|state| state.machine.signal_leaves());
        scopeguard::guard(true, |may_have_hit| {
            self.update(|state| state.machine.signal_ends(may_have_hit));
        })
    }

    /// Sends a CancelRequest without looking at the backend.
    ///
    /// With `synchronous` replication it does not cancel work whose risk is `spared` or higher: the
    /// client would be told of a success before the standby has it.
    pub async fn cancel_unseen(
        &self,
        synchronous: bool,
        spared: CommitRisk,
        limit: Duration,
    ) -> Result<Signalled, ConnectError> {
        if synchronous && self.commit_risk() >= spared {
            return Ok(Signalled::Withheld);
        }
        let _under_way = synchronous.then(|| self.distrust_commits());
        let sent = timeout(limit, self.send_cancel_request()).await;
        sent.map_err(|_| ConnectError::timed_out("timed out"))??;
        Ok(Signalled::Sent)
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(self.state.lock().phase(), Phase::Lent | Phase::Calling)
    }

    /// Marks the connection for close and returns true, unless that borrower has returned it.
    pub fn mark_for_close_during(&self, loan: u64, reason: &'static str) -> bool {
        let state = self.state.lock();
        if state.versions.loan == loan {
            self.link.mark_for_close(reason);
        }
        state.versions.loan == loan
    }

    /// When the connection ended, if its backend may have outlived it, and kept its locks.
    pub fn stranded_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        let machine = &state.machine;
        let is_busy = machine.is_in_transaction() || machine.is_working();
        let stranded = match state.end.as_ref().map(|end| &end.error) {
            Some(WireError::Error { error, .. }) => is_busy && !error.is_from_server(),
            Some(WireError::Lost { forewarned, .. }) => is_busy && !forewarned,
            Some(_) => is_busy || machine.awaits_reply(),
            None => is_busy && !state.traffic.closed_politely,
        };
        let since = state.end.as_ref().map_or_else(Instant::now, |end| end.at);
        (stranded && self.server().is_traceable()).then_some(since)
    }

    async fn send_cancel_request(&self) -> Result<(), ConnectError> {
        let Some((pid, secret)) = self.state.lock().machine.key else {
            return Ok(());
        };
        let mut request = BytesMut::new();
        cancel_request(pid, secret, &mut request);
        let mut stream = self
            .options
            .open_stream(&self.route, Arc::default())
            .await?;
        stream.write_all(&request).await?;
        stream.flush().await?;
        // PgBouncer drops the request if the client leaves first.
        let _ = stream.read(&mut [0]).await;
        Ok(())
    }
}
