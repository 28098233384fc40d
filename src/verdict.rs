//! What an error means, for the request and for the pool.

use crate::error::Outcome;

/// What the pool does about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Nothing: the connection is fine.
    Keep,
    /// Close this connection, and probe the others before they are used.
    Close,
    /// The server has gone or changed: replace every connection.
    Reset,
}

/// A backend's reading of an error: whether the request may be repeated, and the [`Action`].
///
/// Choose `not_run` only where the protocol promises it, since a wrong one repeats a write. Once an
/// attempt was `unknown`, a call that fails ends in `OutcomeUnknown`. Each `reason` becomes a metric
/// label, so use a few fixed words.
///
/// ```
/// use mendpool::{Action, Verdict};
///
/// let read_only = Verdict::not_run("read_only").then(Action::Reset);
/// let lost = Verdict::unknown("connection_lost").then(Action::Close);
/// let syntax_error = Verdict::failed();
/// ```
#[derive(Clone, Copy, Debug, Eq)]
pub struct Verdict {
    pub(crate) effect: Effect,
    pub(crate) action: Action,
    pub(crate) reason: &'static str,
    /// For a cause that is likely to come again: how often the work is repeated at most.
    pub(crate) reruns: Option<usize>,
    /// It goes by one error alone, so the verdict of whoever saw all the requests is better.
    pub(crate) defers_to_observer: bool,
}

impl PartialEq for Verdict {
    fn eq(&self, other: &Self) -> bool {
        let meaning = |it: &Self| (it.effect, it.action, it.reason, it.reruns);
        meaning(self) == meaning(other)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Failed,
    NotRun,
    Unknown,
    /// Not run, because of another transaction: routine, and soon over.
    Conflict,
    /// Not run, because of something cached that has now been forgotten.
    Stale,
    /// Not run, because it writes. Repeated if the connection is at fault, and not the work.
    ReadOnly,
}

impl Verdict {
    /// The request failed for good. The caller gets the error, whose [`Outcome`] is unknown.
    pub const fn failed() -> Self {
        Self::new(Effect::Failed, "error")
    }

    /// The request provably took no effect, and may succeed later. It is repeated.
    pub const fn not_run(reason: &'static str) -> Self {
        Self::new(Effect::NotRun, reason)
    }

    /// The request may have taken effect. It is repeated only if it was declared idempotent.
    pub const fn unknown(reason: &'static str) -> Self {
        Self::new(Effect::Unknown, reason)
    }

    /// Sets what happens to the connection. The default is [`Action::Keep`].
    #[must_use]
    pub const fn then(mut self, action: Action) -> Self {
        self.action = action;
        self
    }

    pub(crate) const fn new(effect: Effect, reason: &'static str) -> Self {
        Self {
            effect,
            action: Action::Keep,
            reason,
            reruns: None,
            defers_to_observer: false,
        }
    }

    pub(crate) const fn at_most(mut self, reruns: usize) -> Self {
        self.reruns = Some(reruns);
        self
    }

    pub(crate) const fn unless_observed(mut self) -> Self {
        self.defers_to_observer = true;
        self
    }

    /// What the verdict proves by itself.
    pub(crate) fn outcome(self) -> Outcome {
        match self.effect {
            Effect::Failed | Effect::Unknown => Outcome::Unknown,
            _ => Outcome::NotApplied,
        }
    }
}

/// Values of the `reason` label that the engine and its backends share.
pub(crate) mod reason {
    pub(crate) const CONNECTION_LOST: &str = "connection_lost";
    pub(crate) const MANUAL: &str = "manual";
    pub(crate) const PROBE_TIMEOUT: &str = "probe_timeout";
    pub(crate) const READ_ONLY: &str = "read_only";
    pub(crate) const ROLE_CHANGE: &str = "role_change";
    pub(crate) const SHUTDOWN: &str = "shutdown";
    pub(crate) const SILENT: &str = "silent";

    /// Published as zero from the start, so that Prometheus sees the first reset as an increase.
    pub(crate) const RESETS: [&str; 6] = [
        CONNECTION_LOST,
        MANUAL,
        PROBE_TIMEOUT,
        ROLE_CHANGE,
        SHUTDOWN,
        SILENT,
    ];
    /// The same for the retries that a failover causes.
    pub(crate) const RETRIES: [&str; 2] = [CONNECTION_LOST, READ_ONLY];
}
