//! What the machine is told about its session, and what it keeps of that from loan to loan.

use std::sync::Arc;

use tokio::time::Instant;

use super::send::WAIT_FOR_REQUEST;
use super::state::{Block, Machine};
use crate::postgres::protocol::description::{hash, stable_hash};
use crate::postgres::protocol::frames::{SYNC, put_close, put_parse};
use crate::postgres::protocol::held_rows::HeldRows;
use crate::postgres::protocol::naming::Keeper;
use crate::postgres::protocol::pooler::Pooler;
use crate::postgres::protocol::request::{Audience, Kind, Request};
use crate::postgres::protocol::session_settings::SessionSettings;
use crate::postgres::protocol::sql::Sets;
use crate::postgres::protocol::validations::Validations;

/// What the login has found out about the other end.
pub(crate) struct Peer<'a> {
    pub pooler: Pooler,
    pub keeper: Keeper,
    pub is_writable: bool,
    /// The host, and the start time and the address of its server.
    pub server: (usize, Option<(i64, &'a str)>),
    pub tells_xid: bool,
    /// How often the app has reset the pool.
    pub era: u64,
}

impl Machine {
    pub fn new(validations: Arc<Validations>) -> Self {
        let mut machine = Self::default();
        machine.statements.naming.validations = validations;
        machine
    }

    /// Ends the login. A proxy may have refused one of its questions, which says nothing of later replies.
    pub fn logged_in(&mut self, peer: &Peer<'_>) {
        (self.pooler, self.block) = (Some(peer.pooler), Block::MaybeNone);
        (self.server, self.tells_xid) = (hash(peer.server), peer.tells_xid);
        self.cleaning.is_on_primary = peer.is_writable;
        self.statements.naming.keeper = peer.keeper;
        self.statements.naming.era = if peer.era == 0 { 0 } else { hash(peer.era) };
    }

    /// pgpool-II can look like a server, but answers the Close of an unknown statement by itself, and
    /// so ahead of the Parse. Nobody waits for the reply, and no server logs an error.
    pub fn ask_if_pgpool(&mut self) {
        put_parse(b"", [b"", b""], &[0, 0], &mut self.for_server);
        put_close(b"mendpool", &mut self.for_server);
        self.for_server.extend_from_slice(SYNC);
        self.push_own(Kind::Close);
    }

    /// From a tag of that reply.
    pub(super) fn learn_if_pgpool(&mut self, tag: u8) {
        // It can hang on a request whose statements go to different nodes.
        self.tells_xid &= !*self.is_pgpool.get_or_insert(tag == b'3');
    }

    /// The settings of the moment become the connection's own.
    pub fn adopt_settings(&mut self) {
        self.own_settings.clone_from(&self.effects.tracked_settings);
        let mut tracked = self.effects.tracked_settings.clone();
        tracked.remove("application_name");
        self.statements.naming.own_settings = stable_hash(tracked);
        self.statements.forget_plans();
        self.settings_are_restored();
    }

    /// They are, or will be before the next request.
    pub fn settings_are_restored(&mut self) {
        self.settings = SessionSettings::default();
    }

    /// What has been recorded so far is replayed after each cleaning. The error says why it cannot be.
    pub fn keep_recorded(&mut self) -> Result<(), &'static str> {
        if let Some(recording) = &mut self.recording {
            let (more, replay) = (recording.take()?, &mut self.cleaning.replay);
            replay.statements.extend(more.statements);
            replay.is_risky |= more.is_risky;
        }
        Ok(())
    }

    /// Has the session cleaned in front of the next request. Call it only at rest with no transaction
    /// open, since the cleaning commits.
    pub fn clean_soon(&mut self, now: Instant) {
        (self.cleaning.due, self.probe_due) = (Some(now + WAIT_FOR_REQUEST), None);
    }

    /// The same as requests for `send_own`.
    pub fn cleaning_requests(&self) -> Vec<u8> {
        self.cleaning.requests(self.is_pgpool != Some(false))
    }

    /// pgpool-II loses track of a prefix that ends a transaction. And the prefix leaves the session's
    /// user alone, since the server reports any change of that.
    pub fn can_clean_soon(&self) -> bool {
        self.is_pgpool == Some(false)
            && !self.effects.has_changed_user
            && !self.cleaning.replay.is_risky
    }

    /// If one is due.
    pub(super) fn put_cleaning(&mut self) {
        if self.cleaning.due.take().is_some() {
            let mut request = Request {
                kind: Kind::Cleaning,
                audience: Audience::Nobody,
                stores_nothing: true,
                ..Request::default()
            };
            request.sql.statements = self.cleaning.put(&mut self.for_server);
            self.cleaning.sent_as = Some(self.numbered);
            self.push(request);
        }
    }

    /// Those that a pooler tracks and that are no longer the connection's own, with their own values.
    pub fn changed_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self
            .own_settings
            .iter()
            .map(|(name, value)| (*name, value.as_str()));
        own.filter(|(name, value)| {
            self.effects
                .tracked_settings
                .get(name)
                .is_none_or(|now| now != value)
        })
    }

    /// The server reports a few settings, and so even what a function makes of those.
    pub(super) fn parameter(&mut self, name: &[u8], value: &[u8]) {
        let is_cleaning = (self.sent.front()).is_some_and(|it| it.audience == Audience::Nobody);
        self.effects.parameter(name, value, is_cleaning);
        let is_foreign = |(it, _): (&str, _)| it.as_bytes() == name && !self.loan.sets(it);
        if self.changed_settings().any(is_foreign) {
            self.settings.changed(Sets::of_setting(name));
        }
    }

    /// SQL that would leave state on a backend that other clients share now fails, and is not sent.
    pub fn refuse_session_state(&mut self) {
        self.refuses_session_state = true;
    }

    /// The loan is for one statement, whose caller will fetch rows that no longer fit it.
    pub fn hold_changed_rows(&mut self) {
        self.statements.held_rows = Some(HeldRows::default());
    }

    pub fn holds_rows(&self) -> bool {
        self.statements.holds_rows()
    }

    /// A pooler's statement for this text may be stale.
    pub fn revise(&mut self, text: &str, now: Instant) {
        self.statements
            .naming
            .revise(hash(text.as_bytes()), false, now);
    }

    /// The driver has been made to forget its custom types.
    pub fn forget_types(&mut self) {
        self.statements.type_lookups.clear();
    }

    /// The same in the middle of a loan, when statements that have yet to run still rest on them.
    pub fn types_are_asked_again(&mut self) {
        self.statements.type_lookups.mislead_driver = false;
    }

    /// What the driver knows of custom types is no longer validated.
    #[cfg(feature = "diesel")]
    pub fn ignore_types(&mut self) {
        self.statements.type_lookups.is_off = true;
        self.forget_types();
    }

    /// How many statements the driver has prepared and not closed, and the bytes of SQL in those
    /// that it has prepared since `tare_statements`.
    pub fn statements(&self) -> (usize, usize) {
        (self.statements.count(), self.statements.weight())
    }

    pub fn unused_statements(&mut self) -> Vec<String> {
        self.statements.unused()
    }

    pub fn tare_statements(&mut self) {
        self.statements.tare();
    }
}
