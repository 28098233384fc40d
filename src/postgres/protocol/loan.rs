//! The terms that are in force, and what they make of each of the driver's requests.

use std::collections::VecDeque;

use super::admission::{Admission, PASS, Refusal};
use super::borrower::{Borrower, Progress};
use super::request::{Kind, Request};
use super::session_settings::SettingsKey;
use super::sql::{Control, Sql};
use super::terms::{Check, Ending, Step, Terms};

/// Requests wait in the driver's channel, where the machine cannot see them. So whatever must hold
/// from a certain request on is announced by this query, which never reaches the server.
pub(crate) const MARKER_TEXT: &str = "/* mendpool: marker */";

const ENDS_TRANSACTION: &str = "mendpool refuses SQL that begins or ends a transaction, since the \
    pool does that for this call. To undo a part of the work, use a savepoint";
const NEEDS_WRITE: &str = "mendpool refuses NOTIFY and READ WRITE in a read-only scope";
const WEAKENS: &str = "mendpool refuses an isolation level below the scope's";
const HAS_ENDED: &str = "the transaction has already ended";

/// What a marker announces.
pub(crate) enum Marker {
    Terms(Terms, Span, Option<Check>),
    /// Its reply tells that all before it has been answered.
    Nothing,
    /// Until `Leave`, requests come from the closure of the next savepoint inwards.
    Enter,
    Leave,
    SavepointBegins,
    SavepointEnds,
    /// The same, and the next request undoes it.
    SavepointIsUndone,
    /// The pool's `COMMIT` waits for the replies so far.
    CommitIsDue,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Span {
    /// Each request gets a transaction of its own.
    Request,
    /// The pool's own `BEGIN` is next, and only the pool may commit.
    Transaction,
    /// A borrower begins and ends its own transactions, and any other request gets one.
    Loan { may_repeat: bool },
}

#[derive(Default)]
pub(super) struct Loan {
    pub(super) markers: VecDeque<Marker>,
    terms: Option<(Terms, Option<Check>)>,
    /// Commits are marked, and settled if their reply is lost.
    pub(super) is_exactly_once: bool,
    pub(super) borrower: Option<Borrower>,
    /// This and the rest are for the pool's own calls.
    stage: Stage,
    /// The transaction can no longer write a mark.
    has_turned_read_only: bool,
    /// How many savepoints' closures the requests come from.
    depth: usize,
    /// For each open savepoint, whether a statement from outside its closure has run in it.
    savepoints: Vec<bool>,
    has_undone_other_work: bool,
    is_undo_next: bool,
    pub(super) is_commit_due: bool,
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    EachRequest,
    AwaitingBegin,
    /// `BEGIN` has been answered here, and goes out with the first request.
    Deferred,
    Open,
    /// The next `COMMIT` is the pool's.
    Committing {
        has_begun: bool,
    },
    Ended,
}

impl Loan {
    /// The queries of some markers may still be waiting, and must not take those of the next loan.
    pub(super) fn end(&mut self) {
        let unpassed = std::mem::take(self).markers.into_iter();
        self.markers = unpassed.map(|_| Marker::Nothing).collect();
    }

    pub(super) fn set_terms(&mut self, terms: Terms, span: Span, check: Option<Check>) {
        (self.stage, self.borrower) = match span {
            Span::Request => (Stage::EachRequest, None),
            Span::Transaction => (Stage::AwaitingBegin, None),
            Span::Loan { may_repeat } => (Stage::EachRequest, Some(Borrower::new(may_repeat))),
        };
        let encloses =
            span == Span::Transaction || self.is_exactly_once || terms.need_transaction();
        self.terms = encloses.then_some((terms, check));
    }

    pub(super) fn has_terms(&self) -> bool {
        self.terms.is_some()
    }

    pub(super) fn settings_key(&self) -> SettingsKey {
        (self.terms.as_ref()).map_or_else(Default::default, |(terms, _)| terms.settings.key)
    }

    pub(super) fn sets(&self, name: &str) -> bool {
        (self.terms.as_ref()).is_some_and(|(terms, _)| terms.settings.get(name).is_some())
    }

    pub(super) fn is_read_only(&self) -> bool {
        (self.terms.as_ref()).is_some_and(|(terms, _)| terms.read_only)
    }

    pub(super) fn is_marked(&self) -> bool {
        self.is_exactly_once && self.has_terms() && !self.is_read_only()
    }

    /// Whether it matters that a lone query has stored nothing.
    pub(super) fn spares_reads(&self) -> bool {
        (self.borrower.as_ref()).is_some_and(|it| it.may_repeat || self.is_exactly_once)
            && !self.is_read_only()
    }

    /// Whether the driver has begun one, and not ended it.
    pub(super) fn is_in_transaction(&self) -> bool {
        match &self.borrower {
            Some(borrower) => borrower.is_in_transaction(),
            None => matches!(self.stage, Stage::Deferred | Stage::Open),
        }
    }

    /// Whether it is for one of the pool's own transactions.
    pub(super) fn is_transaction(&self) -> bool {
        self.stage != Stage::EachRequest
    }

    /// Whether a request that is still to be admitted could commit.
    pub(super) fn admits_commits(&self) -> bool {
        matches!(self.stage, Stage::EachRequest | Stage::Committing { .. })
    }

    /// False if no marker was announced, so that the query is the app's own.
    pub(super) fn pass_marker(&mut self) -> bool {
        match self.markers.pop_front() {
            None => return false,
            Some(Marker::Terms(terms, span, check)) => self.set_terms(terms, span, check),
            Some(Marker::Nothing) => {}
            Some(Marker::Enter) => self.depth += 1,
            Some(Marker::Leave) => self.depth -= 1,
            Some(Marker::SavepointBegins) => self.savepoints.push(false),
            Some(Marker::SavepointEnds) => _ = self.savepoints.pop(),
            Some(Marker::SavepointIsUndone) => {
                self.has_undone_other_work |= self.savepoints.pop() == Some(true);
                self.is_undo_next = true;
            }
            Some(Marker::CommitIsDue) => self.is_commit_due = true,
        }
        true
    }

    /// `has_standard_strings` says that a backslash escapes nothing, unless the terms change that.
    pub(super) fn admit(
        &mut self,
        request: &Request,
        has_standard_strings: bool,
        progress: Progress,
    ) -> Admission {
        let (is_marked, is_in_transaction) = (self.is_marked(), self.is_in_transaction());
        let Some((terms, _)) = self.terms.as_ref().filter(|_| request.works()) else {
            return PASS;
        };
        let (sql, ending) = (request.sql, terms.ending());
        let is_standard =
            has_standard_strings && terms.settings.get("standard_conforming_strings").is_none();
        let controls =
            (sql.begins || sql.may_end_transaction()) && !(sql.is_ambiguous && is_standard);
        let refuse = |code, message| Admission::Refuse(Refusal { code, message });
        // In the pool's own calls, such SQL is refused below for a plainer reason.
        if self.borrower.is_some() || !controls {
            if terms.read_only && sql.needs_write {
                return refuse("0A000", NEEDS_WRITE);
            }
            // The terms follow a first `BEGIN`, and raise its level.
            if terms.is_weakened_by(sql) && (!sql.begins || is_in_transaction) {
                return refuse("0A000", WEAKENS);
            }
        }
        if let Some(borrower) = &mut self.borrower {
            return borrower.admit(request, controls, terms, is_marked, progress);
        }
        let lone = (request.kind == Kind::Query).then_some(sql.control);
        let may_store = request.executes() && !request.stores_nothing;
        let (admission, next) = match (&mut self.stage, lone) {
            (Stage::AwaitingBegin, Some(Control::Begin)) => (Admission::Answer, Stage::Deferred),
            // The driver rolls back a transaction that is dropped.
            (Stage::Deferred | Stage::Ended, Some(Control::Rollback)) => {
                (Admission::Answer, Stage::Ended)
            }
            (Stage::Open, Some(Control::Rollback)) => (PASS, Stage::Ended),
            (Stage::Committing { has_begun }, Some(Control::Commit)) => {
                let ending = match is_marked && !self.has_turned_read_only {
                    true => Ending::MarkAndCommit,
                    false => ending,
                };
                let begins = !*has_begun;
                (Admission::End { begins, ending }, Stage::Ended)
            }
            (Stage::Ended | Stage::AwaitingBegin | Stage::Committing { .. }, _) => {
                return refuse("25P02", HAS_ENDED);
            }
            _ if controls => return refuse("0A000", ENDS_TRANSACTION),
            (Stage::EachRequest, _) => {
                let then = Some(if may_store { ending } else { Ending::Rollback });
                (Admission::Send { begins: true, then }, Stage::EachRequest)
            }
            (Stage::Deferred, _) => (
                Admission::Send {
                    begins: true,
                    then: None,
                },
                Stage::Open,
            ),
            (Stage::Open, _) => (PASS, Stage::Open),
        };
        self.stage = next;
        if !std::mem::take(&mut self.is_undo_next) && may_store {
            // In a savepoint that lasts only as long as the savepoint does.
            self.has_turned_read_only |= sql.turns_read_only && self.savepoints.is_empty();
            (self.savepoints.iter_mut().skip(self.depth)).for_each(|is_shared| *is_shared = true);
        }
        admission
    }

    /// Returns its steps, and its `Check::id`.
    pub(super) fn put_prefix(&self, sql: Sql, out: &mut Vec<u8>) -> (Vec<Step>, Option<u64>) {
        let Some((terms, check)) = &self.terms else {
            return Default::default();
        };
        let begun = self.borrower.as_ref().and_then(Borrower::begun_by);
        let mut steps = terms.put_prefix(begun, *check, sql, out);
        if self.borrower.is_none() {
            steps.extend(terms.ending().put_savepoint(out));
        }
        (steps, check.map(|it| it.id))
    }

    /// A refusal fails the transaction, like any error.
    pub(super) fn refused(&mut self) {
        if self.stage == Stage::Deferred {
            self.stage = Stage::Ended;
        }
    }

    /// For the reply to a request that works.
    pub(super) fn answered(&mut self, request: &Request, is_idle: bool) {
        if let Some(borrower) = &mut self.borrower {
            borrower.answered(request.executes() && request.sql.begins, is_idle);
        }
        // Whatever came next would run without the terms.
        if is_idle && self.stage == Stage::Open {
            self.stage = Stage::Ended;
        }
    }

    /// Lets the next `COMMIT` through, or says why the transaction must not commit.
    pub(super) fn allow_commit(&mut self) -> Result<(), &'static str> {
        let has_begun = match self.stage {
            _ if self.has_undone_other_work => {
                return Err(
                    "the transaction was rolled back, because a savepoint had undone a \
                    statement that ran beside its closure",
                );
            }
            Stage::Deferred => false,
            Stage::Open => true,
            _ => return Err("the transaction was rolled back before its work had ended"),
        };
        self.stage = Stage::Committing { has_begun };
        Ok(())
    }
}
