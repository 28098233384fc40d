//! The state's side of the I/O: what has gone by, and how a connection is cut.

use bytes::{BufMut, Bytes};

use super::state::State;
use crate::postgres::protocol::WireError;

/// More unanswered bytes than this may not fit in the server's receive window.
const BULK: usize = 32 * 1024;

#[derive(Default)]
pub(super) struct Traffic {
    /// The driver has handed on all that it read. Otherwise it waits for a slow reader.
    pub(super) reading: bool,
    /// The driver holds bytes that the socket has not taken.
    pub(super) write_blocked: bool,
    /// Why the socket takes no more. The server's last words may still be there to read.
    pub(super) write_failure: Option<String>,
    pub(super) reads: u64,
    writes: u64,
    /// Bytes sent since the last time that nothing was outstanding.
    unanswered_bytes: usize,
    /// What the driver reads instead of the socket once the connection has ended.
    pub(super) farewell: Bytes,
    /// The server has closed its side in answer to Terminate.
    pub(super) closed_politely: bool,
}

/// A snapshot of the traffic, by which to tell silence.
pub(crate) struct Pulse {
    pub reads: u64,
    /// Changes with each write that begins a wait, or is part of a bulk transfer.
    pub writes: u64,
    pub awaits_server: bool,
    /// Unanswered bytes that may still be on their way.
    pub bulk_bytes: usize,
}

impl State {
    pub(super) fn may_send(&self) -> bool {
        self.end.is_none() && self.traffic.write_failure.is_none()
    }

    pub(super) fn sent(&mut self, bytes: &[u8]) {
        let traffic = &mut self.traffic;
        traffic.unanswered_bytes = traffic.unanswered_bytes.saturating_add(bytes.len());
        // Small requests pipelined behind a silent one are no sign of life.
        traffic.writes +=
            u64::from(self.scanner.outstanding() == 0 || traffic.unanswered_bytes > BULK);
        self.scanner.sent(bytes);
        self.cleaning.sent(bytes, &self.scanner);
        self.absorb("");
    }

    /// Returns whether the driver may have these bytes.
    pub(super) fn received(&mut self, bytes: &[u8]) -> bool {
        if self.end.is_some() {
            return false;
        }
        let callers = self.callers();
        self.traffic.reading = false;
        self.traffic.reads += 1;
        self.scanner.received(bytes);
        self.cleaning.received(bytes);
        self.absorb("");
        if !self.scanner.is_working() {
            self.traffic.unanswered_bytes = 0;
        }
        // The success that is in them, or follows them, must reach no caller.
        let distrusted = self
            .end
            .as_ref()
            .filter(|end| end.trouble == WireError::Unreplicated);
        if let Some(end) = distrusted {
            self.traffic.farewell = farewell(&end.cause, callers);
        }
        distrusted.is_none()
    }

    pub(super) fn lost(&mut self, cause: &str) {
        self.traffic.reading = false;
        self.scanner.lost();
        let cause = self
            .traffic
            .write_failure
            .as_deref()
            .unwrap_or(cause)
            .to_owned();
        self.absorb(&cause);
    }

    pub(super) fn abort(&mut self, why: &str) {
        if self.end.is_none() {
            self.traffic.farewell = farewell(why, self.callers());
            self.scanner.abort();
            self.absorb(why);
        }
    }

    /// How many replies the driver could be handed now. Half a frame leaves room for none.
    fn callers(&self) -> usize {
        match self.scanner.is_between_replies() {
            true => self.scanner.outstanding() + 1,
            false => 0,
        }
    }

    pub(super) fn pulse(&self) -> Pulse {
        let traffic = &self.traffic;
        Pulse {
            reads: traffic.reads,
            writes: traffic.writes,
            // An open COPY with nothing to write waits for its writer, not for the server.
            awaits_server: traffic.reading
                && (traffic.write_blocked || self.scanner.awaits_reply()),
            bulk_bytes: self.bulk_bytes(),
        }
    }

    pub(super) fn bulk_bytes(&self) -> usize {
        self.traffic.unanswered_bytes.saturating_sub(BULK)
    }
}

/// A FATAL 08007, "transaction resolution unknown", for each caller. Without it the driver would
/// tell them nothing but "connection closed".
fn farewell(why: &str, callers: usize) -> Bytes {
    let fields = format!("SFATAL\0VFATAL\0C08007\0Mmendpool ended the connection: {why}\0\0");
    let mut reply = vec![b'E'];
    reply.put_u32(fields.len() as u32 + 4);
    reply.put_slice(fields.as_bytes());
    reply.put_slice(b"Z\0\0\0\x05I");
    reply.repeat(callers).into()
}
