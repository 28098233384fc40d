//! The pool's error, where the driver's is behind it.

use tokio_postgres::error::{DbError, SqlState};

use crate::error::{Error, ErrorKind, chain};
use crate::postgres::protocol::{
    Decision, Facts, Outcomes, RequestOutcome, ServerError, WireError, Work, decide,
};
use crate::verdict::{Effect, Verdict};

impl Error {
    /// The server's error, with its DETAIL, if the driver's error is the cause of this one.
    pub fn as_db_error(&self) -> Option<&DbError> {
        self.get_ref()?
            .downcast_ref::<tokio_postgres::Error>()?
            .as_db_error()
    }

    /// The SQLSTATE, if the server sent an error.
    pub fn code(&self) -> Option<&SqlState> {
        let seen_on_wire = || self.get_ref()?.downcast_ref().map(ServerError::code);
        self.as_db_error().map(DbError::code).or_else(seen_on_wire)
    }
}

/// Says only what the driver's error proves by itself. A closed connection, a FATAL and a proxy's
/// own error are [`ErrorKind::OutcomeUnknown`].
impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let decision = decide_alone(&error, proven_fate(&error));
        let error = Self::caused(ErrorKind::Statement, "statement failed", error);
        match decision.verdict.effect {
            Effect::Unknown => error.into_unknown(),
            _ => error.with_outcome(decision.outcome),
        }
    }
}

/// The decision for an error that comes without the wire's account.
pub(crate) fn decide_alone(
    error: &tokio_postgres::Error,
    fate: Option<RequestOutcome>,
) -> Decision {
    decide(&Facts {
        fates: fate.map(|fate| Outcomes::default().and(fate)),
        ..Facts::of(trouble_of(error, false).as_ref())
    })
}

/// The same for work that stores nothing. Any error that a stale statement can draw counts as one.
pub(crate) fn verdict_on_read(error: &tokio_postgres::Error) -> Verdict {
    let trouble = trouble_of(error, true);
    let facts = Facts {
        work: Work::Harmless,
        ..Facts::of(trouble.as_ref())
    };
    decide(&facts).verdict
}

fn trouble_of(error: &tokio_postgres::Error, rebinding: bool) -> Option<WireError> {
    match error.as_db_error() {
        Some(error) => Some(WireError::Error {
            error: ServerError::from_driver(error),
            rebinding,
        }),
        None => error.is_closed().then_some(WireError::Lost {
            outstanding: true,
            forewarned: false,
        }),
    }
}

/// The driver has no accessor for it, and a wrapping backend may have put it in an error of its own.
pub(crate) fn is_wrong_row_count(error: &(dyn std::error::Error + 'static)) -> bool {
    chain(error)
        .filter_map(|error| error.downcast_ref::<tokio_postgres::Error>())
        .any(|error| error.to_string().contains("unexpected number of rows"))
}

/// Whether the server itself says that the statement failed.
pub(crate) fn is_refusal(error: &tokio_postgres::Error) -> bool {
    proven_fate(error) == Some(RequestOutcome::Refused)
}

/// Whether the driver has refused to send a request. It says so only in the text of its error.
pub(crate) fn is_drivers_objection(text: &str) -> bool {
    let objections = ["error serializing parameter", "expected ", "error encoding"];
    objections.iter().any(|start| text.starts_with(start))
}

fn proven_fate(error: &tokio_postgres::Error) -> Option<RequestOutcome> {
    let Some(refusal) = error.as_db_error() else {
        return is_drivers_objection(&error.to_string()).then_some(RequestOutcome::NotSent);
    };
    // With a context it comes from inside a routine, which may be a procedure that has committed.
    let is_plain = refusal.where_().is_none() && ServerError::from_driver(refusal).is_refusal();
    is_plain.then_some(RequestOutcome::Refused)
}
