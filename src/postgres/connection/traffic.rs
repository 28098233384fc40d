//! What has gone by on the socket, by which to tell silence.

/// More unanswered bytes than this may not fit in the server's receive window.
const BULK: usize = 32 * 1024;

#[derive(Default)]
pub(super) struct Traffic {
    /// The driver has handed on all that it read. Otherwise it waits for a slow reader.
    pub(super) reading: bool,
    /// The socket has not taken all that there is to send.
    pub(super) write_blocked: bool,
    /// Why the socket takes no more. The server's last words may still be there to read.
    pub(super) write_failure: Option<String>,
    /// How often the socket has given bytes, and how often the driver has taken some.
    pub(super) reads: u64,
    pub(super) deliveries: u64,
    pub(super) writes: u64,
    /// Bytes sent since the last reply that left no work outstanding.
    pub(super) unanswered_bytes: usize,
    /// The server has closed its side in answer to Terminate.
    pub(super) closed_politely: bool,
}

/// A snapshot of the traffic.
pub(crate) struct Pulse {
    pub reads: u64,
    /// Changes with each write that begins a wait, or is part of a bulk transfer.
    pub writes: u64,
    pub awaits_server: bool,
    /// Unanswered bytes that may still be on their way.
    pub bulk_bytes: usize,
    /// While a statement waits behind rows that nobody reads, how far those have been read.
    pub unread_rows: Option<u64>,
}

impl Traffic {
    pub(super) fn will_write(&mut self, length: usize) {
        if length > 0 {
            // Small requests pipelined behind a silent one are no sign of life.
            self.writes += u64::from(self.unanswered_bytes == 0);
            self.unanswered_bytes = self.unanswered_bytes.saturating_add(length);
            self.write_blocked = true;
        }
    }

    pub(super) fn wrote(&mut self, length: usize) {
        self.writes += u64::from(length > 0 && self.bulk_bytes() > 0);
    }

    pub(super) fn bulk_bytes(&self) -> usize {
        self.unanswered_bytes.saturating_sub(BULK)
    }
}
