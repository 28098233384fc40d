//! The driver's requests, on their way to the server.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::time::Instant;

use super::state::Machine;
use super::validate::Due;
use crate::postgres::protocol::admission::{Admission, Refusal};
use crate::postgres::protocol::borrower::Progress;
use crate::postgres::protocol::event::Event;
use crate::postgres::protocol::frames::{
    FLUSH, SYNC, acknowledgement, frame, is_query, query, requests,
};
use crate::postgres::protocol::loan::MARKER_TEXT;
use crate::postgres::protocol::pooler::Pooler;
use crate::postgres::protocol::request::{Audience, Gate, Kind, Request};
use crate::postgres::protocol::server_error::{REFUSED, made_up};
use crate::postgres::protocol::sql::keeps_session_state;

/// How long a probe or a cleaning waits for the next request. Until then, locks are still held.
pub(super) const WAIT_FOR_REQUEST: Duration = Duration::from_millis(1);
/// Behind a pooler a probe would hold up the next request, so it waits for this long after a reply.
const FRESH: Duration = Duration::from_millis(10);

const KEEPS_SESSION_STATE: Refusal = Refusal {
    code: "0A000",
    message: "mendpool refuses session state behind a pooler in transaction mode, where other \
        clients would get it. Use SET LOCAL, a scope's `set`, ALTER ROLE ... SET, \
        pg_advisory_xact_lock or ON COMMIT DROP. If each connection keeps its backend, declare \
        Pooler::Session or Pooler::None",
};

impl Machine {
    /// Takes the first message, which has no tag.
    pub fn start(&mut self, startup: &[u8]) {
        self.for_server.extend_from_slice(startup);
        self.push(Request {
            kind: Kind::Prepare,
            ..Request::default()
        });
    }

    pub fn send(&mut self, bytes: &[u8], now: Instant) {
        let taken = match self.waiting.is_empty() {
            true => self.take_requests(bytes, now),
            false => 0,
        };
        self.waiting.extend_from_slice(&bytes[taken..]);
        self.advance(now);
    }

    /// Has a probe sent whose reply nobody waits for, unless a request comes first.
    pub fn probe_soon(&mut self, now: Instant) {
        self.probe_due = Some(match (self.pooler, self.last_reply) {
            (Some(Pooler::None), _) | (_, None) => now + WAIT_FOR_REQUEST,
            (_, Some(at)) => at + FRESH,
        });
    }

    /// Whether a request could be sent now.
    pub fn is_free(&self) -> bool {
        self.may_send(SYNC)
    }

    /// Sends the pool's own requests, once it `is_free`. The report then has any error of theirs.
    pub fn send_own(&mut self, bytes: &[u8]) {
        self.report.error = None;
        self.for_server.extend_from_slice(bytes);
        requests(bytes).for_each(|_| self.push_own(Kind::Execute));
    }

    /// When to call `tick`, if no bytes come first.
    pub fn deadline(&self) -> Option<Instant> {
        (self.cleaning.due.or(self.probe_due)).filter(|_| self.is_free())
    }

    /// Sends what may go by now.
    pub(super) fn advance(&mut self, now: Instant) {
        if self.is_over {
            return self.answer_after_cut();
        }
        if !self.waiting.is_empty() {
            let mut waiting = std::mem::take(&mut self.waiting);
            waiting.advance(self.take_requests(&waiting, now));
            self.waiting = if waiting.is_empty() {
                BytesMut::new()
            } else {
                waiting
            };
        }
        self.tick(now);
    }

    /// Sends what has waited until now for a request to take it along.
    pub fn tick(&mut self, now: Instant) {
        if self.deadline().is_none_or(|due| now < due) {
            return;
        }
        if self.cleaning.due.is_some() {
            // With a Sync, a request that came next would have to wait for the reply.
            self.put_cleaning();
            self.for_server.extend_from_slice(FLUSH);
        } else {
            self.for_server.extend_from_slice(SYNC);
            self.push_own(Kind::Probe);
        }
    }

    /// Returns the length of those that it has taken.
    fn take_requests(&mut self, bytes: &[u8], now: Instant) -> usize {
        let taken = requests(bytes).take_while(|request| !self.is_over && self.take(request, now));
        taken.map(<[u8]>::len).sum()
    }

    fn take(&mut self, bytes: &[u8], now: Instant) -> bool {
        self.is_driver_copying &= bytes[0] == b'd';
        match bytes[0] {
            b'd' | b'c' | b'f' => return self.take_copy_data(bytes),
            b'p' => self.has_sent_password = true,
            b'X' => self.is_over = true,
            _ => {
                self.give_up_copy();
                return self.may_send(bytes) && self.take_request(bytes, now);
            }
        }
        self.for_server.extend_from_slice(bytes);
        true
    }

    fn may_send(&self, bytes: &[u8]) -> bool {
        let is_close = matches!(bytes, [b'C', _, _, _, _, b'S', ..]);
        // A failed cleaning stops only the request that shares its Sync.
        let awaits_cleaning = (self.cleaning.sent_as).is_some_and(|it| it + 1 < self.numbered);
        !self.is_over
            && !self.is_write_closed
            && match self.sent.back().map_or(Gate::Open, |last| last.gate) {
                Gate::Open => is_close || !awaits_cleaning,
                Gate::OnlyCloses => is_close,
                Gate::Shut => false,
            }
    }

    /// Whether it could keep an outstanding statement that proves stale from being undone.
    fn must_await_validation(&mut self, bytes: &[u8]) -> bool {
        let answered = self.position().answered;
        self.last_in_doubt.is_some_and(|number| number >= answered)
            && match bytes {
                [b'C', ..] | [b'P', _, _, _, _, 1..=255, ..] => false,
                _ => (self.statements.bound_by(bytes))
                    .is_none_or(|it| it.sql.controls_transaction || it.sql.copies_in),
            }
    }

    /// False if it has to wait.
    fn take_request(&mut self, bytes: &[u8], now: Instant) -> bool {
        if is_query(bytes, MARKER_TEXT) && self.loan.pass_marker() {
            self.answer(&[]);
        } else if let Some(reply) = self.statements.answer(bytes, now) {
            self.answer(&reply);
        } else if self.must_await_validation(bytes) || self.must_await_writer(bytes) {
            return false;
        } else {
            match self.validation_due(bytes, now) {
                Some(due) if due.validation.goes_first => {
                    self.validate_first(due);
                    return false;
                }
                due => return self.admit(bytes, due),
            }
        }
        true
    }

    /// False if it has to wait.
    fn admit(&mut self, bytes: &[u8], due: Option<Due>) -> bool {
        let (mut request, text) = self.statements.read(bytes);
        if self.refuses_session_state && text.is_some_and(keeps_session_state) {
            self.refuse(KEEPS_SESSION_STATE);
            return true;
        }
        let strings = || {
            self.effects
                .tracked_settings
                .get("standard_conforming_strings")
        };
        let is_standard = request.sql.is_ambiguous && strings().is_some_and(|value| value == "on");
        let progress = Progress {
            has_work_outstanding: self.sent.iter().any(Request::works),
            has_failed: self.status == b'E',
        };
        request.asks_for_xid = self.loan.spares_reads()
            && request.kind == Kind::Execute
            && request.sql.is_planned
            && self.can_ask_for_xid(request.sql);
        match self.loan.admit(&request, is_standard, progress) {
            Admission::Wait => return false,
            Admission::Answer => self.answer(&[]),
            Admission::Refuse(refusal) => self.refuse(refusal),
            Admission::Send { begins, then } => {
                self.send_request(request, bytes, due, begins, then)
            }
            Admission::Control => {
                (request.gate, request.is_rolled_back) = (Gate::Shut, !request.sql.is_two_phase);
                self.send_request(request, bytes, due, false, None);
            }
            Admission::End { begins, ending } => {
                if begins {
                    self.send_prefix_alone(request.sql);
                }
                self.end_transaction(ending);
                if let Some(last) = self.sent.back_mut() {
                    last.acknowledgement = acknowledgement(bytes, "COMMIT");
                }
            }
        }
        true
    }

    /// For a request whose frames have been written.
    pub(super) fn push(&mut self, mut request: Request) {
        let may_end_idle = || {
            let own_word = request.leaves_transaction_open();
            !own_word.unwrap_or_else(|| self.will_be_in_transaction())
        };
        // Some poolers lose what is sent behind a request that ends outside a transaction.
        request.gate = match (self.pooler.unwrap_or(Pooler::None), request.kind) {
            _ if request.gate == Gate::Shut => Gate::Shut,
            (Pooler::Transaction, Kind::Close) if may_end_idle() => Gate::OnlyCloses,
            (Pooler::Transaction, _) | (Pooler::Session, Kind::Probe) if may_end_idle() => {
                Gate::Shut
            }
            _ => Gate::Open,
        };
        if request.executes() {
            self.settings.sent(request.sql);
        }
        request.number = self.numbered;
        self.numbered += 1;
        self.worked += u64::from(request.works());
        self.probe_due = None;
        self.sent.push_back(request);
        if std::mem::take(&mut self.has_prepared) {
            self.effects.tell(Event::Prepared);
        }
    }

    /// Replies in the server's place, once the driver has had the replies that come before.
    fn answer(&mut self, frames: &[u8]) {
        let reply = [frames, &frame(b'Z', &[&[self.status]])].concat();
        match (self.sent.iter_mut()).rfind(|request| request.audience != Audience::Nobody) {
            Some(last) => last.followed_by.extend(reply),
            None => self.outbox.put_now(&reply),
        }
    }

    fn refuse(&mut self, Refusal { code, message }: Refusal) {
        let error = made_up("ERROR", code, REFUSED, message);
        self.answer(&error);
        self.failed_with(&error);
        self.loan.refused();
        // A batch that has not been answered may have opened a transaction.
        let may_begin = |request: &Request| request.sql.begins;
        if self.will_be_in_transaction() || self.sent.iter().any(may_begin) {
            self.fail_transaction();
        }
    }

    /// Has the server fail the open transaction, as it does at any error.
    pub(super) fn fail_transaction(&mut self) {
        self.for_server
            .extend(query("mendpool has failed this transaction"));
        self.push_own(Kind::Failure);
    }

    pub(super) fn push_own(&mut self, kind: Kind) {
        self.push(Request {
            kind,
            audience: Audience::Nobody,
            stores_nothing: true,
            ..Request::default()
        });
    }
}
