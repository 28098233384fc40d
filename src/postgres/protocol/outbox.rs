//! What the driver is to read.
//!
//! The driver takes a first row, or the end of a COPY, for a success, though the commit may yet
//! fail. So a result is held until its outcome is known, and an error can take its place.

use bytes::{Buf, BytesMut};

/// The server's own buffer is larger, so holding this much of a read delays nothing.
pub(super) const HELD_OF_A_READ: usize = 4096;
pub(super) const HELD_OF_A_WRITE: usize = 1 << 20;
const SMALL: usize = 256;

#[derive(Default)]
pub(super) struct Outbox {
    ready: BytesMut,
    held: BytesMut,
    reply: Reply,
}

/// How far the reply to the driver's oldest request has come.
#[derive(Default, PartialEq)]
enum Reply {
    #[default]
    Held,
    /// It is too large to hold.
    Streaming,
    /// The driver has its error, and needs only a ReadyForQuery.
    Failed,
    /// Neither a late cancel nor the end of the connection can undo it.
    Committed,
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.reply == Reply::Streaming
    }

    pub(super) fn has_failed(&self) -> bool {
        self.reply == Reply::Failed
    }

    pub(super) fn is_committed(&self) -> bool {
        self.reply == Reply::Committed
    }

    /// Gives `read` up to `most` bytes.
    pub(super) fn take(&mut self, most: usize, read: impl FnOnce(&[u8])) {
        let length = most.min(self.ready.len());
        read(&self.ready[..length]);
        self.ready.advance(length);
        // A small buffer is kept, which spares the next reply an allocation.
        if self.ready.is_empty() && self.ready.try_reclaim(SMALL + 1) {
            self.ready = BytesMut::new();
        }
    }

    /// For what is no part of a result, such as a notice.
    pub(super) fn put_now(&mut self, bytes: &[u8]) {
        self.ready.extend_from_slice(bytes);
    }

    /// After a stream of rows, this holds back their end.
    pub(super) fn put_frame(&mut self, frame: &[u8]) {
        if matches!(self.reply, Reply::Held | Reply::Streaming) {
            self.reply = Reply::Held;
            self.held.extend_from_slice(frame);
        }
    }

    pub(super) fn put_row(&mut self, row: &[u8], most_held: usize) {
        match self.reply {
            Reply::Held if self.held.len() + row.len() <= most_held => {
                self.held.extend_from_slice(row);
            }
            Reply::Held | Reply::Streaming => {
                self.reply = Reply::Streaming;
                self.release();
                self.put_now(row);
            }
            Reply::Failed | Reply::Committed => {}
        }
    }

    pub(super) fn release(&mut self) {
        if self.held.capacity() <= SMALL {
            self.ready.extend_from_slice(&self.held);
            self.held.clear();
        } else {
            self.ready.unsplit(std::mem::take(&mut self.held));
        }
    }

    /// Only a reply's first error counts.
    pub(super) fn fail(&mut self, error: &[u8]) {
        if matches!(self.reply, Reply::Held | Reply::Streaming) {
            (self.reply, self.held) = (Reply::Failed, BytesMut::new());
            self.put_now(error);
        }
    }

    pub(super) fn committed(&mut self) {
        if self.reply != Reply::Failed {
            self.reply = Reply::Committed;
        }
    }

    /// The `acknowledgement` stands in for the server's, unless there was an error.
    pub(super) fn finish(&mut self, acknowledgement: &[u8], status: u8) {
        if !self.has_failed() {
            self.held.extend_from_slice(acknowledgement);
        }
        self.reply = Reply::Held;
        self.release();
        self.put_now(&[b'Z', 0, 0, 0, 5, status]);
    }

    /// The connection has ended. Its `last_words` follow a reply that nothing can undo.
    pub(super) fn close(&mut self, acknowledgement: &[u8], last_words: &[u8]) {
        if self.is_committed() {
            self.finish(acknowledgement, b'I');
        }
        self.put_now(last_words);
    }
}
