//! An error as the server sent it.

use std::fmt;

use tokio_postgres::error::{DbError, SqlState};

use super::frames::{Frame, strings};

/// The routine in which the server refuses a named statement whose columns have changed.
pub(crate) const PLAN_IS_STALE: &str = "RevalidateCachedQuery";
/// The one in which it refuses a Bind that expects another number of columns.
pub(crate) const COLUMNS_MISCOUNTED: &str = "PortalSetResultFormat";
/// The one that the adapter names as it ends a connection over columns that have changed.
pub(crate) const COLUMNS_CHANGED: &str = "mendpool_columns_changed";
/// The one that it names as it refuses to send SQL that would leave state in the session.
pub(crate) const SESSION_STATE_REFUSED: &str = "mendpool_session_state";

/// An error that the server sent, as the pool read it off the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerError {
    code: SqlState,
    fatal: bool,
    message: String,
    routine: String,
    from_server: bool,
}

impl ServerError {
    /// The SQLSTATE.
    pub fn code(&self) -> &SqlState {
        &self.code
    }

    /// Whether the session is over: the severity is FATAL or PANIC, or a pooler is hanging up.
    pub fn is_fatal(&self) -> bool {
        self.fatal
    }

    /// The primary message, in the server's language, up to about 4 KiB.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The function in the server's source that raised it. Unlike the message, never translated.
    pub(crate) fn routine(&self) -> &str {
        &self.routine
    }

    /// The server names the file, line and routine of every error. A proxy's own lack them, and
    /// prove nothing about what the server did.
    pub(crate) fn is_from_server(&self) -> bool {
        self.from_server
    }

    /// Whether it proves that the statement which it answers was undone.
    pub(crate) fn is_refusal(&self) -> bool {
        self.from_server && !self.fatal && !matches!(self.code.code(), "08007" | "40003")
    }

    pub(super) fn parse(frame: &Frame<'_>) -> Self {
        // A long error is kept as its start and its end, so the fields at the two cuts are incomplete.
        let fields = || strings(frame.tail).skip(1).chain(strings(frame.body));
        let field = |tag: u8| fields().find_map(|field| field.strip_prefix(&[tag]));
        let text = |tag| String::from_utf8_lossy(field(tag).unwrap_or_default());
        // `S` is translated, but poolers send no `V`.
        let severity = text(if field(b'V').is_some() { b'V' } else { b'S' });
        let located = field(b'F').is_some() && field(b'L').is_some();
        Self::new(&severity, &text(b'C'), &text(b'M'), &text(b'R'), located)
    }

    pub(crate) fn from_driver(error: &DbError) -> Self {
        let parsed = error.parsed_severity().map(|severity| severity.to_string());
        Self::new(
            parsed.as_deref().unwrap_or(error.severity()),
            error.code().code(),
            error.message(),
            error.routine().unwrap_or_default(),
            error.file().is_some() && error.line().is_some(),
        )
    }

    pub(crate) fn new(
        severity: &str,
        code: &str,
        message: &str,
        routine: &str,
        located: bool,
    ) -> Self {
        let from_server = located && !routine.is_empty();
        Self {
            code: SqlState::from_code(code),
            // An old PgBouncer says no more than ERROR as it hangs up.
            fatal: matches!(severity, "FATAL" | "PANIC") || code == "08P01" && !from_server,
            message: message.to_owned(),
            routine: routine.to_owned(),
            from_server,
        }
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.code.code())
    }
}

impl std::error::Error for ServerError {}
