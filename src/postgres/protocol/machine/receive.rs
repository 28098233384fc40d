//! The server's replies, on their way to the driver.

use std::borrow::Cow;

use tokio::time::Instant;

use super::state::{Block, Machine};
use crate::postgres::protocol::event::{Event, Need, WireError};
use crate::postgres::protocol::frames::{HEADER, Piece, string};
use crate::postgres::protocol::outcome::RequestOutcome;
use crate::postgres::protocol::request::{Audience, CopyIn, Edit, Kind, Staleness};
use crate::postgres::protocol::server_error::{IN_DOUBT, REFUSED, ServerError, amended, made_up};
use crate::postgres::protocol::sql::Control;
use crate::postgres::protocol::terms::{Ending, Step};
use crate::postgres::protocol::validations::key_of;

/// A DataRow's header, its number of columns, and the length of the first.
const BEFORE_FIRST_VALUE: usize = HEADER + 2 + 4;

impl Machine {
    /// Returns how many of the bytes, from the first on, the driver is to have just as they are.
    /// Whatever else it is to have comes after those, from `take_for_driver`.
    pub fn receive(&mut self, bytes: &[u8], now: Instant) -> usize {
        let (mut rest, mut passed) = (bytes, 0);
        while !rest.is_empty() && !self.is_over {
            if let Some(unread) = &mut self.unread {
                unread.extend_from_slice(rest);
                break;
            }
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

    fn frame(&mut self, frame: &[u8], now: Instant) {
        let body = &frame[HEADER..];
        match frame[0] {
            b'E' => return self.error(frame, now),
            b'Z' => return self.ready(body.first().copied().unwrap_or_default(), now),
            // These can come at any time, and a demand for a password must be answered.
            b'A' | b'R' => {}
            b'N' => self.notice(&ServerError::parse(body)),
            b'S' => self.parameter(string(body, 0), string(body, 1)),
            _ if !self.sent.is_empty() => return self.result(frame, now),
            _ => {}
        }
        self.reply.has_begun |= frame[0] == b'R';
        if !self.is_over {
            self.outbox.put_now(frame);
        }
    }

    fn row(&mut self, row: &[u8]) {
        if self.reply.staleness == Staleness::Outdated
            && self.reply.is_bound
            && self.reply.statements == 0
            && !self.statements.holds_rows()
            && let Some(validation) = self.sent.front().and_then(|it| it.validation.as_ref())
        {
            self.hold_rows(&validation.description.clone().columns);
        }
        let Some(request) = self.sent.front_mut() else {
            return self.outbox.put_now(row);
        };
        match (request.step(&self.reply), &request.edit) {
            (Some(Step::Question | Step::Lookup(_)), _) => self.reply.answer.extend_from_slice(row),
            (Some(_), _) => {}
            _ if request.is_own_query() => self.reply.answer.extend_from_slice(row),
            _ if request.audience != Audience::Driver || request.is_at_xid(&self.reply) => {}
            _ if self.reply.staleness == Staleness::Wrong => {}
            (None, Edit::Holds) => self.statements.hold(row),
            (None, _) => {
                let most = request.most_held(&self.reply, self.block == Block::Open);
                self.reply.has_rows = true;
                self.outbox.put_row(row, most);
                if let Some(lookup) = &mut request.lookup {
                    lookup.rows.extend_from_slice(row);
                }
            }
        }
    }

    /// A frame of the reply to the oldest request.
    fn result(&mut self, frame: &[u8], now: Instant) {
        let (tag, body, request) = (frame[0], &frame[HEADER..], &mut self.sent[0]);
        self.reply.has_begun = true;
        if request.is_stale {
            self.reply.staleness = Staleness::Wrong;
        }
        match (request.kind, request.audience) {
            (Kind::Cleaning, _) => return self.cleaning_result(tag, now),
            (Kind::Close, Audience::Nobody) => return self.learn_if_pgpool(tag),
            _ => {}
        }
        if request.step(&self.reply).is_some() {
            return self.step_result(tag, body);
        }
        if request.is_at_xid(&self.reply) {
            if tag == b'C' && string(body, 0) == b"SELECT 0" {
                self.took_no_xid();
            }
            return;
        }
        match (tag, &mut request.edit) {
            (b'T', Edit::Runs(statement)) if !statement.has_columns(body) => {
                return self.columns_changed(body);
            }
            (b'T', Edit::None)
                if request.parses.is_some() && self.statements.type_lookups.misread(body) =>
            {
                return self.reply.staleness = Staleness::Wrong;
            }
            (b'1' | b'3' | b'T' | b'n', Edit::Runs(_)) => return,
            (b't', Edit::Describes(statement, _)) => statement.parameters = body.into(),
            (b'T' | b'n', Edit::Describes(statement, names)) => {
                statement.columns = body.into();
                let fingerprint = self.statements.described(std::mem::take(statement));
                let (key, naming) = (
                    key_of(fingerprint, *names, self.server),
                    &self.statements.naming,
                );
                if !naming.keeps_unnamed() {
                    naming.validations.agreed(key, now, None);
                }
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

    fn took_no_xid(&mut self) {
        self.reply.took_no_xid = true;
        if self.loan.spares_reads() {
            let request = &mut self.sent[0];
            if !request.sql.calls_function {
                request.then = request.then.map(|_| Ending::CommitRead);
            }
            request.stores_nothing = true;
            self.sequels_store_nothing();
        }
    }

    fn cleaning_result(&mut self, tag: u8, now: Instant) {
        self.reply.statements += usize::from(tag == b'C');
        if self.reply.statements == self.sent[0].sql.statements {
            self.sent.pop_front();
            (self.reply, self.cleaning.sent_as) = Default::default();
            // The server counts as idle only after a Sync.
            if self.sent.is_empty() {
                self.last_reply = Some(now);
                self.probe_soon(now);
            }
        }
    }

    fn step_result(&mut self, tag: u8, body: &[u8]) {
        if self.validation_result(tag, body) {
            self.reply.steps += 1;
            return;
        }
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
            && !matches!(request.step(&self.reply), Some(Step::Question))
        {
            let value = self.reply.answer.get(BEFORE_FIRST_VALUE..);
            let value = String::from_utf8_lossy(value.unwrap_or_default()).into_owned();
            self.effects.tell(match self.loan.borrower {
                Some(_) => Event::Needs(Need::Verdict(value)),
                None => Event::Began(check, Ok(value)),
            });
            self.unread = self.loan.borrower.as_ref().map(|_| Vec::new());
            self.reply.answer.clear();
        }
    }

    fn completed(&mut self, tag: &[u8]) {
        let request = &mut self.sent[0];
        let sql = request.sql;
        self.reply.statements += 1;
        if let Some(lookup) = request.lookup.take() {
            self.statements.type_lookups.add(*lookup);
        }
        if request.stores_nothing {
            return;
        }
        if matches!(tag, b"DEALLOCATE ALL" | b"DISCARD ALL") {
            self.statements_are_gone();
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
        if !(self.sent.front()).is_some_and(|it| has_begun || it.kind == Kind::Probe) {
            return;
        }
        self.conclude_validation(status, now);
        let request = &self.sent[0];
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
        if is_idle && self.sent.is_empty() {
            self.settings.went_idle();
        }
        if request.works() {
            self.loan.answered(&request, is_idle);
        }
        if request.is_own_query() {
            let rows = reply.error.map_or(Ok(reply.answer), Err);
            self.effects.tell(Event::Replied(rows));
        }
        if let (Some(recording), Some(bytes)) = (&mut self.recording, &request.recorded) {
            recording.add(bytes, has_failed, status == b'E');
        }
        if let Some(ending) = request.then {
            self.end_transaction(ending);
            self.sent[0].ends_read = reply.took_no_xid;
        } else if !request.has_sequel && request.audience != Audience::Nobody {
            self.outbox.finish(&request.acknowledgement, status);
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
        if let Some(outcome) = outcome.filter(|it| self.sent[0].reports(*it)) {
            self.report.outcomes = self.report.outcomes.and(outcome);
        }
        true
    }
}
