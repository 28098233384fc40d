//! The server's frames, on their way to the driver. Rows stream through; the few frames that may
//! have to be edited are gathered first.

use std::sync::Arc;

use bytes::BufMut;
use tokio::time::Instant;

use super::statements::{ColumnsChanged, Edit};
use super::{Adapter, Gate, Owed, columns};
use crate::postgres::protocol::frames::{HEADER, frame_len};

#[derive(Default)]
pub(super) struct Incoming {
    /// The start of a frame.
    gathered: Vec<u8>,
    /// Bytes that are still to come of a row.
    row_left: usize,
    /// The adapter has ended the connection.
    is_over: bool,
}

impl Incoming {
    pub(super) fn is_between_frames(&self) -> bool {
        self.gathered.is_empty() && self.row_left == 0 && !self.is_over
    }
}

impl Adapter {
    pub fn received(&mut self, mut bytes: &[u8], now: Instant) {
        self.to_driver.reserve(bytes.len());
        while !bytes.is_empty() && !self.incoming.is_over {
            let length = match self.incoming.row_left {
                0 => self.gather(bytes, now),
                left => {
                    let length = left.min(bytes.len());
                    self.incoming.row_left -= length;
                    self.pass_row(&bytes[..length]);
                    length
                }
            };
            bytes = &bytes[length..];
            self.answer_locally();
        }
    }

    /// Returns how many bytes it has used.
    fn gather(&mut self, bytes: &[u8], now: Instant) -> usize {
        let mut frame = std::mem::take(&mut self.incoming.gathered);
        let wanted = frame_len(&frame).unwrap_or(HEADER) - frame.len();
        let length = wanted.min(bytes.len());
        frame.extend_from_slice(&bytes[..length]);
        match frame_len(&frame) {
            Some(whole) if matches!(frame[0], b'D' | b'd') => {
                self.incoming.row_left = whole - HEADER;
                self.pass_row(&frame);
                frame.clear();
            }
            Some(whole) if whole == frame.len() => {
                self.pass_frame(&frame, now);
                frame.clear();
            }
            _ => {}
        }
        self.incoming.gathered = frame;
        length
    }

    fn pass_row(&mut self, bytes: &[u8]) {
        match self.owed.front() {
            Some(Owed::Reply(Edit::Holds)) => self.statements.hold(bytes),
            Some(Owed::Reply(Edit::Discards)) => {}
            _ => self.to_driver.put_slice(bytes),
        }
    }

    fn pass_frame(&mut self, frame: &[u8], now: Instant) {
        let Some(Owed::Reply(edit)) = self.owed.front_mut() else {
            return self.to_driver.put_slice(frame);
        };
        if let Err(ColumnsChanged) = self.statements.edit(edit, frame, &mut self.to_driver) {
            return self.keep_rows_from_driver(&frame[HEADER..]);
        }
        match (frame[0], frame.get(HEADER)) {
            // The server now waits for the data of a COPY, or for whatever makes that fail.
            (b'G', _) => self.gate = Gate::Open,
            (b'Z', Some(&status)) => {
                self.owed.pop_front();
                (self.status, self.last_reply) = (status, now);
                if !self.awaits_server() {
                    (self.gate, self.in_transaction) = (Gate::Open, status != b'I');
                }
            }
            _ => {}
        }
    }

    /// `description` is that of the reply under way, and not the one that the driver has.
    fn keep_rows_from_driver(&mut self, description: &[u8]) {
        self.owed.pop_front();
        if let Some(held) = &mut self.statements.held {
            held.columns = description.into();
            self.owed.push_front(Owed::Reply(Edit::Holds));
        } else if self.status == b'T' && !self.awaits_server() {
            // No COMMIT is on its way, so the adapter can fail the transaction and undo the statement.
            columns::put_miscounted_request(&mut self.to_server);
            self.owed
                .push_front(Owed::Reply(Edit::Runs(Arc::default())));
            self.owed.push_front(Owed::Reply(Edit::Discards));
        } else {
            columns::put_farewell(&mut self.to_driver);
            self.incoming.is_over = true;
        }
    }
}
