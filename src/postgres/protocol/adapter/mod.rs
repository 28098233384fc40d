//! Stands between the driver and a pooler, and makes the pooler look like a session of its own.
//!
//! Some poolers lose what is sent behind a request that ends outside a transaction, so the adapter
//! holds that back until the reply has come. A probe would then cost the next caller a round trip,
//! so it waits a moment, and is answered here if a request comes first.

mod columns;
mod refusal;
mod replies;
mod statements;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use tokio::time::Instant;

use super::frames::whole_frames;
use super::sql::{Control, Sql};
pub(crate) use columns::HELD_ROWS_TEXT;
use columns::HeldRows;
use replies::Incoming;
use statements::{Edit, Translated, Translator, closed_by};

/// For this long a reply proves as much as a probe would.
const FRESH: Duration = Duration::from_millis(10);
const SYNC: &[u8] = b"S\0\0\0\x04";

pub(crate) struct Adapter {
    /// The pooler takes the backend away after each transaction.
    shares_backend: bool,
    statements: Translator,
    /// What the driver is owed, in order.
    owed: VecDeque<Owed>,
    gate: Gate,
    /// A transaction will be open after all that has been sent.
    in_transaction: bool,
    /// The transaction status of the last ReadyForQuery, and when that came.
    status: u8,
    last_reply: Instant,
    next_probe_can_wait: bool,
    incoming: Incoming,
    to_server: BytesMut,
    to_driver: BytesMut,
}

enum Owed {
    /// The server's reply to a request that has been sent.
    Reply(Edit),
    /// The reply to a Sync that has not been sent. Only the last can be one.
    Probe {
        due: Instant,
    },
    /// This and `Ready` are replies that the adapter has made itself.
    Frames(BytesMut),
    Ready,
}

/// What may be sent while a reply is outstanding.
#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Open,
    /// Clearing a cache sends hundreds of Closes. They need not wait for each other, since a
    /// pooler that tracks statements answers them itself.
    OnlyCloses,
    Shut,
}

impl Adapter {
    /// For a connection with nothing outstanding.
    pub fn new(shares_backend: bool, keeps_names: bool, now: Instant) -> Self {
        Self {
            shares_backend,
            statements: Translator::new(keeps_names),
            owed: VecDeque::new(),
            gate: Gate::Open,
            in_transaction: false,
            status: b'I',
            last_reply: now,
            next_probe_can_wait: false,
            incoming: Incoming::default(),
            to_server: BytesMut::new(),
            to_driver: BytesMut::new(),
        }
    }

    /// Takes as many of the driver's requests as may go now, and returns their length. The driver
    /// writes only whole ones.
    pub fn take_requests(&mut self, bytes: &[u8], now: Instant) -> usize {
        let (mut taken, mut end) = (0, 0);
        for frame in whole_frames(bytes) {
            end += frame.len();
            if matches!(frame[0], b'S' | b'Q' | b'd' | b'X') {
                if !self.take_request(&bytes[taken..end], now) {
                    break;
                }
                taken = end;
                self.advance(now);
            }
        }
        taken
    }

    /// What is ready for the server, and when a probe that waits will be.
    pub fn next_for_server(&mut self, now: Instant) -> (BytesMut, Option<Instant>) {
        self.advance(now);
        let due = match self.owed.back() {
            Some(&Owed::Probe { due }) if self.gate == Gate::Open => Some(due),
            _ => None,
        };
        (std::mem::take(&mut self.to_server), due)
    }

    pub fn next_for_driver(&mut self, most: usize) -> BytesMut {
        match most < self.to_driver.len() {
            true => self.to_driver.split_to(most),
            false => std::mem::take(&mut self.to_driver),
        }
    }

    pub fn has_reply(&self) -> bool {
        !self.to_driver.is_empty()
    }

    /// Nobody will wait for the reply to the next probe.
    pub fn let_next_probe_wait(&mut self) {
        self.next_probe_can_wait = true;
    }

    /// Statements that are prepared from now on get no name on the server.
    pub fn stop_naming(&mut self) {
        self.statements.keeps_names &= !self.shares_backend;
    }

    /// SQL that would leave state on a backend that other clients share now fails, and is not sent.
    pub fn refuse_session_state(&mut self) {
        self.statements.refuses_session_state = true;
    }

    /// Whether the caller will fetch rows that no longer fit their statement. See [`HeldRows`].
    pub fn hold_changed_rows(&mut self, hold: bool) {
        self.statements.held = hold.then(HeldRows::default);
    }

    pub fn holds_rows(&self) -> bool {
        self.statements.holds_rows()
    }

    fn take_request(&mut self, request: &[u8], now: Instant) -> bool {
        let (tag, closes) = (request[0], closed_by(request).is_some());
        if request == SYNC {
            let can_wait = std::mem::take(&mut self.next_probe_can_wait);
            let due = if can_wait {
                self.last_reply + FRESH
            } else {
                now
            };
            self.skip_probe();
            self.owed.push_back(Owed::Probe { due });
        } else if self.statements.closes_unnamed(request) {
            self.skip_probe();
            let due = now + FRESH;
            self.owed
                .extend([Owed::Frames(frame(b'3', &[])), Owed::Probe { due }]);
        } else if matches!(tag, b'd' | b'c' | b'f' | b'X') {
            // A COPY's last frames are answered by the reply that is already owed, so they add none.
            self.to_server.put_slice(request);
            if tag != b'd' && self.shares_backend && !self.in_transaction && self.awaits_server() {
                self.gate = Gate::Shut;
            }
        } else if self.gate == Gate::Open || self.gate == Gate::OnlyCloses && closes {
            self.skip_probe();
            match self.statements.translate(request, &mut self.to_server) {
                Translated::Sent(sql, edit) => self.sent(sql, edit, closes),
                Translated::Answered(frames) => {
                    self.owed.extend([Owed::Frames(frames), Owed::Ready]);
                }
            }
        } else {
            return false;
        }
        true
    }

    fn sent(&mut self, sql: Sql, edit: Edit, closes: bool) {
        self.owed.push_back(Owed::Reply(edit));
        self.in_transaction |= sql.control == Control::Begin;
        self.in_transaction &= !sql.may_end_transaction();
        self.gate = match closes {
            _ if self.in_transaction || !self.shares_backend => Gate::Open,
            true => Gate::OnlyCloses,
            false => Gate::Shut,
        };
    }

    /// A later request will prove the connection in its place.
    fn skip_probe(&mut self) {
        if let Some(probe @ Owed::Probe { .. }) = self.owed.back_mut() {
            *probe = Owed::Ready;
        }
    }

    /// Sends a probe that is due, and hands on the answers made here whose turn has come.
    fn advance(&mut self, now: Instant) {
        if let Some(owed) = self.owed.back_mut()
            && matches!(*owed, Owed::Probe { due } if due <= now)
            && self.gate == Gate::Open
        {
            *owed = Owed::Reply(Edit::None);
            self.to_server.put_slice(SYNC);
            if !self.in_transaction {
                self.gate = Gate::Shut;
            }
        }
        self.answer_locally();
    }

    fn answer_locally(&mut self) {
        while self.incoming.is_between_frames() {
            match self.owed.front_mut() {
                Some(Owed::Frames(frames)) => self.to_driver.unsplit(frames.split()),
                Some(Owed::Ready) => put_frame(&mut self.to_driver, b'Z', &[&[self.status]]),
                _ => return,
            }
            self.owed.pop_front();
        }
    }

    fn awaits_server(&self) -> bool {
        self.owed.iter().any(|owed| matches!(owed, Owed::Reply(_)))
    }
}

fn frame(tag: u8, body: &[&[u8]]) -> BytesMut {
    let mut frame = BytesMut::new();
    put_frame(&mut frame, tag, body);
    frame
}

fn put_frame(out: &mut BytesMut, tag: u8, body: &[&[u8]]) {
    let length = 4 + body.iter().map(|part| part.len()).sum::<usize>();
    out.reserve(1 + length);
    out.put_u8(tag);
    out.put_u32(length as u32);
    body.iter().for_each(|part| out.put_slice(part));
}
