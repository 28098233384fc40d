//! The driver's side of `COPY FROM STDIN`.

use super::state::Machine;
use crate::postgres::protocol::frames::{SYNC, put_frame};
use crate::postgres::protocol::request::{CopyIn, Kind};

impl Machine {
    /// The driver ends a COPY even if that has already failed, and expects no reply to that end.
    pub(super) fn take_copy_data(&mut self, bytes: &[u8]) -> bool {
        let Some(last) = self.sent.back_mut().filter(|last| last.sql.copies_in) else {
            return true;
        };
        match (last.copy, bytes[0]) {
            (CopyIn::NotBegun, _) => return false,
            (CopyIn::Done | CopyIn::GivenUp, _) => return true,
            (CopyIn::Open, b'c') => last.copy = CopyIn::Done,
            (CopyIn::Open, b'f') => last.copy = CopyIn::GivenUp,
            (CopyIn::Open, _) => {}
        }
        self.for_server.extend_from_slice(bytes);
        true
    }

    /// If `COPY FROM STDIN` was run as an ordinary statement, no data will come.
    pub(super) fn give_up_copy(&mut self) {
        if let Some(copy) = (self.sent.back_mut()).filter(|last| last.copy == CopyIn::Open) {
            copy.copy = CopyIn::GivenUp;
            put_frame(
                &mut self.for_server,
                b'f',
                &[b"it was not run with copy_in\0"],
            );
            if copy.kind != Kind::Query {
                self.for_server.extend_from_slice(SYNC);
            }
        }
    }
}
