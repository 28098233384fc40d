//! Classes of SQLSTATE.

use tokio_postgres::error::SqlState;

/// A class is the start of a code, or all of it.
pub(crate) fn is_of(code: &SqlState, classes: &[&str]) -> bool {
    classes.iter().any(|class| code.code().starts_with(class))
}
