//! A statement that is parsed at each run may return other columns than the driver expects.
//!
//! The server can be made to refuse another number of them. Any other change shows only in the
//! reply, when the statement has been sent.

use super::frames::{frame, put_frame, strings};

/// The statement that yields the [`HeldRows`]. It never reaches the server.
pub(crate) const HELD_ROWS_TEXT: &str = "/* mendpool: the rows that were held back */";
/// How the driver ends a Bind: one format for all columns, which is binary.
const ALL_BINARY: &[u8] = &[0, 1, 0, 1];
const BINARY: [u8; 2] = [0, 1];

/// A statement as the server has described it to the driver.
#[derive(Default)]
pub(super) struct Description {
    pub(super) text: Box<[u8]>,
    /// Their number and types, in the form that a Parse takes too.
    pub(super) parameters: Box<[u8]>,
    /// The body of a RowDescription, or empty.
    pub(super) columns: Box<[u8]>,
}

/// The result of a statement that has run, and whose columns have changed. Running it again could
/// repeat a write. So the driver gets the reply without the rows, and then gets those as the result
/// of a statement of their own, whose types it can look up with nothing in the way.
#[derive(Default)]
pub(super) struct HeldRows {
    /// The body of their RowDescription, once there are any.
    pub(super) columns: Box<[u8]>,
    pub(super) frames: Vec<u8>,
}

impl HeldRows {
    /// The reply to preparing their statement.
    pub(super) fn describe(&self) -> Vec<u8> {
        let mut reply = frame(b'1', &[]);
        put_frame(&mut reply, b't', &[&[0, 0]]);
        put_frame(&mut reply, b'T', &[&self.columns]);
        reply
    }
}

impl Description {
    /// Whether a RowDescription has the same names and types. A table may have been made anew.
    pub(super) fn agrees_with(&self, columns: &[u8]) -> bool {
        names_and_types(&self.columns).eq(names_and_types(columns))
    }

    /// Parses it as the unnamed statement, and binds and describes that. `values` is the driver's
    /// Bind from the end of the statement's name on.
    pub(super) fn put_bind(&self, portal: &[u8], values: &[u8], out: &mut Vec<u8>) {
        put_frame(out, b'P', &[b"\0", &self.text, b"\0", &self.parameters]);
        // Given a format for each column, the server checks their number before it runs anything.
        match (values.strip_suffix(ALL_BINARY), self.columns.first_chunk()) {
            (Some(values), Some(count)) => {
                let formats = BINARY.repeat(u16::from_be_bytes(*count).into());
                put_frame(out, b'B', &[portal, b"\0", values, count, &formats]);
            }
            _ => put_frame(out, b'B', &[portal, b"\0", values]),
        }
        put_frame(out, b'D', &[b"P", portal, b"\0"]);
    }
}

fn names_and_types(description: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut rest = description.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let name = strings(rest).next()?;
        let (details, after) = rest.get(name.len() + 1..)?.split_first_chunk::<18>()?;
        rest = after;
        Some((name, &details[6..10]))
    })
}
