//! One request, what has arrived of its reply, and the fate that follows from the two.

use super::fate::{CommitRisk, RequestOutcome};
use super::server_error::{SESSION_STATE_REFUSED, ServerError};
use super::sql::{Control, Sql};
use super::statements::Name;

/// The client's frames up to a Sync or a Query. The server answers with one ReadyForQuery.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Request {
    pub(super) number: u64,
    /// More than Close and Sync, which change nothing and never take long.
    pub(super) works: bool,
    /// The statement that it prepares. The unnamed one has an empty name.
    pub(super) parses: Option<Name>,
    pub(super) binds: bool,
    pub(super) executes: bool,
    pub(super) ends_copy: bool,
    pub(super) sql: Sql,
    /// It was given its fate without waiting for the reply.
    pub(super) has_fate: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Reply {
    pub(super) begun: bool,
    pub(super) parsed: bool,
    pub(super) bound: bool,
    pub(super) has_rows: bool,
    /// Its last statement so far ended a transaction, and has had its fate.
    pub(super) ended_transaction: bool,
    pub(super) error: Option<Proof>,
}

/// What an error in a reply proves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Proof {
    Undone,
    /// The statement may have committed a part, or the server cannot tell.
    InDoubt,
    /// A proxy made it up. The server may have done anything that the request asks.
    Hearsay,
}

/// `in_block` says throughout that a transaction block is sure to be open.
impl Request {
    pub(super) fn failure(&self, error: &ServerError, reply: Reply, in_block: bool) -> Proof {
        let was_sent = error.routine() != SESSION_STATE_REFUSED;
        let was_running = was_sent && self.executes && (reply.bound || !self.binds);
        let midway = was_running && self.sql.commits_midway && !in_block;
        match error.is_from_server() {
            false => Proof::Hearsay,
            true if error.is_refusal() && !midway => Proof::Undone,
            true => Proof::InDoubt,
        }
    }

    /// Once ReadyForQuery has come. `idle`: it says that no transaction is open.
    pub(super) fn fate(&self, reply: Reply, idle: bool) -> Option<RequestOutcome> {
        match reply.error {
            _ if self.sql.is_bookkeeping => None,
            Some(Proof::Undone) if idle => Some(RequestOutcome::RolledBack),
            Some(Proof::Undone) => Some(RequestOutcome::Refused),
            Some(Proof::InDoubt | Proof::Hearsay) => Some(RequestOutcome::Unknown),
            None if !self.executes || reply.ended_transaction => None,
            None if idle => Some(RequestOutcome::Committed),
            None => Some(RequestOutcome::Done),
        }
    }

    /// If no more of the reply ever comes.
    pub(super) fn fate_if_cut(&self, reply: Reply, in_block: bool) -> Option<RequestOutcome> {
        match reply.error {
            _ if self.sql.is_bookkeeping || self.has_fate => None,
            Some(Proof::Undone) => Some(RequestOutcome::Refused),
            Some(Proof::InDoubt) => Some(RequestOutcome::Unknown),
            _ if !self.executes => None,
            _ if reply.ended_transaction && self.sql.control != Control::Unclear => None,
            _ if self.commit_risk(in_block) == CommitRisk::Nothing => Some(RequestOutcome::Done),
            _ => Some(RequestOutcome::Unknown),
        }
    }

    pub(super) fn commit_risk(&self, in_block: bool) -> CommitRisk {
        match self.sql.control {
            _ if !self.executes || self.sql.is_bookkeeping => CommitRisk::Nothing,
            Control::Begin | Control::Rollback => CommitRisk::Nothing,
            Control::None if in_block => CommitRisk::Nothing,
            Control::None if self.sql.looks_like_read => CommitRisk::Read,
            Control::None | Control::Unclear => CommitRisk::Write,
            Control::Commit => CommitRisk::Commit,
        }
    }
}
