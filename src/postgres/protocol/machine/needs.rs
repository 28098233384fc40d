//! What the pool does on a connection behind the driver's back: a loan's terms, its own queries, and
//! its answers to a [`Need`].

use tokio::time::Instant;

use super::state::Machine;
use crate::postgres::protocol::borrower::Borrower;
use crate::postgres::protocol::event::{Event, Need};
use crate::postgres::protocol::frames::query;
use crate::postgres::protocol::loan::Span;
use crate::postgres::protocol::request::{Audience, Failure};
use crate::postgres::protocol::server_error::{REFUSED, made_up};
use crate::postgres::protocol::terms::{Check, Terms};
use crate::postgres::queries::commit_table::Writer;

impl Machine {
    /// If requests may be queued in the driver, announce a `Marker::Terms` instead.
    pub fn set_terms(&mut self, terms: Terms, span: Span, check: Option<Check>) {
        self.loan.set_terms(terms, span, check);
    }

    /// Call it before the terms are set.
    pub fn make_exactly_once(&mut self) {
        (self.loan.is_exactly_once, self.reader.gathers_rows) = (true, true);
    }

    /// Sends a simple Query without the terms, once it `is_free`. [`Event::Replied`] follows.
    pub fn send_own_query(&mut self, sql: &str) {
        let bytes = query(sql);
        let (mut request, _) = self.statements.read(&bytes);
        request.audience = Audience::Nobody;
        self.put_cleaning();
        self.for_server.extend(bytes);
        self.push(request);
    }

    pub fn writer(&self) -> Option<&Writer> {
        self.writer.as_deref()
    }

    /// Also answers [`Need::Writer`].
    pub fn set_writer(&mut self, writer: Writer, now: Instant) {
        (self.writer, self.is_registering) = (Some(Box::new(writer)), false);
        self.advance(now);
    }

    /// A row is made in a transaction of its own, so between two of the borrower's.
    pub(super) fn must_await_writer(&mut self, bytes: &[u8]) -> bool {
        let is_time = self.loan.is_marked()
            && (self.loan.borrower.as_ref()).is_some_and(Borrower::lets_pool_write)
            && !matches!(bytes[0], b'C' | b'S');
        let Some(spent) = self.writer.as_ref().filter(|it| is_time && it.is_spent()) else {
            return false;
        };
        if !std::mem::replace(&mut self.is_registering, true) {
            self.effects.tell(Event::Needs(Need::Writer(spent.clone())));
        }
        true
    }

    /// Nothing more is read until `judge` is called.
    pub fn awaits_verdict(&self) -> bool {
        self.unread.is_some()
    }

    /// Answers [`Need::Verdict`]. An error says why the server will not do.
    pub fn judge(&mut self, verdict: Result<(), &str>, now: Instant) {
        let Some(unread) = self.unread.take().filter(|_| !self.is_over) else {
            return;
        };
        if let Err(why) = verdict {
            let message = format!("the transaction was rolled back: {why}");
            let error = made_up("ERROR", "40001", REFUSED, &message);
            self.outbox.fail(&error);
            self.request_failed(Failure::Undone, true);
            self.failed_with(&error);
            if self.loan.is_in_transaction() {
                self.fail_transaction();
            }
        }
        // No row has come yet, so none can pass as it is.
        self.receive(&unread, now);
    }
}
