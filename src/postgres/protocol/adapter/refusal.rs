//! Refusing SQL that would leave state on a backend that other clients share.
//!
//! A request that the server is sure to refuse takes its place, so an open transaction fails as it
//! does at any error. Only the words of the error are changed on the way back.

use bytes::BytesMut;

use super::put_frame;
use crate::postgres::protocol::frames::strings;
use crate::postgres::protocol::server_error::SESSION_STATE_REFUSED;

const SYNTAX_ERROR: &[u8] = b"C42601";
const MESSAGE: &str = "mendpool refuses session state behind a pooler in transaction mode, where \
    other clients would get it. Use SET LOCAL, a scope's `set`, ALTER ROLE ... SET, \
    pg_advisory_xact_lock or ON COMMIT DROP. If each connection keeps its backend, declare \
    Pooler::Session or Pooler::None";

pub(super) fn put_failing_request(out: &mut BytesMut) {
    put_frame(out, b'Q', &[b"mendpool refused to send session state\0"]);
}

/// Any other error is news about the connection, which must not be hidden.
pub(super) fn is_expected(error: &[u8]) -> bool {
    strings(error).any(|field| field == SYNTAX_ERROR)
}

/// It names a file, a line and a routine, since it proves as much as an error of the server's.
pub(super) fn put_error(out: &mut BytesMut) {
    let fields =
        format!("SERROR\0VERROR\0C0A000\0M{MESSAGE}\0Fmendpool\0L0\0R{SESSION_STATE_REFUSED}\0\0");
    put_frame(out, b'E', &[fields.as_bytes()]);
}
