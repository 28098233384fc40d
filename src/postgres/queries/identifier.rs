//! Names that come from the app.

use postgres_protocol::escape::escape_identifier;

use crate::error::Error;

/// The server would cut a longer one short, with no error.
pub(crate) const LONGEST_NAME: usize = 63;

/// The name as SQL. An error begins with `purpose`.
pub(crate) fn quote(purpose: &str, name: &str) -> Result<String, Error> {
    if (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('\0') {
        return Ok(escape_identifier(name));
    }
    Err(Error::config(format_args!(
        "{purpose}: a name must have 1 to {LONGEST_NAME} bytes, and no NUL"
    )))
}
