//! Finding out whether a prepared statement still means what a fresh one would.
//!
//! When another process retypes a column, the server goes on with the old parameter types, and
//! raises no error. So now and then a run has its statement described again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use tokio::time::Instant;

use super::state::Machine;
use crate::postgres::protocol::borrower::Borrower;
use crate::postgres::protocol::description::{Description, hash};
use crate::postgres::protocol::event::Event;
use crate::postgres::protocol::frames::{SYNC, frames, put_frame, put_statement, query, requests};
use crate::postgres::protocol::request::{
    Audience, Edit, Failure, Gate, Kind, Request, Staleness, Validation,
};
use crate::postgres::protocol::server_error::{ran_stale, stale};
use crate::postgres::protocol::sql::{Control, Sql};
use crate::postgres::protocol::statements::Position;
use crate::postgres::protocol::terms::{Step, put_set_config};
use crate::postgres::protocol::type_lookups::Lookup;
use crate::postgres::protocol::validations::{Validations, key_of};
use crate::postgres::queries::COMPARE_TYPES;

/// A statement runs on trust for this long after a server has agreed with its description.
const TRUSTED_FOR: Duration = Duration::from_millis(10);
/// After this long, a run that could not be undone waits for the new description.
const RISKED_FOR: Duration = Duration::from_secs(1);

/// What a run needs, when its statement is due to be validated.
pub(super) struct Due {
    pub(super) validation: Validation,
    lookups: Vec<Arc<Lookup>>,
}

/// How much of a run's validation has gone in requests of its own.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum SentAhead {
    #[default]
    Nothing,
    Lookups,
    All,
}

impl Machine {
    pub(super) fn validations(&self) -> &Validations {
        &self.statements.naming.validations
    }

    pub(super) fn position(&self) -> Position {
        Position {
            number: self.numbered,
            answered: self.sent.front().map_or(self.numbered, |it| it.number),
            settings: self.settings.current.with(self.loan.settings_key()),
        }
    }

    pub(super) fn validation_due(&mut self, bytes: &[u8], now: Instant) -> Option<Due> {
        let (at, sent_ahead) = (self.position(), std::mem::take(&mut self.sent_ahead));
        if let Some((b'P', body @ [0, ..])) = frames(bytes).next() {
            return self.fields_due(body, sent_ahead, now);
        }
        let has_waited = sent_ahead == SentAhead::All;
        let statement = self.statements.bound_by(bytes)?;
        let (description, sql) = (statement.description.as_ref()?, statement.sql);
        let lookups = statement.lookups.as_deref().unwrap_or_default();
        // The server itself refuses a plan of its own whose columns have changed.
        let may_go_stale = description.has_inferred_types()
            || !lookups.is_empty()
            || !description.columns.is_empty() && !statement.has_plan(at);
        // If that validation fails, so does the transaction.
        let is_covered = (statement.validated_by)
            .is_some_and(|(number, names)| number >= at.answered && names == at.settings.names);
        let key = key_of(statement.fingerprint, at.settings.names, self.server);
        if !may_go_stale || sql.reads_catalog || is_covered {
            return None;
        }
        let latest = self.validations().latest(key);
        let age = latest.map_or(Duration::MAX, |it| now - it.at);
        if age < TRUSTED_FOR && !has_waited {
            return None;
        }
        let (is_in_transaction, is_undoable) = (self.runs_in_transaction(), self.is_undoable());
        let asks_for_xid = self.asks_for_xid(sql);
        // A query that has waited is still asked, so that the next need not wait.
        if has_waited && !asks_for_xid {
            return None;
        }
        let statement = self.statements.bound_by(bytes)?;
        let lookups = statement.lookups.iter().flatten();
        let lookups: Vec<_> = lookups
            .filter(|it| sent_ahead != SentAhead::Lookups && (it.is_of_fields || !it.is_outdated()))
            .cloned()
            .collect();
        // pgpool-II sends them to its primary, and can hang on a request that needs a standby too.
        let is_partial = self.is_pgpool == Some(true) && !lookups.is_empty();
        statement.validated_by =
            (is_in_transaction && !is_partial).then_some((at.number, at.settings.names));
        let is_safe = is_undoable || asks_for_xid && latest.is_some_and(|it| it.only_reads);
        // A procedure may be refused its COMMIT behind another statement.
        let must_be_alone = sql.commits_midway && !lookups.is_empty();
        let goes_first =
            is_partial || !is_safe && !has_waited && (age >= RISKED_FOR || must_be_alone);
        let validation = Validation {
            key,
            sent_at: now,
            description: statement.description.clone()?,
            goes_first,
            is_partial,
            asks_for_xid: asks_for_xid && !goes_first,
        };
        Some(Due {
            validation,
            lookups,
        })
    }

    /// An unnamed statement is fresh, but the driver reads its rows by the composite types that it
    /// has met. Only the reply tells which of those matter.
    fn fields_due(&self, parse: &[u8], sent_ahead: SentAhead, now: Instant) -> Option<Due> {
        let mut lookups = self.statements.type_lookups.of_fields();
        let key = (lookups.iter()).fold(self.server, |all, it| hash((all, &it.values, &it.rows)));
        let is_trusted =
            || (self.validations().latest(key)).is_some_and(|it| now - it.at < TRUSTED_FOR);
        if lookups.is_empty() || is_trusted() {
            return None;
        }
        let description = Description::of_parse(parse);
        // Others may have to come first in their transaction.
        let sql = Some(Sql::read(&description.text)).filter(|sql| sql.is_planned)?;
        lookups.retain(|_| sent_ahead == SentAhead::Nothing);
        let is_partial = self.is_pgpool == Some(true) && !lookups.is_empty();
        let validation = Validation {
            key,
            sent_at: now,
            description: Arc::new(description),
            goes_first: is_partial,
            is_partial,
            asks_for_xid: self.asks_for_xid(sql),
        };
        Some(Due {
            validation,
            lookups,
        })
    }

    /// These four are about the driver's next request.
    fn runs_in_transaction(&self) -> bool {
        self.loan.is_transaction() || self.loan.is_in_transaction() || self.will_be_in_transaction()
    }

    fn is_undoable(&self) -> bool {
        self.runs_in_transaction() || self.loan.is_read_only() || self.loan.is_marked()
    }

    fn asks_for_xid(&self, sql: Sql) -> bool {
        !self.is_undoable() && self.can_ask_for_xid(sql)
    }

    pub(super) fn can_ask_for_xid(&self, sql: Sql) -> bool {
        self.tells_xid && sql.looks_like_read && !sql.needs_write && !self.runs_in_transaction()
    }

    /// In front of `request`.
    pub(super) fn put_validation(&mut self, due: Due, request: &mut Request) {
        let (at, out) = (self.position(), &mut self.for_server);
        let (description, naming) = (&due.validation.description, &self.statements.naming);
        let describes = !due.validation.is_partial && !description.is_unnamed();
        if describes {
            naming.put_parse(b"", description, &description.declared, at.settings, out);
            put_frame(out, b'D', &[b"S\0"]);
            request.prefix.push(Step::Describe);
        }
        if describes && naming.needs_comparison(description) {
            for (n, (name, value)) in description.comparison().iter().enumerate() {
                put_set_config(name, value, n > 0, out);
                request.prefix.push(Step::Other);
            }
            put_statement(COMPARE_TYPES, out);
            request.prefix.push(Step::Compare);
        }
        request.text_hash = description.text_hash;
        for lookup in due.lookups {
            self.statements.put_lookup(&lookup, at, out);
            request.prefix.push(Step::Lookup(lookup));
        }
        request.validation = Some(Box::new(due.validation));
    }

    /// In a request of its own. The driver's waits, and fails if this does.
    pub(super) fn validate_first(&mut self, due: Due) {
        self.put_cleaning();
        self.sent_ahead = match due.validation.is_partial {
            true => SentAhead::Lookups,
            false => SentAhead::All,
        };
        let is_enclosed = self.loan.has_terms() && !due.validation.is_partial;
        let part = |kind| Request {
            kind,
            audience: Audience::ErrorsOnly,
            has_sequel: true,
            stores_nothing: true,
            ..Request::default()
        };
        let mut request = part(Kind::Prepare);
        // A look-up takes the snapshot of a borrower's transaction, so the terms must go first.
        if is_enclosed
            || self
                .loan
                .borrower
                .as_mut()
                .is_some_and(Borrower::takes_terms)
        {
            (request.prefix, request.check) =
                self.loan.put_prefix(Sql::default(), &mut self.for_server);
        }
        request.is_enclosed = is_enclosed;
        self.put_validation(due, &mut request);
        self.for_server.extend_from_slice(SYNC);
        if is_enclosed {
            self.push(std::mem::replace(&mut request, part(Kind::Query)));
            request.sql = Sql::of_control(Control::Rollback);
            self.for_server.extend(query("ROLLBACK"));
        }
        request.gate = Gate::Shut;
        self.push(request);
    }

    /// Takes a frame of the reply to a validation's step. True once that step is complete.
    pub(super) fn validation_result(&mut self, tag: u8, body: &[u8]) -> bool {
        let request = &self.sent[0];
        let (Some(validation), Some(step)) = (&request.validation, request.step(&self.reply))
        else {
            return false;
        };
        let expected = &validation.description;
        let found = match (step, tag) {
            (Step::Describe, b't') if self.statements.naming.needs_comparison(expected) => {
                Staleness::Fresh
            }
            (Step::Describe, b't') if !expected.has_parameters(body) => Staleness::Wrong,
            // A run finds its columns for itself, and may have a use for the new ones.
            (Step::Describe, b'T' | b'n')
                if validation.goes_first && !expected.has_columns(body) =>
            {
                Staleness::Wrong
            }
            (Step::Lookup(lookup), b'C') if lookup.rows != self.reply.answer => {
                // A run that can hold its rows back is to find the change for itself.
                if !(validation.goes_first && self.statements.held_rows.is_some()) {
                    self.statements.type_lookups.changed(lookup);
                }
                match lookup.is_of_fields && !expected.is_unnamed() {
                    true => Staleness::Wrong,
                    false => Staleness::Outdated,
                }
            }
            _ => Staleness::Fresh,
        };
        self.reply.staleness = self.reply.staleness.max(found);
        let is_complete = matches!(
            (step, tag),
            (Step::Describe, b'T' | b'n') | (Step::Lookup(_), b'C')
        );
        if is_complete {
            self.reply.answer.clear();
        }
        is_complete
    }

    /// The driver would decode the rows of the reply under way as something else.
    pub(super) fn columns_changed(&mut self, columns: &[u8]) {
        // The server's statement has the new columns, so it would not refuse the next run.
        if let Edit::Runs(statement) = &self.sent[0].edit {
            self.statements.forget_plan(&statement.name);
        }
        if self.reply.staleness == Staleness::Wrong || !self.hold_rows(columns) {
            self.reply.staleness = Staleness::Wrong;
        }
    }

    /// False unless the caller will ask for them, and have the driver look their types up anew.
    pub(super) fn hold_rows(&mut self, columns: &[u8]) -> bool {
        let Some(held) = &mut self.statements.held_rows else {
            return false;
        };
        held.columns = columns.into();
        (self.sent[0].edit, self.reply.staleness) = (Edit::Holds, Staleness::Outdated);
        true
    }

    /// Acts on what the reply to the oldest request has shown, as that ends with `status`.
    pub(super) fn conclude_validation(&mut self, status: u8, now: Instant) {
        let (request, reply) = (&self.sent[0], &self.reply);
        match (reply.staleness, &request.validation) {
            (Staleness::Wrong, _) if reply.failure.is_none() => self.fail_as_stale(status, now),
            (Staleness::Wrong | Staleness::Outdated, _) => self.effects.tell(Event::Stale),
            (Staleness::Fresh, Some(it))
                if reply.is_bound || it.goes_first && !it.is_partial && reply.failure.is_none() =>
            {
                let only_reads =
                    (it.asks_for_xid && reply.failure.is_none()).then_some(reply.took_no_xid);
                self.validations().agreed(it.key, it.sent_at, only_reads);
            }
            (Staleness::Fresh, _) => {}
        }
    }

    fn fail_as_stale(&mut self, status: u8, now: Instant) {
        let request = &self.sent[0];
        let is_partial = request.validation.as_ref().is_some_and(|it| it.is_partial);
        let is_pending = status == b'T' && (!request.has_sequel || is_partial);
        let is_undone = is_pending
            || request.is_rolled_back
            || request.then.is_some()
            || self.reply.took_no_xid
            || request.validation.as_ref().is_some_and(|it| it.goes_first);
        let (error, text) = (
            if is_undone { stale() } else { ran_stale() },
            request.text_hash,
        );
        self.statements.naming.revise(text, false, now);
        self.outbox.fail(&error);
        if is_undone {
            self.request_failed(Failure::Undone, true);
        }
        self.failed_with(&error);
        if is_pending {
            // Its later runs have relied on this validation.
            let later = self.sent.iter_mut().filter(|it| it.text_hash == text);
            later.for_each(|it| it.is_stale = it.binds && it.parses.is_none());
            self.fail_transaction();
        }
    }

    /// A validation that went first has failed, and its error is the reply to the driver's request.
    pub(super) fn drop_validated_request(&mut self) {
        let length = requests(&self.waiting).next().map_or(0, <[u8]>::len);
        self.waiting.advance(length);
        self.sent_ahead = SentAhead::Nothing;
        self.loan.refused();
        if let Some(last) = self.sent.back_mut() {
            last.has_sequel = false;
        }
    }
}
