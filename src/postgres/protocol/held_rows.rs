//! The result of a statement that has run, and whose columns have changed.
//!
//! Running it again could repeat a write. So the driver gets the reply without the rows, and then
//! gets those as the result of a statement of their own, whose types it can look up with nothing in
//! the way.

use super::frames::{frame, put_frame};

/// That statement. It never reaches the server.
pub(crate) const HELD_ROWS_TEXT: &str = "/* mendpool: the rows that were held back */";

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
