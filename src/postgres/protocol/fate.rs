//! What became of a request.

/// A request has one fate. A batch that spans several transactions has one for each, and a request
/// that runs nothing, such as a probe, has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestOutcome {
    /// It never reached a backend that would run it.
    NotSent,
    /// The server itself answered with an error.
    Refused,
    /// It went no further than an open transaction, whose end has a fate of its own.
    Done,
    /// Final, whatever follows.
    Committed,
    /// It ended its transaction, by request or by failing, and undid all of that.
    RolledBack,
    Unknown,
}

/// The fates of any number of requests, in constant space.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Outcomes {
    pub commits: usize,
    pub any_rolled_back: bool,
    pub any_unknown: bool,
    pub first_commit_or_rollback: Option<RequestOutcome>,
    pub last: Option<RequestOutcome>,
}

impl Outcomes {
    pub fn and(self, fate: RequestOutcome) -> Self {
        let ending = Some(fate)
            .filter(|fate| matches!(fate, RequestOutcome::Committed | RequestOutcome::RolledBack));
        Self {
            commits: self.commits + usize::from(fate == RequestOutcome::Committed),
            any_rolled_back: self.any_rolled_back || fate == RequestOutcome::RolledBack,
            any_unknown: self.any_unknown || fate == RequestOutcome::Unknown,
            first_commit_or_rollback: self.first_commit_or_rollback.or(ending),
            last: Some(fate),
        }
    }

    /// Whether they end in a commit, with nothing undone or in doubt before it.
    pub fn all_committed(self) -> bool {
        self.last == Some(RequestOutcome::Committed) && !self.any_rolled_back && !self.any_unknown
    }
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
