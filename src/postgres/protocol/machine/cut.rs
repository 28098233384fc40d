//! What the driver hears when an exactly-once loan has lost its connection.
//!
//! By itself it would say "connection closed", which proves nothing. So it is kept open until a
//! caller has had the true answer: the result of a commit that was stored, or else 40001.

use super::state::Machine;
use crate::postgres::protocol::event::{Event, Need};
use crate::postgres::protocol::frames::{acknowledgement, frames, is_query, requests};
use crate::postgres::protocol::loan::MARKER_TEXT;
use crate::postgres::protocol::request::{Audience, CopyIn, Kind, Request};
use crate::postgres::protocol::server_error::{REFUSED, ServerError, farewell, made_up};
use crate::postgres::protocol::sql::Control;

pub(super) struct Cut {
    cause: String,
    stage: Stage,
    /// What the settling has found.
    pub(super) is_committed: Option<bool>,
    /// As the borrower sees it.
    pub(super) is_in_transaction: bool,
    /// The driver reads a COPY's error only once it has written all the data.
    is_copying: bool,
    /// The failure of a type's look-up could pass for that of a statement that has committed.
    may_look_up_after_commit: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Settling,
    /// No caller has heard of it yet.
    Untold,
    /// One has, and may still roll back. Diesel would report the failure of that in place of the cause.
    Told,
    Closed,
}

impl Machine {
    /// Whether the driver is to stay open, though the connection has ended.
    pub fn lingers(&self) -> bool {
        (self.cut.as_ref()).is_some_and(|cut| cut.stage != Stage::Closed)
    }

    /// Answers [`Need::Settling`] with whether the commit was stored, or why that is not known.
    pub fn settled(&mut self, result: Result<bool, String>) {
        let Some(cut) = &mut self.cut else {
            return;
        };
        match result {
            Ok(is_committed) => cut.is_committed = Some(is_committed),
            Err(why) => cut.cause = format!("{}: cannot settle it: {why}", cut.cause),
        }
        self.answer_outstanding();
    }

    /// Takes the place of the connection's `last_words`.
    pub(super) fn cut(&mut self, last_words: &[u8]) {
        let error = frames(last_words).next();
        let cause = error.map(|(_, body)| ServerError::parse(body).message().to_owned());
        self.cut = Some(Box::new(Cut {
            cause: cause.unwrap_or_else(|| "the connection was lost".to_owned()),
            stage: Stage::Settling,
            is_committed: None,
            is_in_transaction: self.loan.is_in_transaction(),
            may_look_up_after_commit: (self.loan.borrower.as_ref())
                .is_some_and(|it| it.may_look_up_after_commit),
            is_copying: self.is_driver_copying
                || self.sent.iter().any(|it| it.copy == CopyIn::Open),
        }));
        let is_in_doubt = self.is_any_in_doubt() && self.sent.iter().any(Request::is_marked);
        match self.writer.take().filter(|_| is_in_doubt) {
            Some(writer) => self.effects.tell(Event::Needs(Need::Settling(writer))),
            None => self.answer_outstanding(),
        }
    }

    fn answer_outstanding(&mut self) {
        let is_in_doubt = self.is_any_in_doubt();
        let Some(cut) = &mut self.cut else {
            return;
        };
        cut.stage = Stage::Untold;
        let mut is_lookup = false;
        for request in &self.sent {
            is_lookup |= request.sql.reads_catalog;
            if request.is_marked() && cut.is_committed == Some(true) {
                self.outbox.committed();
            }
            match (request.audience, request.kind) {
                (Audience::Nobody, _) => continue,
                // Its sequel carries the answer.
                _ if request.has_sequel && request.then.is_none() => continue,
                _ if self.outbox.has_failed() => {}
                _ if self.outbox.is_committed() => cut.stage = Stage::Told,
                (_, Kind::Close) => {}
                _ if is_in_doubt => {
                    self.outbox.fail(&farewell(&cut.cause));
                    cut.stage = Stage::Told;
                }
                (Audience::Driver, _) if request.is_rollback() => cut.is_in_transaction = false,
                _ => self.outbox.fail(&cut.tell(request, is_lookup)),
            }
            self.outbox.finish(&request.acknowledgement, b'I');
            self.outbox.put_now(&request.followed_by);
            is_lookup = false;
        }
        self.answer_waiting(Stage::Untold);
    }

    /// For what the driver has written since.
    pub(super) fn answer_after_cut(&mut self) {
        match self.cut.as_ref().map(|cut| cut.stage) {
            Some(Stage::Settling) | None => {}
            Some(stage) => self.answer_waiting(stage),
        }
    }

    /// `stage` is that at which the driver made them. None of their callers knew what the first hears.
    fn answer_waiting(&mut self, stage: Stage) {
        let Some(cut) = &mut self.cut else {
            return;
        };
        let length = requests(&self.waiting).map(<[u8]>::len).sum();
        for bytes in requests(&self.waiting.split_to(length)) {
            let (request, _) = self.statements.read(bytes);
            cut.is_copying &= bytes[0] == b'd';
            match bytes[0] {
                _ if cut.stage == Stage::Closed => break,
                b'd' | b'c' | b'f' => continue,
                b'X' => cut.stage = Stage::Closed,
                _ if request.kind == Kind::Close || is_query(bytes, MARKER_TEXT) => {}
                _ if request.is_rollback() => {
                    self.outbox.put_frame(&acknowledgement(bytes, "ROLLBACK"));
                    cut.is_in_transaction = false;
                }
                _ if stage == Stage::Untold || request.is_of_savepoint() => {
                    self.outbox
                        .fail(&cut.tell(&request, request.sql.reads_catalog));
                }
                _ => cut.stage = Stage::Closed,
            }
            if cut.stage != Stage::Closed {
                self.outbox.finish(&[], b'I');
            }
        }
        if cut.stage == Stage::Told && !cut.is_in_transaction && !cut.is_copying {
            cut.stage = Stage::Closed;
        }
    }
}

impl Cut {
    /// The error for a request that has taken no effect.
    fn tell(&mut self, request: &Request, is_lookup: bool) -> Vec<u8> {
        // Nobody waits for the rollback of a savepoint that was dropped.
        if !request.is_of_savepoint() {
            self.stage = Stage::Told;
        }
        if self.may_look_up_after_commit && is_lookup && !self.is_in_transaction {
            return farewell(&self.cause);
        }
        self.is_in_transaction &= !request.executes() || request.sql.control != Control::Commit;
        let message = format!("the transaction was rolled back: {}", self.cause);
        made_up("ERROR", "40001", REFUSED, &message)
    }
}
