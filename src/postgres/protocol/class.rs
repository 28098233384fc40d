//! Classes of SQLSTATE.

use tokio_postgres::error::{DbError, SqlState};

/// A class is the start of a code, or all of it.
pub(crate) fn is_of(code: &SqlState, classes: &[&str]) -> bool {
    classes.iter().any(|class| code.code().starts_with(class))
}

/// A standby takes no snapshot at SERIALIZABLE, so it refuses every `SELECT` where that is the default.
pub(crate) fn is_serializable_on_standby(error: &DbError) -> bool {
    *error.code() == SqlState::FEATURE_NOT_SUPPORTED
        && error.routine() == Some("GetSerializableTransactionSnapshot")
}
