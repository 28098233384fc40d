//! The error of the pool's own calls.

mod detail;

use std::error::Error as StdError;
use std::fmt;
use std::sync::{Arc, OnceLock};

pub(crate) use detail::describe;
#[cfg(feature = "postgres")]
pub(crate) use detail::{chain, driver_error};
use detail::{one_line, printable};

pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;
/// Shared, because one failed dial is the cause for every caller who waited for it.
pub(crate) type Source = Arc<dyn StdError + Send + Sync>;

/// What went wrong, sorted by what a caller does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or the connection string is invalid.
    Config,
    /// Every connection stayed in use for too long, or `max_waiters` callers were waiting.
    Busy,
    /// No connection could be opened before the deadline.
    Unreachable,
    /// The server turned down the credentials, the database or an option, or failed TLS verification.
    LoginRefused,
    /// The pool is closed.
    Closed,
    /// A statement or a transaction failed.
    Statement,
    /// The reply was lost or cannot be trusted: the work may or may not have taken effect.
    OutcomeUnknown,
    /// A scope's timeout ran out. [`Error::outcome`] says what became of the work.
    TimedOut,
}

/// What became of the work of a call that failed. See [`Error::outcome`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// None of it took effect, and none ever will. It is safe to try again.
    NotApplied,
    /// All of it took effect, though the call failed afterwards.
    Applied,
    /// All of it, a part or none may have taken effect. Look before you repeat it.
    Unknown,
}

impl Outcome {
    /// Its name in metrics and spans.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::NotApplied => "not_applied",
            Self::Applied => "applied",
            Self::Unknown => "unknown",
        }
    }
}

/// An error from one of the pool's own calls.
///
/// The message names the cause, on one line. [`source`](StdError::source) is the last real error,
/// and can be downcast to the driver's type. The server's DETAIL can hold users' values, so it is
/// in neither of them, nor in `Debug`: [`get_ref`](Self::get_ref) has it.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    outcome: Outcome,
    message: Box<str>,
    cause: Option<Source>,
    /// The cause, as far as it may be printed.
    source: Option<Source>,
    /// For an error from inside a closure. Once that has ended, its outcome holds.
    final_outcome: Option<FinalOutcome>,
    pub(crate) is_no_rows: bool,
}

/// What has become of a closure's work, once that is known.
pub(crate) type FinalOutcome = Arc<OnceLock<Outcome>>;

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What became of the work.
    ///
    /// An error that `?` made from the driver's speaks of the one request that failed, and earlier
    /// ones on that connection may have been committed. In a transaction's closure, one that proves
    /// nothing by itself is `Unknown` until the pool has rolled back, and then `NotApplied`. One
    /// that a scope's `run` returns speaks of the whole closure.
    pub fn outcome(&self) -> Outcome {
        *(self.final_outcome.as_deref().and_then(OnceLock::get)).unwrap_or(&self.outcome)
    }

    /// The last real error, unchanged. Printing it can show the server's DETAIL.
    ///
    /// [`source`](StdError::source) differs only where it would: there it is the driver's error
    /// without the DETAIL, or `None` if the error is of another type.
    pub fn get_ref(&self) -> Option<&(dyn StdError + Send + Sync + 'static)> {
        self.cause.as_deref()
    }

    /// The same error with another outcome, for an app's tests. Make the error from its kind:
    ///
    /// ```
    /// use mendpool::{Error, ErrorKind, Outcome};
    ///
    /// let error = Error::from(ErrorKind::TimedOut).with_outcome(Outcome::Unknown);
    /// assert_eq!((error.kind(), error.outcome()), (ErrorKind::TimedOut, Outcome::Unknown));
    /// ```
    #[must_use]
    pub fn with_outcome(mut self, outcome: Outcome) -> Self {
        (self.outcome, self.final_outcome) = (outcome, None);
        self
    }

    pub(crate) fn until(mut self, final_outcome: Option<FinalOutcome>) -> Self {
        self.final_outcome = final_outcome;
        self
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self {
            kind,
            outcome: match kind {
                ErrorKind::Statement | ErrorKind::OutcomeUnknown => Outcome::Unknown,
                _ => Outcome::NotApplied,
            },
            message: message.into(),
            cause: None,
            source: None,
            final_outcome: None,
            is_no_rows: false,
        }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, format!("bad configuration: {message}"))
    }

    pub(crate) fn closed() -> Self {
        ErrorKind::Closed.into()
    }

    pub(crate) fn no_runtime() -> Self {
        Self::config("the pool must be used inside a tokio runtime")
    }

    /// An error whose message goes on with that of `source`.
    pub(crate) fn caused(kind: ErrorKind, context: &str, source: impl Into<BoxError>) -> Self {
        Self::caused_by(kind, context, source.into().into())
    }

    pub(crate) fn caused_by(kind: ErrorKind, context: &str, source: Source) -> Self {
        Self::new(kind, format!("{context}: {}", describe(&*source))).with_source(source)
    }

    pub(crate) fn with_source(mut self, source: Source) -> Self {
        self.source = printable(&source);
        self.cause = Some(source);
        self
    }

    /// Adds a detail to the message, unless it says so already.
    pub(crate) fn adding(mut self, detail: Option<String>) -> Self {
        let detail = detail.as_deref().map(one_line);
        if let Some(detail) = detail.filter(|detail| !self.message.contains(detail)) {
            self.message = format!("{}: {detail}", self.message).into();
        }
        self
    }

    /// The same source and outcome, as the cause of something else.
    pub(crate) fn within(mut self, kind: ErrorKind, context: &str) -> Self {
        self.kind = kind;
        self.message = format!("{context}: {}", self.message).into();
        self
    }

    pub(crate) fn into_unknown(self) -> Self {
        self.within(ErrorKind::OutcomeUnknown, "outcome unknown")
            .with_outcome(Outcome::Unknown)
    }
}

/// An error with no source, for an app's tests. Its outcome is `Unknown` for `Statement` and
/// `OutcomeUnknown`, and else `NotApplied`. [`Error::with_outcome`] changes that.
impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        let message = match kind {
            ErrorKind::Config => "bad configuration",
            ErrorKind::Busy => "all connections busy",
            ErrorKind::Unreachable => "server unreachable",
            ErrorKind::LoginRefused => "login refused",
            ErrorKind::Closed => "the pool is closed",
            ErrorKind::Statement => "statement failed",
            ErrorKind::OutcomeUnknown => "outcome unknown",
            ErrorKind::TimedOut => "timed out",
        };
        Self::new(kind, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind)
            .field("outcome", &self.outcome())
            .field("message", &self.message)
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
