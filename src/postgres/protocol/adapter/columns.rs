//! A statement that is parsed at each run may return other columns than the driver expects.
//!
//! The server can be made to refuse another number of them. Any other change shows only in the
//! reply, when the statement has been sent.

use bytes::{BufMut, BytesMut};

use super::{SYNC, frame, put_frame};
use crate::postgres::protocol::frames::strings;
use crate::postgres::protocol::server_error::{COLUMNS_CHANGED, COLUMNS_MISCOUNTED};

/// The statement that yields the [`HeldRows`]. It never reaches the server.
pub(crate) const HELD_ROWS_TEXT: &str = "/* mendpool: the rows that were held back */";
/// How the driver ends a Bind: one format for all columns, which is binary.
const ALL_BINARY: &[u8] = &[0, 1, 0, 1];
const BINARY: [u8; 2] = [0, 1];

/// The result of a statement that has run, and whose columns have changed. Running it again could
/// repeat a write. So the driver gets the reply without the rows, and then gets those as the result
/// of a statement of their own, whose types it can look up with nothing in the way.
#[derive(Default)]
pub(super) struct HeldRows {
    /// The body of their RowDescription, once there are any.
    pub(super) columns: Box<[u8]>,
    pub(super) frames: BytesMut,
}

impl HeldRows {
    /// The reply to preparing their statement.
    pub(super) fn describe(&self) -> BytesMut {
        let mut reply = frame(b'1', &[]);
        put_frame(&mut reply, b't', &[&[0, 0]]);
        put_frame(&mut reply, b'T', &[&self.columns]);
        reply
    }
}

/// Whether two RowDescriptions have the same names and types. A table may have been made anew.
pub(super) fn agree(one: &[u8], other: &[u8]) -> bool {
    names_and_types(one).eq(names_and_types(other))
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

/// The end of a Bind without its format, and a format for each column to take its place. The server
/// checks their number before it runs anything, unless it is one.
pub(super) fn with_format_for_each<'a>(
    bind: &'a [u8],
    description: &[u8],
) -> Option<(&'a [u8], Vec<u8>)> {
    let count = *description.first_chunk()?;
    let formats = BINARY.repeat(u16::from_be_bytes(count).into());
    Some((
        bind.strip_suffix(ALL_BINARY)?,
        [&count[..], &formats].concat(),
    ))
}

/// A request that the server refuses for its number of columns, which fails the transaction.
pub(super) fn put_miscounted_request(out: &mut BytesMut) {
    put_frame(
        out,
        b'P',
        &[b"\0SELECT 'a statement has changed its columns'\0\0\0"],
    );
    put_frame(out, b'B', &[b"\0\0", &[0, 0, 0, 0, 0, 2], &BINARY, &BINARY]);
    out.put_slice(SYNC);
}

pub(super) fn is_miscount(error: &[u8]) -> bool {
    strings(error).any(|field| field.strip_prefix(b"R") == Some(COLUMNS_MISCOUNTED.as_bytes()))
}

/// The server's refusal, with the code and the words that it has for a named statement.
pub(super) fn as_stale_plan(error: &[u8]) -> Vec<u8> {
    let fields = strings(error).map(|field| match field.first() {
        Some(b'C') => &b"C0A000"[..],
        Some(b'M') => b"Mcached plan must not change result type",
        _ => field,
    });
    fields.collect::<Vec<_>>().join(&0)
}

pub(super) fn put_farewell(out: &mut BytesMut) {
    let fields = format!(
        "SFATAL\0VFATAL\0C08007\0R{COLUMNS_CHANGED}\0Mmendpool ended the connection: \
         the statement may have run, and its columns have changed since it was prepared\0\0"
    );
    put_frame(out, b'E', &[fields.as_bytes()]);
}
