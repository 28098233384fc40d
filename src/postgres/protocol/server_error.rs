//! An error as the server sent it.

use std::fmt;

use tokio_postgres::error::{DbError, SqlState};

use super::frames::{frame, strings};

/// The routine in which the server refuses a named statement whose columns have changed.
const PLAN_IS_STALE: &str = "RevalidateCachedQuery";
/// The one in which it refuses a Bind that expects another number of columns.
const COLUMNS_MISCOUNTED: &str = "PortalSetResultFormat";
/// Those that the machine names as it finds a statement stale: in time, and too late.
const STALE: &str = "mendpool_stale";
const RAN_STALE: &str = "mendpool_ran_stale";
/// The one that it names when a mark finds no row.
const ROW_LOST: &str = "mendpool_row_lost";
/// The one that it names as it fails a request.
pub(crate) const REFUSED: &str = "mendpool_refusal";

/// What only the machine knows of an error becomes the last line of its CONTEXT, after this. So it
/// stays with the driver's error, wherever the app takes that.
const NOTE: &str = "mendpool: ";
pub(crate) const IN_DOUBT: &str = "all or a part of the request may have been committed";

/// An error that the server sent, as the pool read it off the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerError {
    code: SqlState,
    fatal: bool,
    message: String,
    routine: String,
    context: String,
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

    /// The primary message, in the server's language.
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

    /// A standby takes no snapshot at SERIALIZABLE, so it refuses every `SELECT` where that is the default.
    pub(crate) fn is_serializable_on_standby(&self) -> bool {
        self.code == SqlState::FEATURE_NOT_SUPPORTED
            && self.routine == "GetSerializableTransactionSnapshot"
    }

    pub(super) fn is_stale_plan(&self) -> bool {
        self.routine == PLAN_IS_STALE
    }

    pub(super) fn is_miscount(&self) -> bool {
        self.routine == COLUMNS_MISCOUNTED
    }

    /// Whether the statement was valid when it was prepared, and no longer is. Only an answer to its
    /// Bind counts: the same codes from inside a running function say nothing about our caches.
    pub(super) fn is_stale(&self, rebinding: bool) -> bool {
        match self.code.code() {
            // CockroachDB, and the machine, report it only after the Bind.
            "0A000" if matches!(self.routine(), STALE | "execBind" | "runExecBuilder") => true,
            _ if !rebinding => false,
            "0A000" => self.is_stale_plan(),
            "26000" | "3F000" | "XX000" => true,
            // A name that is gone, or a parameter whose type no longer fits. The rest of class 42
            // comes from planning, or from a bad value such as a search phrase.
            "42703" | "42P01" | "42704" | "42725" | "42804" | "42846" | "42883" => true,
            _ => false,
        }
    }

    pub(super) fn has_run_stale(&self) -> bool {
        self.routine == RAN_STALE
    }

    pub(super) fn has_lost_row(&self) -> bool {
        self.routine == ROW_LOST
    }

    /// What the machine has added: [`IN_DOUBT`], or which of the pool's own statements has failed.
    pub(crate) fn note(&self) -> Option<&str> {
        self.context.lines().last()?.strip_prefix(NOTE)
    }

    pub(crate) fn has_context(&self) -> bool {
        !self.context.is_empty()
    }

    pub(super) fn parse(body: &[u8]) -> Self {
        let field = |tag: u8| strings(body).find_map(|field| field.strip_prefix(&[tag]));
        let text = |tag| String::from_utf8_lossy(field(tag).unwrap_or_default());
        // `S` is translated, but poolers send no `V`.
        let severity = text(if field(b'V').is_some() { b'V' } else { b'S' });
        let located = field(b'F').is_some() && field(b'L').is_some();
        Self {
            context: text(b'W').into_owned(),
            ..Self::new(&severity, &text(b'C'), &text(b'M'), &text(b'R'), located)
        }
    }

    pub(crate) fn from_driver(error: &DbError) -> Self {
        let parsed = error.parsed_severity().map(|severity| severity.to_string());
        Self {
            context: error.where_().unwrap_or_default().to_owned(),
            ..Self::new(
                parsed.as_deref().unwrap_or(error.severity()),
                error.code().code(),
                error.message(),
                error.routine().unwrap_or_default(),
                error.file().is_some() && error.line().is_some(),
            )
        }
    }

    pub(super) fn new(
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
            context: String::new(),
            from_server,
        }
    }
}

/// A class is the start of a code, or all of it.
pub(crate) fn is_of(code: &SqlState, classes: &[&str]) -> bool {
    classes.iter().any(|class| code.code().starts_with(class))
}

pub(crate) fn is_serializable_on_standby(error: &DbError) -> bool {
    ServerError::from_driver(error).is_serializable_on_standby()
}

/// The frame of an error of the machine's own. It names a file, a line and a routine, since it
/// proves as much as one of the server's.
pub(super) fn made_up(severity: &str, code: &str, routine: &str, message: &str) -> Vec<u8> {
    let fields =
        format!("S{severity}\0V{severity}\0C{code}\0M{message}\0Fmendpool\0L0\0R{routine}\0\0");
    frame(b'E', &[fields.as_bytes()])
}

/// With the code that the server has for a plan whose columns have changed, and with its words.
pub(super) fn stale() -> Vec<u8> {
    let message = "cached plan must not change result type or parameter types";
    made_up("ERROR", "0A000", STALE, message)
}

pub(super) fn ran_stale() -> Vec<u8> {
    let message = "the statement ran, but the types of its parameters or columns had changed \
        since it was prepared";
    made_up("ERROR", "08007", RAN_STALE, message)
}

/// Another attempt gets a new row.
pub(super) fn row_lost(cause: &ServerError) -> Vec<u8> {
    let message = format!("the transaction was rolled back: cannot mark the commit: {cause}");
    made_up("ERROR", "40001", ROW_LOST, &message)
}

/// 08007 is "transaction resolution unknown".
pub(super) fn farewell(message: &str) -> Vec<u8> {
    let fields = format!("SFATAL\0VFATAL\0C08007\0M{message}\0\0");
    frame(b'E', &[fields.as_bytes()])
}

/// The frame of an error, with a note. Its position leaves out the `added` characters that were put
/// in front of the text.
pub(super) fn amended(body: &[u8], note: Option<&str>, added: usize) -> Vec<u8> {
    let (mut fields, mut context) = (Vec::new(), Vec::new());
    for field in strings(body).take_while(|field| !field.is_empty()) {
        let position = || str::from_utf8(&field[1..]).ok()?.parse::<usize>().ok();
        match (field[0], note) {
            (b'W', Some(_)) => context = [&field[1..], b"\n"].concat(),
            (b'P', _) => {
                let position = position().and_then(|at| at.checked_sub(added));
                fields.extend(position.map(|at| format!("P{at}\0").into_bytes()));
            }
            _ => fields.push([field, b"\0"].concat()),
        }
    }
    fields.extend(
        note.map(|note| [b"W", &*context, NOTE.as_bytes(), note.as_bytes(), b"\0"].concat()),
    );
    frame(b'E', &[&fields.concat(), b"\0"])
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.code.code())
    }
}

impl std::error::Error for ServerError {}
