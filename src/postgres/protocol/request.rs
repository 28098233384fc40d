//! One request to the server, what has arrived of its reply, and the outcome that follows.

use std::sync::Arc;

use tokio::time::Instant;

use super::description::Description;
use super::outbox::{HELD_OF_A_READ, HELD_OF_A_WRITE};
use super::outcome::{CommitRisk, RequestOutcome};
use super::server_error::ServerError;
use super::sql::{Control, Sql};
use super::terms::{Ending, Step};
use super::type_lookups::Lookup;

pub(super) type Name = Box<[u8]>;

/// Frames up to a Sync or a Query, which draw one ReadyForQuery. One of the driver's can take up to
/// three: a prefix, itself, and the end of its transaction.
#[derive(Default)]
pub(super) struct Request {
    pub(super) number: u64,
    pub(super) kind: Kind,
    /// What it runs or prepares.
    pub(super) sql: Sql,
    /// The statement that it prepares. The unnamed one has an empty name.
    pub(super) parses: Option<Name>,
    pub(super) binds: bool,
    /// Of the statement that it prepares or binds.
    pub(super) text_hash: u64,
    pub(super) audience: Audience,
    /// More requests follow before the driver's has its reply.
    pub(super) has_sequel: bool,
    pub(super) prefix: Vec<Step>,
    /// The `Check::id` of its prefix.
    pub(super) check: Option<u64>,
    /// It runs inside a transaction block, or not at all.
    pub(super) is_enclosed: bool,
    /// That block is sure to store nothing.
    pub(super) is_rolled_back: bool,
    /// It gets no outcome: it reads the catalog for the driver, or cannot take effect any more.
    pub(super) stores_nothing: bool,
    pub(super) gate: Gate,
    pub(super) copy: CopyIn,
    /// To be sent once it is answered.
    pub(super) then: Option<Ending>,
    /// For the driver, whose own `COMMIT` was not sent.
    pub(super) acknowledgement: Vec<u8>,
    /// Its statement is followed by the question whether it took a transaction id.
    pub(super) asks_for_xid: bool,
    /// It is the end behind a query that took no transaction id.
    pub(super) ends_read: bool,
    pub(super) edit: Edit,
    pub(super) validation: Option<Box<Validation>>,
    /// An earlier run has shown its statement to be stale.
    pub(super) is_stale: bool,
    /// The look-up of a type that it is, with the rows so far.
    pub(super) lookup: Option<Box<Lookup>>,
    /// Replies that the machine has made to the driver's next requests.
    pub(super) followed_by: Vec<u8>,
    /// Its frames, while the session's set-up is being recorded.
    pub(super) recorded: Option<Box<[u8]>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    /// A bare Sync.
    #[default]
    Probe,
    Close,
    /// It has no Sync, and shares that of the next request, which is skipped if it fails.
    Cleaning,
    /// The login, or a Parse or a Bind that nothing executes.
    Prepare,
    Execute,
    Query,
    /// Nonsense that is sent to fail the open transaction.
    Failure,
}

/// How much of the reply the driver gets.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Audience {
    #[default]
    Driver,
    /// The pool sent it for a request of the driver's, which fails if it does.
    ErrorsOnly,
    Nobody,
}

/// What may be sent behind it before it is answered.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Gate {
    #[default]
    Open,
    /// Clearing a cache sends hundreds of Closes. They need not wait for each other, since a
    /// pooler that tracks statements answers them itself.
    OnlyCloses,
    Shut,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum CopyIn {
    #[default]
    NotBegun,
    /// The server waits for data.
    Open,
    Done,
    GivenUp,
}

/// What its reply needs, because of its statement.
#[derive(Default)]
pub(super) enum Edit {
    #[default]
    None,
    /// It is noted, with the `names` of the request's settings.
    Describes(Box<Description>, u64),
    /// It also answers a Parse and a Describe that the driver knows nothing of.
    Runs(Arc<Description>),
    /// Its rows become `HeldRows`.
    Holds,
}

/// A request's prefix has its statement described again.
pub(super) struct Validation {
    /// Stands for the description, the server, and the settings that decide what a name means.
    pub(super) key: u64,
    pub(super) sent_at: Instant,
    pub(super) description: Arc<Description>,
    /// The request is nothing else, and the driver's waits for it.
    pub(super) goes_first: bool,
    /// It only looks up the types, and the rest follows.
    pub(super) is_partial: bool,
    /// It needs to know whether the statement took a transaction id.
    pub(super) asks_for_xid: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Staleness {
    #[default]
    Fresh,
    /// The driver's idea of it is old, but no value is misread.
    Outdated,
    Wrong,
}

#[derive(Default)]
pub(super) struct Reply {
    pub(super) has_begun: bool,
    /// How many statements have completed, of the prefix and of the request itself.
    pub(super) steps: usize,
    pub(super) statements: usize,
    /// The rows of the prefix's question or look-up, or of the pool's own query.
    pub(super) answer: Vec<u8>,
    /// The frame of that query's error.
    pub(super) error: Option<Vec<u8>>,
    pub(super) is_parsed: bool,
    pub(super) is_bound: bool,
    pub(super) has_rows: bool,
    pub(super) is_copying_out: bool,
    pub(super) has_committed: bool,
    /// Its last statement so far ended a transaction, and has had its outcome.
    pub(super) has_ended_transaction: bool,
    pub(super) failure: Option<Failure>,
    pub(super) staleness: Staleness,
    pub(super) took_no_xid: bool,
}

/// What an error in a reply proves.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Failure {
    Undone,
    InDoubt,
}

/// `in_block` says throughout that a transaction block is sure to be open.
impl Request {
    /// The others store nothing, and never take long.
    pub(super) fn works(&self) -> bool {
        !matches!(self.kind, Kind::Probe | Kind::Close | Kind::Cleaning)
    }

    pub(super) fn executes(&self) -> bool {
        matches!(self.kind, Kind::Execute | Kind::Query)
    }

    pub(super) fn is_rollback(&self) -> bool {
        self.executes() && self.sql.control == Control::Rollback
    }

    pub(super) fn is_of_savepoint(&self) -> bool {
        self.sql.controls_transaction && self.sql.control == Control::None
    }

    pub(super) fn is_marked(&self) -> bool {
        matches!(self.prefix.first(), Some(Step::Mark))
    }

    /// Whether the pool has sent it for itself, and waits for the reply.
    pub(super) fn is_own_query(&self) -> bool {
        self.kind == Kind::Query && self.audience == Audience::Nobody
    }

    /// Whether a transaction is open after it, if it says so and succeeds.
    pub(super) fn leaves_transaction_open(&self) -> Option<bool> {
        if self.executes() && self.sql.may_end_transaction() {
            return Some(false);
        }
        let begins = self.executes() && self.sql.control == Control::Begin;
        (begins || self.is_enclosed).then_some(true)
    }

    /// The prefix's statement that the server is at.
    pub(super) fn step(&self, reply: &Reply) -> Option<&Step> {
        self.prefix.get(reply.steps)
    }

    /// Whether that outcome counts for the caller's work.
    pub(super) fn reports(&self, outcome: RequestOutcome) -> bool {
        self.audience != Audience::Nobody
            && !(self.ends_read && outcome == RequestOutcome::Committed)
    }

    /// Whether the server is past its statement, and at the question behind that.
    pub(super) fn is_at_xid(&self, reply: &Reply) -> bool {
        reply.statements > 0 && self.asks_for_xid
    }

    pub(super) fn most_held(&self, reply: &Reply, in_block: bool) -> usize {
        let commits = self.has_sequel || self.commit_risk(in_block) > CommitRisk::Nothing;
        let is_marked = self.then == Some(Ending::MarkAndCommit);
        let may_write = !self.sql.looks_like_read || is_marked && self.sql.calls_function;
        match commits && may_write && !reply.is_copying_out {
            // Rows that stream are not looked at.
            _ if self.lookup.is_some() => usize::MAX,
            // It has been gathered whole, and Diesel's `get_result` reads no further.
            _ if is_marked && !reply.has_rows => usize::MAX,
            true => HELD_OF_A_WRITE,
            false => HELD_OF_A_READ,
        }
    }

    /// For an error of the server's own.
    pub(super) fn failure(&self, error: &ServerError, reply: &Reply, in_block: bool) -> Failure {
        let was_running = self.executes() && (reply.is_bound || !self.binds);
        // The server can notice a cancel or a timeout late, as when it logs a statement that has
        // already committed.
        let is_late =
            error.code().code() == "57014" && reply.statements >= self.sql.statements.max(1);
        let may_commit = was_running && !in_block && !self.is_enclosed;
        match !error.is_refusal() || may_commit && (self.sql.commits_midway || is_late) {
            true => Failure::InDoubt,
            false => Failure::Undone,
        }
    }

    /// Whether an error is about a statement that was prepared earlier, and nothing has run.
    pub(super) fn is_rebinding(&self, error: &ServerError, reply: &Reply) -> bool {
        match self.step(reply) {
            Some(step) => matches!(step, Step::Describe | Step::Compare | Step::Lookup(_)),
            None if self.binds && self.parses.is_none() => !reply.is_bound,
            // A pooler that keeps statements answers a Parse with an earlier one of that text.
            None => self.parses.is_some() && error.is_stale_plan(),
        }
    }

    /// Once ReadyForQuery has come. `idle`: it says that no transaction is open.
    pub(super) fn outcome(&self, reply: &Reply, idle: bool) -> Option<RequestOutcome> {
        match reply.failure {
            _ if self.stores_nothing => None,
            Some(Failure::Undone) if idle => Some(RequestOutcome::RolledBack),
            Some(Failure::Undone) => Some(RequestOutcome::Uncommitted),
            Some(Failure::InDoubt) => Some(RequestOutcome::Unknown),
            None if !self.executes() || self.sql.only_sets || reply.has_ended_transaction => None,
            None if idle => Some(RequestOutcome::Committed),
            None => Some(RequestOutcome::Uncommitted),
        }
    }

    /// If no more of the reply ever comes.
    pub(super) fn outcome_if_cut(&self, reply: &Reply, in_block: bool) -> Option<RequestOutcome> {
        match reply.failure {
            Some(_) => self.outcome(reply, false),
            None if self.stores_nothing || !self.executes() => None,
            None if reply.has_ended_transaction && self.sql.control != Control::Unclear => None,
            None if self.commit_risk(in_block) == CommitRisk::Nothing => {
                Some(RequestOutcome::Uncommitted)
            }
            None => Some(RequestOutcome::Unknown),
        }
    }

    pub(super) fn commit_risk(&self, in_block: bool) -> CommitRisk {
        let lacks_data = self.sql.copies_in && self.copy != CopyIn::Done;
        match self.sql.control {
            _ if !self.executes() || self.stores_nothing => CommitRisk::Nothing,
            Control::Begin | Control::Rollback => CommitRisk::Nothing,
            Control::None if in_block || self.is_enclosed || lacks_data => CommitRisk::Nothing,
            Control::None if self.sql.looks_like_read => CommitRisk::Read,
            Control::None | Control::Unclear => CommitRisk::Write,
            Control::Commit if self.is_rolled_back => CommitRisk::Nothing,
            Control::Commit => CommitRisk::Commit,
        }
    }
}
