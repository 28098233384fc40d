//! Classes of SQLSTATE.

use tokio_postgres::error::{DbError, SqlState};

use super::server_error::ServerError;

/// A class is the start of a code, or all of it.
pub(crate) fn is_of(code: &SqlState, classes: &[&str]) -> bool {
    classes.iter().any(|class| code.code().starts_with(class))
}

pub(crate) fn is_serializable_on_standby(error: &DbError) -> bool {
    ServerError::from_driver(error).is_serializable_on_standby()
}
