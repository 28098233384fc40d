//! What became of requests.

use super::event::WireError;

/// A batch that spans several transactions has one for each, and a request that runs nothing, such
/// as a probe, has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestOutcome {
    /// It failed, or went no further than an open transaction.
    Uncommitted,
    /// Final, whatever follows.
    Committed,
    /// It ended its transaction, by request or by failing, and undid all of that.
    RolledBack,
    Unknown,
}

/// The outcomes of any number of requests, in constant space.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Outcomes {
    pub commits: usize,
    pub any_unknown: bool,
    any_rolled_back: bool,
    last: Option<RequestOutcome>,
}

impl Outcomes {
    pub fn and(self, outcome: RequestOutcome) -> Self {
        Self {
            commits: self.commits + usize::from(outcome == RequestOutcome::Committed),
            any_unknown: self.any_unknown || outcome == RequestOutcome::Unknown,
            any_rolled_back: self.any_rolled_back || outcome == RequestOutcome::RolledBack,
            last: Some(outcome),
        }
    }

    /// Whether they end in a commit, with nothing undone or in doubt before it.
    pub fn all_committed(self) -> bool {
        self.last == Some(RequestOutcome::Committed) && !self.any_rolled_back && !self.any_unknown
    }

    pub fn may_have_committed(self) -> bool {
        self.commits > 0 || self.any_unknown
    }
}

/// What has happened since an attempt began.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub outcomes: Outcomes,
    /// The last one that the connection survived, unless that only follows from an earlier one.
    pub error: Option<WireError>,
    pub last_looked_like_read: bool,
    /// A COPY has begun, so its source or its target may have moved on.
    pub has_copied: bool,
}

/// How likely a signal to the backend is to hit a commit, given what is outstanding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CommitRisk {
    /// Nothing that is outstanding can commit.
    Nothing,
    /// Statements that commit by themselves, and look like reads.
    Read,
    /// The backend may be running a statement, or committing it.
    Write,
    /// The backend is running `COMMIT`.
    Commit,
}
