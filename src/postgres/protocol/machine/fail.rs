//! Errors, and the end of the connection.

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::state::{Block, Machine, READY};
use crate::postgres::protocol::event::{Event, WireError};
use crate::postgres::protocol::frames::{HEADER, frame, frames, requests};
use crate::postgres::protocol::outcome::CommitRisk;
use crate::postgres::protocol::request::{
    Audience, CopyIn, Edit, Failure, Kind, Request, Staleness, Validation,
};
use crate::postgres::protocol::server_error::{
    IN_DOUBT, REFUSED, ServerError, amended, farewell, is_of, made_up, row_lost, stale,
};
use crate::postgres::protocol::sql::Control;
use crate::postgres::protocol::terms::{Ending, GUARD, Step};
use crate::postgres::queries::commit_table::FENCED;

impl Machine {
    /// Notes an error that the pool has made up.
    pub(super) fn failed_with(&mut self, frame: &[u8]) {
        self.failed(WireError::Error {
            error: ServerError::parse(&frame[HEADER..]),
            rebinding: false,
        });
    }

    pub fn lost(&mut self) {
        let lost = WireError::Lost {
            outstanding: !self.sent.is_empty(),
            forewarned: self.is_forewarned,
        };
        self.end(lost, &[]);
    }

    /// Ends the connection, and fails the driver's requests with `why`.
    pub fn abort(&mut self, why: &str) {
        self.end_with_farewell(WireError::Aborted, why);
    }

    pub(super) fn error(&mut self, frame: &[u8], now: Instant) {
        let error = ServerError::parse(&frame[HEADER..]);
        if error.is_fatal() || self.sent.is_empty() {
            // Only a backend that is waiting for its next request meets these two time limits.
            let was_idle = matches!(error.code().code(), "57P05" | "25P03");
            if was_idle && error.is_from_server() && !self.reply.has_begun {
                (self.sent.iter_mut()).for_each(|unread| unread.stores_nothing = true);
            }
            let rebinding = false;
            return self.end(WireError::Error { error, rebinding }, frame);
        }
        let (request, reply) = (&self.sent[0], &self.reply);
        if request.kind == Kind::Cleaning {
            return self.cleaning_failed(error);
        }
        let is_expected = request.kind == Kind::Failure;
        let is_moot = reply.has_committed && request.sql.control == Control::Commit;
        let is_proof = error.is_from_server() && self.block != Block::Unknowable;
        self.reply.has_begun = true;
        if is_proof && (is_expected || is_moot) {
            return;
        }
        let (reply, in_block) = (&self.reply, self.block == Block::Open);
        let failure = match request.commit_risk(in_block) {
            _ if is_proof => request.failure(&error, reply, in_block),
            CommitRisk::Nothing => Failure::Undone,
            _ => Failure::InDoubt,
        };
        let note = match failure == Failure::InDoubt || reply.has_committed {
            true => Some(IN_DOUBT.to_owned()),
            false => request.step(reply).and_then(Step::note),
        };
        let is_guarded = matches!(request.prefix.first(), Some(Step::Guard));
        let is_retyped = matches!(request.step(reply), Some(Step::Compare))
            && *error.code() == SqlState::DATATYPE_MISMATCH;
        // If it is the table or a grant that is gone, the next registration names the cure.
        let is_row_lost = matches!(request.step(reply), Some(Step::Mark))
            && failure == Failure::Undone
            && (error.message().contains(FENCED) || is_of(error.code(), &["42", "3F"]));
        let frame = match (&request.edit, &note) {
            _ if is_row_lost => row_lost(&error),
            _ if is_retyped => stale(),
            (Edit::Runs(_), None) if error.is_miscount() => stale(),
            // A fresh statement may have had no such error.
            (_, None) if reply.staleness == Staleness::Wrong && is_proof => stale(),
            (_, None) if !is_guarded => frame.to_vec(),
            _ => amended(
                &frame[HEADER..],
                note.as_deref(),
                GUARD.len() * usize::from(is_guarded),
            ),
        };
        let (error, rebinding) = (
            ServerError::parse(&frame[HEADER..]),
            request.is_rebinding(&error, reply),
        );
        if let (Some(check), Some(Step::Question)) = (request.check, request.step(reply)) {
            self.effects.tell(Event::Began(check, Err(error.clone())));
        }
        let is_proxys = !error.is_from_server();
        let must_settle = request.is_marked() && failure == Failure::InDoubt;
        if request.is_own_query() {
            self.reply.error.get_or_insert(frame.clone());
        } else if request.audience != Audience::Nobody
            && !(must_settle || is_proxys && self.loan.is_exactly_once)
        {
            self.outbox.fail(&frame);
        }
        if let Some(writer) = self.writer.as_mut().filter(|_| is_row_lost) {
            writer.is_lost = true;
        }
        if error.is_stale(rebinding) {
            let (request, naming) = (&self.sent[0], &self.statements.naming);
            let is_current = |it: &Validation| naming.is_current(&it.description);
            let is_proven = error.is_stale_plan()
                || is_retyped && request.validation.as_deref().is_some_and(is_current);
            naming.revise(request.text_hash, is_proven, now);
        }
        if rebinding && *error.code() == SqlState::INVALID_SQL_STATEMENT_NAME {
            self.statements_are_gone();
        }
        self.request_failed(failure, is_proof);
        if is_proxys {
            self.block = Block::Unknowable;
        }
        let cause = error.message().to_owned();
        let error = WireError::Error { error, rebinding };
        // What came next could run without the terms, or find the server waiting for COPY data.
        if is_proxys && (self.loan.has_terms() || self.sent[0].sql.copies_in) {
            self.end_with_farewell(error, &format!("a proxy has failed: {cause}"));
        } else if must_settle {
            self.end_with_farewell(error, &cause);
        } else {
            self.failed(error);
        }
    }

    fn cleaning_failed(&mut self, error: ServerError) {
        if !error.is_refusal() {
            return self.end_with_farewell(WireError::Uncleaned(error), "the cleaning has failed");
        }
        (self.sent.iter_mut()).for_each(|skipped| skipped.stores_nothing = true);
        let message = format!("mendpool could not clean the session, so nothing was run: {error}");
        let last_words = made_up("ERROR", "40001", REFUSED, &message);
        self.end_for_each_caller(WireError::Uncleaned(error), &last_words);
    }

    /// Each is parsed again at its next run.
    pub(super) fn statements_are_gone(&mut self) {
        self.statements.forget_plans();
        self.cleaning.prepared = None;
    }

    pub(super) fn request_failed(&mut self, failure: Failure, is_proof: bool) {
        self.sent[0].then = self.sent[0].then.map(|_| Ending::Rollback);
        let request = &self.sent[0];
        self.reply.failure = Some(failure);
        if let Some(name) = (request.parses.as_deref()).filter(|name| !name.is_empty())
            && !self.reply.is_parsed
        {
            self.statements.parse_failed(name);
            self.has_prepared = true;
        }
        if let Edit::Runs(statement) = &request.edit {
            self.statements.forget_plan(&statement.name);
        }
        if request.copy != CopyIn::NotBegun {
            self.statements.stop_naming();
            self.effects.tell(Event::CopyFailed);
        }
        if request.validation.as_ref().is_some_and(|it| it.goes_first) {
            self.drop_validated_request();
        }
        // Its transaction has failed or never began, so the end behind it has nothing to commit.
        if is_proof {
            self.sequels_store_nothing();
        }
    }

    pub(super) fn sequels_store_nothing(&mut self) {
        let sequels = self.sent.iter().take_while(|it| it.has_sequel).count();
        (self.sent.iter_mut().skip(1).take(sequels)).for_each(|it| it.stores_nothing = true);
    }

    pub(super) fn notice(&mut self, notice: &ServerError) {
        self.is_forewarned =
            [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN].contains(notice.code());
        if *notice.code() == SqlState::WARNING && notice.routine() == "SyncRepWaitForLSN" {
            self.end_with_farewell(WireError::Unreplicated, WireError::UNREPLICATED);
        }
    }

    /// Gives each caller a FATAL 08007. The driver would tell them nothing but "connection closed".
    /// Half a row leaves no room for that.
    pub(super) fn end_with_farewell(&mut self, error: WireError, why: &str) {
        let last_words = farewell(&format!("mendpool ended the connection: {why}"));
        self.end_for_each_caller(error, &last_words);
    }

    fn end_for_each_caller(&mut self, error: WireError, last_words: &[u8]) {
        let farewell = [last_words, &frame(b'Z', &[b"I"])].concat();
        let sent = self.sent.iter().map(|it| 1 + it.followed_by.len() / READY);
        let callers = match self.outbox.is_streaming() && self.reader.is_in_row() {
            true => 0,
            false => sent.sum::<usize>() + requests(&self.waiting).count() + 1,
        };
        self.end(error, &farewell.repeat(callers));
    }

    fn end(&mut self, error: WireError, last_words: &[u8]) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.for_server.clear();
            if self.sent.iter().any(Request::is_own_query) {
                let last = frames(last_words)
                    .next()
                    .map(|(tag, body)| frame(tag, &[body]));
                let error = self.reply.error.take().or(last).unwrap_or_default();
                self.effects.tell(Event::Replied(Err(error)));
            }
            self.effects.tell(Event::Ended(error));
            if self.is_any_in_doubt() {
                self.effects.transaction_ended(true);
            }
            if self.loan.is_exactly_once {
                return self.cut(last_words);
            }
            let last_part = self.sent.iter().find(|it| !it.has_sequel);
            let acknowledgement = last_part.map_or(&[][..], |it| &it.acknowledgement);
            self.outbox.close(acknowledgement, last_words);
        }
    }
}
