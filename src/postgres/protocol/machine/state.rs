//! What the machine knows, and the questions that it answers.

use std::collections::VecDeque;

use bytes::BytesMut;
use tokio::time::Instant;

use super::cut::Cut;
use super::validate::SentAhead;
use crate::postgres::protocol::cleaning::Cleaning;
use crate::postgres::protocol::effects::{Effects, TrackedSettings};
use crate::postgres::protocol::event::{Event, WireError};
use crate::postgres::protocol::frames::{HEADER, Reader, is_query, requests};
use crate::postgres::protocol::loan::{Loan, MARKER_TEXT, Marker};
use crate::postgres::protocol::outbox::Outbox;
use crate::postgres::protocol::outcome::{CommitRisk, Outcomes, Report, RequestOutcome};
use crate::postgres::protocol::pooler::Pooler;
use crate::postgres::protocol::recording::Recording;
use crate::postgres::protocol::request::{Audience, CopyIn, Reply, Request};
use crate::postgres::protocol::session_settings::SessionSettings;
use crate::postgres::protocol::statements::Statements;
use crate::postgres::protocol::terms::Ending;
use crate::postgres::queries::commit_table::Writer;

/// The length of a ReadyForQuery, and so of the shortest reply.
pub(super) const READY: usize = HEADER + 1;
/// An idle connection keeps no larger one.
const KEPT_BUFFER: usize = 1024;

#[derive(Default)]
pub(crate) struct Machine {
    /// `None` until the login has ended.
    pub(super) pooler: Option<Pooler>,
    /// `None` until `ask_if_pgpool` has its answer.
    pub(super) is_pgpool: Option<bool>,
    pub(super) refuses_session_state: bool,
    pub(super) loan: Loan,
    /// `Some` if the loan is for an attempt of one of the pool's own calls.
    pub(super) attempt: Option<Attempt>,
    /// The connection's row in the commit table.
    pub(super) writer: Option<Box<Writer>>,
    pub(super) is_registering: bool,
    /// `Some` while a check's answer waits for its verdict, with the bytes that have come behind it.
    pub(super) unread: Option<Vec<u8>>,
    pub(super) cleaning: Cleaning,
    pub(super) settings: SessionSettings,
    /// As the set-up has left them.
    pub(super) own_settings: TrackedSettings,
    pub(super) statements: Statements,
    /// Stands for the server in a validation's key.
    pub(super) server: u64,
    /// The server says whether a transaction has taken an id.
    pub(super) tells_xid: bool,
    /// The number of the last request that may yet prove stale. Until it is answered, nothing may
    /// follow that would keep it from being undone.
    pub(super) last_in_doubt: Option<u64>,
    /// What has been sent ahead of the first request in `waiting`.
    pub(super) sent_ahead: SentAhead,
    /// The driver's requests that may not be sent yet.
    pub(super) waiting: BytesMut,
    /// A COPY has failed early, and the driver keeps back its next requests until it has ended that.
    pub(super) is_driver_copying: bool,
    pub(super) for_server: Vec<u8>,
    /// The requests that have been sent and not answered.
    pub(super) sent: VecDeque<Request>,
    /// How many requests have been sent, and how many of those work.
    pub(super) numbered: u64,
    pub(super) worked: u64,
    pub(super) probe_due: Option<Instant>,
    pub(super) reader: Reader,
    /// To the oldest request.
    pub(super) reply: Reply,
    pub(super) outbox: Outbox,
    /// The transaction status of the last ReadyForQuery, and when that came.
    pub(super) status: u8,
    pub(super) last_reply: Option<Instant>,
    pub(super) block: Block,
    pub(super) is_over: bool,
    pub(super) cut: Option<Box<Cut>>,
    /// The socket takes no more, though it may still have replies.
    pub is_write_closed: bool,
    /// The last notice said that the server is going down.
    pub(super) is_forewarned: bool,
    /// [`Event::Prepared`] is due with the next request.
    pub(super) has_prepared: bool,
    pub(super) signals: Signals,
    pub(super) report: Report,
    pub(super) effects: Effects,
    /// The process id and the secret that a CancelRequest must name.
    pub key: Option<(i32, i32)>,
    pub has_sent_password: bool,
    pub recording: Option<Box<Recording>>,
}

#[derive(Default)]
pub(super) struct Attempt {
    /// Nothing was cached as it began, so a fresh statement would meet any error that it meets.
    is_afresh: bool,
    /// Its transaction has met a stale statement. A savepoint may have hidden that.
    has_met_stale: bool,
}

/// Whether a transaction block is open at this point of the reply.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Block {
    Open,
    #[default]
    MaybeNone,
    /// A proxy has sent an error of its own. It may have lost its server, and with it the
    /// transaction, so no reply proves anything any more.
    Unknowable,
}

/// Our own signals to a backend whose commits wait for a standby.
#[derive(Default)]
pub(super) struct Signals {
    pub(super) on_their_way: usize,
    /// Requests with a lower number may have been hit.
    pub(super) reach: u64,
}

impl Machine {
    pub fn take_for_server(&mut self) -> Vec<u8> {
        match self.for_server.is_empty() {
            true => Vec::new(),
            false => std::mem::take(&mut self.for_server),
        }
    }

    /// Takes back what `take_for_server` gave, once it is sent, so that a call allocates nothing.
    pub fn reuse(&mut self, mut buffer: Vec<u8>) {
        if self.for_server.capacity() == 0 && buffer.capacity() <= KEPT_BUFFER {
            buffer.clear();
            self.for_server = buffer;
        }
    }

    /// Gives `read` up to `most` bytes.
    pub fn take_for_driver(&mut self, most: usize, read: impl FnOnce(&[u8])) {
        self.outbox.take(most, read);
    }

    pub fn has_bytes_for_driver(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Oldest first.
    pub fn next_event(&mut self) -> Option<Event> {
        self.effects.events.pop_front()
    }

    /// Says what the next [`MARKER_TEXT`] from the driver means.
    pub fn announce(&mut self, marker: Marker) {
        self.loan.markers.push_back(marker);
    }

    /// About how many markers are held up, by a COPY or by a long reply.
    pub fn unanswered_markers(&self) -> usize {
        let answered_here = self.sent.back().map_or(0, |last| last.followed_by.len());
        self.loan.markers.len() + answered_here / READY
    }

    /// For the pool's own transaction, at rest. Lets the next `COMMIT` through, or says why not.
    pub fn allow_commit(&mut self) -> Result<(), &'static str> {
        match self.status == b'E' || self.is_over || self.has_met_stale() {
            true => Err("the transaction was rolled back"),
            false => self.loan.allow_commit(),
        }
    }

    /// Call it at rest, so that no work of the loan's is left to send.
    pub fn end_loan(&mut self) {
        self.loan.end();
        (self.attempt, self.reader.gathers_rows) = (None, false);
        self.statements.end_loan();
    }

    pub fn begin_attempt(&mut self, is_afresh: bool) {
        self.report = Report::default();
        let attempt = self.attempt.get_or_insert_default();
        attempt.is_afresh |= is_afresh;
        attempt.has_met_stale = false;
    }

    /// As it would be if the connection ended now.
    pub fn report(&self) -> Report {
        Report {
            outcomes: self.outcomes(),
            ..self.report.clone()
        }
    }

    pub fn outcomes(&self) -> Outcomes {
        (self.outcomes_if_cut()).fold(self.report.outcomes, Outcomes::and)
    }

    /// Whether a reply that is still to come could tell of a commit.
    pub fn may_yet_commit(&self) -> bool {
        !self.is_over && self.is_any_in_doubt()
    }

    /// Whether something that could commit is still to be sent.
    pub fn may_yet_send_commit(&self) -> bool {
        let ends_later = self.due_ending().is_some_and(Ending::stores);
        let is_waiting = self
            .waiting_work()
            .any(|bytes| !is_query(bytes, "ROLLBACK"));
        let is_hidden = self.awaits_copy_data() || self.is_driver_copying;
        self.loan.admits_commits() && (is_waiting || is_hidden || ends_later)
    }

    pub fn commit_risk(&self) -> CommitRisk {
        let working = self.requests().filter(|(request, _)| request.works());
        let mut risks = working.map(|(request, in_block)| request.commit_risk(in_block));
        let running = risks.next().unwrap_or(CommitRisk::Nothing);
        let unsent =
            (self.loan.admits_commits() && self.has_waiting_work()).then_some(CommitRisk::Write);
        // Only the oldest request is running. A COMMIT that is queued behind it has not begun.
        (risks.chain(unsent)).fold(running, |risk, later| {
            risk.max(later.min(CommitRisk::Write))
        })
    }

    /// A cancel or a terminate is about to be sent to a backend whose commits wait for a standby.
    pub fn signal_leaves(&mut self) {
        self.signals.on_their_way += 1;
    }

    /// That signal was not sent after all, or has been delivered and `may_have_hit`.
    pub fn signal_ends(&mut self, may_have_hit: bool) {
        self.signals.on_their_way -= 1;
        if may_have_hit {
            self.signals.reach = self.numbered;
        }
    }

    /// Whether anything but probes is outstanding.
    pub fn is_working(&self) -> bool {
        self.sent.iter().any(Request::works) || self.has_waiting_work() || self.is_driver_copying
    }

    /// Whether anything at all is.
    pub fn is_probing(&self) -> bool {
        !self.sent.is_empty() || self.probe_due.is_some() || self.cleaning.due.is_some()
    }

    pub fn awaits_reply(&self) -> bool {
        !self.sent.is_empty() && !self.awaits_copy_data()
    }

    pub fn awaits_copy_data(&self) -> bool {
        (self.sent.front()).is_some_and(|request| request.copy == CopyIn::Open)
    }

    pub fn is_copying_in(&self) -> bool {
        self.is_driver_copying
            || (self.sent.front()).is_some_and(|request| request.copy != CopyIn::NotBegun)
    }

    /// Whether the reply under way has brought rows, or COPY data.
    pub fn has_rows(&self) -> bool {
        self.reply.has_rows
    }

    /// Whether a statement has yet to get the first byte of its reply.
    pub fn has_unanswered_statement(&self) -> bool {
        let mut later = self.sent.iter().skip(self.reply.has_begun.into());
        later.any(|request| request.works() && request.audience == Audience::Driver)
            || self.has_waiting_work()
            || self.loan.is_commit_due
    }

    /// It grows with each request that could change the session.
    pub fn work_count(&self) -> u64 {
        self.worked
    }

    /// As of the last reply.
    pub fn is_in_transaction(&self) -> bool {
        matches!(self.status, b'T' | b'E')
    }

    /// The same after all that the driver has written, if that succeeds.
    pub fn will_be_in_transaction(&self) -> bool {
        if let Some(cut) = &self.cut {
            return cut.is_in_transaction;
        }
        let rolls_back =
            (self.waiting_work().last()).is_some_and(|last| is_query(last, "ROLLBACK"));
        if rolls_back || self.due_ending().is_some() {
            return false;
        }
        let last_word = (self.sent.iter().rev()).find_map(Request::leaves_transaction_open);
        last_word.unwrap_or(self.is_in_transaction())
    }

    /// The driver gets an error ahead of the status, which a failed batch may or may not have changed.
    pub fn awaits_status(&self) -> bool {
        let controls = |it: &Request| it.sql.begins || it.sql.may_end_transaction();
        !self.is_over && self.reply.failure.is_some() && self.sent.front().is_some_and(controls)
    }

    /// Notes an error that the connection survives.
    pub(super) fn failed(&mut self, error: WireError) {
        // These only follow from an earlier error, in the transaction or in the pool's `BEGIN`.
        match error.server_error().map(|it| it.code().code()) {
            Some("25P02") => {}
            Some("25P01") if self.loan.has_terms() => {}
            _ if self.has_met_stale() => {}
            _ => self.report.error = Some(error.clone()),
        }
        if let (Some(attempt), WireError::Error { error, rebinding }) = (&mut self.attempt, &error)
        {
            attempt.has_met_stale |=
                !attempt.is_afresh && self.loan.is_transaction() && error.is_stale(*rebinding);
        }
        self.effects.tell(Event::Failed(error));
    }

    /// The pool's end of a lone request's transaction, while it waits for that request's reply.
    fn due_ending(&self) -> Option<Ending> {
        self.sent.back().and_then(|last| last.then)
    }

    fn has_met_stale(&self) -> bool {
        self.attempt.as_ref().is_some_and(|it| it.has_met_stale)
    }

    pub(super) fn is_any_in_doubt(&self) -> bool {
        (self.outcomes_if_cut()).any(|outcome| outcome == RequestOutcome::Unknown)
    }

    /// Each request, and whether it is sure to run inside a transaction block. A `BEGIN` ahead of
    /// it does not make that sure, since it may fail.
    fn requests(&self) -> impl Iterator<Item = (&Request, bool)> {
        (self.sent.iter()).scan(self.block == Block::Open, |in_block, request| {
            let before = *in_block;
            *in_block &= request.leaves_transaction_open() != Some(false);
            Some((request, before))
        })
    }

    fn outcomes_if_cut(&self) -> impl Iterator<Item = RequestOutcome> {
        let is_committed = self.cut.as_ref().and_then(|cut| cut.is_committed);
        (self.requests().enumerate()).filter_map(move |(place, (request, in_block))| {
            match (place, is_committed) {
                _ if request.audience == Audience::Nobody => None,
                (0, _) if request.is_marked() && self.reply.has_committed => None,
                (_, Some(true)) if request.is_marked() => {
                    Some(RequestOutcome::Committed).filter(|it| request.reports(*it))
                }
                (_, Some(false)) if request.is_marked() => Some(RequestOutcome::RolledBack),
                (0, _) => request.outcome_if_cut(&self.reply, in_block),
                _ => request.outcome_if_cut(&Reply::default(), in_block),
            }
        })
    }

    fn has_waiting_work(&self) -> bool {
        self.waiting_work().next().is_some()
    }

    fn waiting_work(&self) -> impl Iterator<Item = &[u8]> {
        let works =
            |bytes: &&[u8]| !matches!(bytes[0], b'C' | b'S') && !is_query(bytes, MARKER_TEXT);
        requests(&self.waiting).filter(works)
    }
}
