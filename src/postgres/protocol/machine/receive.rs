//! The server's replies, on their way to the driver.

use std::borrow::Cow;

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::state::{Block, Machine, READY};
use crate::postgres::protocol::event::{Event, WireError};
use crate::postgres::protocol::frames::{HEADER, Piece, frame, requests, string};
use crate::postgres::protocol::outcome::{CommitRisk, RequestOutcome};
use crate::postgres::protocol::request::{Audience, CopyIn, Edit, Failure, Kind};
use crate::postgres::protocol::server_error::{
    COLUMNS_CHANGED, IN_DOUBT, REFUSED, ServerError, amended, columns_miscounted, made_up,
};
use crate::postgres::protocol::sql::Control;
use crate::postgres::protocol::terms::{Ending, GUARD, Step};

/// A DataRow's header, its number of columns, and the length of the first.
const BEFORE_FIRST_VALUE: usize = HEADER + 2 + 4;

impl Machine {
    /// Returns how many of the bytes, from the first on, the driver is to have just as they are.
    /// Whatever else it is to have comes after those, from `take_for_driver`.
    pub fn receive(&mut self, bytes: &[u8], now: Instant) -> usize {
        let (mut rest, mut passed) = (bytes, 0);
        while !rest.is_empty() && !self.is_over {
            let is_in_place = bytes.len() - rest.len() == passed && self.outbox.is_empty();
            match self.reader.next(&mut rest) {
                Some(Piece::Row(Cow::Borrowed(row)))
                    if is_in_place && self.outbox.is_streaming() =>
                {
                    passed += row.len();
                }
                Some(Piece::Row(row)) => self.row(&row),
                Some(Piece::Frame(frame)) => self.frame(&frame, now),
                None => {}
            }
        }
        self.advance(now);
        passed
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

    fn frame(&mut self, frame: &[u8], now: Instant) {
        let body = &frame[HEADER..];
        match frame[0] {
            b'E' => return self.error(frame),
            b'Z' => return self.ready(body.first().copied().unwrap_or_default(), now),
            // These can come at any time, and a demand for a password must be answered.
            b'A' | b'R' => {}
            b'N' => self.notice(&ServerError::parse(body)),
            b'S' => self.effects.parameter(string(body, 0), string(body, 1)),
            _ if !self.sent.is_empty() => return self.result(frame),
            _ => {}
        }
        self.reply.has_begun |= frame[0] == b'R';
        if !self.is_over {
            self.outbox.put_now(frame);
        }
    }

    fn row(&mut self, row: &[u8]) {
        let Some(request) = self.sent.front() else {
            return self.outbox.put_now(row);
        };
        match (request.step(&self.reply), &request.edit) {
            (Some(Step::Question), _) => self.reply.answer.extend_from_slice(row),
            (Some(_), _) => {}
            _ if request.audience != Audience::Driver => {}
            (None, Edit::Holds) => self.statements.hold(row),
            (None, _) => {
                self.reply.has_rows = true;
                let most = request.most_held(&self.reply, self.block == Block::Open);
                self.outbox.put_row(row, most);
            }
        }
    }

    /// A frame of the reply to the oldest request.
    fn result(&mut self, frame: &[u8]) {
        let (tag, body, request) = (frame[0], &frame[HEADER..], &mut self.sent[0]);
        self.reply.has_begun = true;
        if request.step(&self.reply).is_some() {
            return self.step_result(tag);
        }
        match (tag, &mut request.edit) {
            (b'T', Edit::Runs(statement)) if !statement.agrees_with(body) => {
                return self.columns_changed(body);
            }
            (b'1' | b'T' | b'n', Edit::Runs(_)) => return,
            (b't', Edit::Describes(statement)) => statement.parameters = body.into(),
            (b'T' | b'n', Edit::Describes(statement)) => {
                statement.columns = body.into();
                let name = request.parses.as_deref().unwrap_or_default();
                self.statements.described(name, std::mem::take(statement));
            }
            (b'C', Edit::Holds) => self.statements.hold(frame),
            _ => {}
        }
        if request.audience == Audience::Driver {
            self.outbox.put_frame(frame);
        }
        match (tag, body.as_chunks().0) {
            (b'1', _) => (self.reply.is_parsed, self.has_prepared) = (true, true),
            (b'2', _) => self.reply.is_bound = true,
            (b'C', _) => self.completed(string(body, 0)),
            (b'G' | b'H', _) => {
                (self.report.has_copied, self.reply.has_rows) = (true, true);
                match tag {
                    b'G' => request.copy = CopyIn::Open,
                    _ => self.reply.is_copying_out = true,
                }
                self.outbox.release();
            }
            (b'K', [pid, secret]) => {
                self.key = Some((i32::from_be_bytes(*pid), i32::from_be_bytes(*secret)));
            }
            _ => {}
        }
    }

    fn step_result(&mut self, tag: u8) {
        let request = &self.sent[0];
        if tag != b'C' {
            return;
        }
        let was_asking = matches!(
            request.step(&self.reply),
            Some(Step::Begin | Step::Question)
        );
        self.reply.steps += 1;
        if let Some(check) = request.check
            && was_asking
            && request.step(&self.reply) != Some(&Step::Question)
        {
            let value = self.reply.answer.get(BEFORE_FIRST_VALUE..);
            let value = String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
            self.effects.tell(Event::Began(check, Ok(value)));
        }
    }

    fn completed(&mut self, tag: &[u8]) {
        let request = &self.sent[0];
        let sql = request.sql;
        self.reply.statements += 1;
        if request.stores_nothing {
            return;
        }
        self.effects.completed(tag, sql);
        // The server answers such a COMMIT with no error, and the driver takes that for a success.
        let has_failed = self.status == b'E' || tag == b"ROLLBACK";
        let ending = match tag {
            _ if sql.starts_with_commit && self.reply.statements == 1 && has_failed => {
                let message = "the transaction had failed, and was rolled back";
                let error = made_up("ERROR", "25P02", REFUSED, message);
                let note = (sql.statements > 1).then_some(IN_DOUBT);
                self.outbox.fail(&amended(&error[HEADER..], note, 0));
                Some(RequestOutcome::RolledBack)
            }
            b"COMMIT" | b"PREPARE TRANSACTION" => Some(RequestOutcome::Committed),
            // `ROLLBACK TO` has the same tag, so only the request can tell them apart.
            b"ROLLBACK" if sql.may_end_transaction() => Some(RequestOutcome::RolledBack),
            _ => None,
        };
        if self.block == Block::Unknowable || !self.believe(ending) {
            return;
        }
        self.reply.has_ended_transaction = ending.is_some();
        match (ending, tag) {
            // After `AND CHAIN` a block is open again, which ReadyForQuery will say.
            (Some(_), _) => self.block = Block::MaybeNone,
            (None, b"BEGIN" | b"START TRANSACTION") => self.block = Block::Open,
            (None, _) => {}
        }
        if ending == Some(RequestOutcome::Committed) {
            self.reply.has_committed = true;
            if sql.control == Control::Commit {
                self.outbox.committed();
            }
        }
    }

    fn ready(&mut self, status: u8, now: Instant) {
        // A COPY that fails before it has read its first Sync draws one ReadyForQuery too many.
        let has_begun = self.reply.has_begun;
        let Some(request) = (self.sent.front()).filter(|it| has_begun || it.kind == Kind::Probe)
        else {
            return;
        };
        let (is_idle, is_unknowable) = (status == b'I', self.block == Block::Unknowable);
        let outcome = match is_unknowable {
            true => request.outcome_if_cut(&self.reply, false),
            false => request.outcome(&self.reply, is_idle),
        };
        if outcome.is_some() {
            self.report.last_looked_like_read = request.sql.looks_like_read;
        }
        if !self.believe(outcome) {
            return;
        }
        let (request, reply) = (self.sent.pop_front(), std::mem::take(&mut self.reply));
        let (request, has_failed) = (request.unwrap_or_default(), reply.failure.is_some());
        (self.status, self.last_reply, self.is_forewarned) = (status, Some(now), false);
        self.is_driver_copying |= request.copy == CopyIn::Open && request.kind != Kind::Query;
        if !is_unknowable {
            self.block = if is_idle {
                Block::MaybeNone
            } else {
                Block::Open
            };
        }
        if is_idle {
            self.effects.transaction_ended(is_unknowable);
        }
        if is_idle && request.works() {
            self.loan.went_idle();
        }
        if let (Some(recording), Some(bytes)) = (&mut self.recording, &request.recorded) {
            recording.add(bytes, has_failed, status == b'E');
        }
        if let Some(ending) = request.then {
            self.end_transaction(if has_failed { Ending::Rollback } else { ending }, &[]);
        } else if !request.has_sequel && request.audience != Audience::Nobody {
            self.outbox.finish(status);
            self.outbox.put_now(&request.followed_by);
        }
    }

    /// Notes an outcome of the oldest request, unless it is a commit that our own signal may have
    /// hit: the warning about that can be turned off.
    fn believe(&mut self, outcome: Option<RequestOutcome>) -> bool {
        let is_signalled =
            self.signals.on_their_way > 0 || self.sent[0].number < self.signals.reach;
        match outcome {
            Some(RequestOutcome::Committed) if is_signalled => {
                self.end_with_farewell(WireError::Unreplicated, WireError::UNREPLICATED);
                return false;
            }
            Some(RequestOutcome::Committed | RequestOutcome::Unknown) => {
                self.effects.transaction_ended(true);
            }
            _ => {}
        }
        self.report.outcomes = outcome
            .into_iter()
            .fold(self.report.outcomes, |all, it| all.and(it));
        true
    }

    fn error(&mut self, frame: &[u8]) {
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
        let is_guarded = request.prefix.first() == Some(&Step::Guard);
        let frame = match (&request.edit, &note) {
            (Edit::Runs(_), None) if error.is_miscount() => columns_miscounted(),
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
        if request.audience != Audience::Nobody {
            self.outbox.fail(&frame);
        }
        self.request_failed(failure, is_proof);
        let is_proxys = !error.is_from_server();
        if is_proxys {
            self.block = Block::Unknowable;
        }
        // What came next could run without the terms, or find the server waiting for COPY data.
        let error = WireError::Error { error, rebinding };
        match is_proxys && (self.loan.has_terms() || self.sent[0].sql.copies_in) {
            true => self.end_with_farewell(error, "a proxy has failed"),
            false => self.failed(error),
        }
    }

    fn request_failed(&mut self, failure: Failure, is_proof: bool) {
        let request = &self.sent[0];
        self.reply.failure = Some(failure);
        if let Some(name) = (request.parses.as_deref()).filter(|name| !name.is_empty())
            && !self.reply.is_parsed
        {
            self.statements.parse_failed(name);
            self.has_prepared = true;
        }
        if request.copy != CopyIn::NotBegun {
            self.effects.tell(Event::CopyFailed);
        }
        // Its transaction has failed or never began, so the end behind it has nothing to commit.
        let sequels = self.sent.iter().take_while(|it| it.has_sequel).count();
        (self.sent.iter_mut().skip(1).take(sequels)).for_each(|it| it.stores_nothing |= is_proof);
    }

    /// The driver would decode the rows of the reply under way as something else.
    fn columns_changed(&mut self, columns: &[u8]) {
        let is_undoable =
            self.sent.len() == 1 && (self.block == Block::Open || self.sent[0].is_enclosed);
        if let Some(held) = &mut self.statements.held_rows {
            held.columns = columns.into();
            self.sent[0].edit = Edit::Holds;
        } else if is_undoable {
            // No COMMIT is on its way, so failing the transaction undoes the statement.
            let frame = columns_miscounted();
            self.outbox.fail(&frame);
            self.failed(WireError::Error {
                error: ServerError::parse(&frame[HEADER..]),
                rebinding: false,
            });
            self.fail_transaction();
        } else {
            let message = "mendpool ended the connection: the statement may have run, and its \
                columns have changed since it was prepared";
            self.error(&made_up("FATAL", "08007", COLUMNS_CHANGED, message));
        }
    }

    fn notice(&mut self, notice: &ServerError) {
        self.is_forewarned =
            [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN].contains(notice.code());
        if *notice.code() == SqlState::WARNING && notice.routine() == "SyncRepWaitForLSN" {
            self.end_with_farewell(WireError::Unreplicated, WireError::UNREPLICATED);
        }
    }

    /// Gives each caller a FATAL 08007, "transaction resolution unknown". The driver would tell them
    /// nothing but "connection closed". Half a row leaves no room for that.
    fn end_with_farewell(&mut self, error: WireError, why: &str) {
        let fields = format!("SFATAL\0VFATAL\0C08007\0Mmendpool ended the connection: {why}\0\0");
        let farewell = [frame(b'E', &[fields.as_bytes()]), frame(b'Z', &[b"I"])].concat();
        let sent = self.sent.iter().map(|it| 1 + it.followed_by.len() / READY);
        let callers = match self.outbox.is_streaming() && self.reader.is_in_row() {
            true => 0,
            false => sent.sum::<usize>() + requests(&self.waiting).count() + 1,
        };
        self.end(error, &farewell.repeat(callers));
    }

    fn end(&mut self, error: WireError, last_words: &[u8]) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.outbox.close(last_words);
            self.for_server.clear();
            self.effects.tell(Event::Ended(error));
            if self.is_any_in_doubt() {
                self.effects.transaction_ended(true);
            }
        }
    }
}
