//! Reading and writing the protocol's messages.

use std::borrow::Cow;

/// A tag, and a length that counts itself.
pub(super) const HEADER: usize = 5;
pub(super) const SYNC: &[u8] = b"S\0\0\0\x04";
pub(super) const FLUSH: &[u8] = b"H\0\0\0\x04";
/// For `put_run`.
pub(super) const NO_VALUES: &[u8] = &[0; 7];

/// Cuts the server's bytes into frames, however they were split.
#[derive(Default)]
pub(super) struct Reader {
    /// The start of a frame.
    partial: Vec<u8>,
    /// Bytes that are still to come of a row.
    row_left: usize,
    /// Half a row would leave no room for an error, if the rest never came.
    pub(super) gathers_rows: bool,
}

/// Each has its header, and is borrowed unless it spans two reads.
pub(super) enum Piece<'a> {
    /// All or a part of a row or of COPY data, which can be too large to gather.
    Row(Cow<'a, [u8]>),
    Frame(Cow<'a, [u8]>),
}

impl Reader {
    pub(super) fn is_in_row(&self) -> bool {
        self.row_left > 0
    }

    /// Takes some of `bytes`. `None` if those complete nothing.
    pub(super) fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<Piece<'a>> {
        let is_row = |frame: &[u8]| matches!(frame[0], b'D' | b'd');
        let may_split = !self.gathers_rows;
        if self.row_left == 0
            && self.partial.is_empty()
            && let Some(length) = frame_len(bytes)
        {
            if is_row(bytes) && (may_split || length <= bytes.len()) {
                self.row_left = length;
            } else if let Some(frame) = bytes.split_off(..length) {
                return Some(Piece::Frame(frame.into()));
            }
        }
        let mut take = |most: usize| bytes.split_off(..most.min(bytes.len()));
        if self.row_left > 0 {
            let row = take(self.row_left)?;
            self.row_left -= row.len();
            return Some(Piece::Row(row.into()));
        }
        let wanted = frame_len(&self.partial).unwrap_or(HEADER) - self.partial.len();
        self.partial.extend_from_slice(take(wanted)?);
        let length = frame_len(&self.partial)?;
        if is_row(&self.partial) && (may_split || length == self.partial.len()) {
            self.row_left = length - self.partial.len();
            return Some(Piece::Row(std::mem::take(&mut self.partial).into()));
        }
        (length == self.partial.len())
            .then(|| Piece::Frame(std::mem::take(&mut self.partial).into()))
    }
}

/// The length of the frame that `bytes` begin with, once its header is there.
fn frame_len(bytes: &[u8]) -> Option<usize> {
    let &[_, length @ ..] = bytes.first_chunk::<HEADER>()?;
    Some(HEADER + (u32::from_be_bytes(length) as usize).saturating_sub(4))
}

/// The tag and the body of each frame that is complete.
pub(super) fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || bytes.split_off(..frame_len(bytes)?))
        .map(|frame| (frame[0], &frame[HEADER..]))
}

/// The driver's frames up to a Sync or a Query. COPY data, a password and Terminate stand alone.
pub(super) fn requests(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut length = 0;
        frames(bytes).find(|(tag, body)| {
            length += HEADER + body.len();
            matches!(tag, b'S' | b'Q' | b'd' | b'p' | b'X')
        })?;
        bytes.split_off(..length)
    })
}

/// The NUL-terminated strings at the start of a body.
pub(super) fn strings(body: &[u8]) -> impl Iterator<Item = &[u8]> {
    body.split(|&byte| byte == 0)
}

pub(super) fn string(body: &[u8], index: usize) -> &[u8] {
    strings(body).nth(index).unwrap_or_default()
}

pub(crate) fn query(sql: &str) -> Vec<u8> {
    frame(b'Q', &[sql.as_bytes(), b"\0"])
}

pub(super) fn is_query(request: &[u8], sql: &str) -> bool {
    request[0] == b'Q' && request[HEADER..].strip_suffix(b"\0") == Some(sql.as_bytes())
}

/// The reply to a request that returns no rows, less its ReadyForQuery.
pub(super) fn acknowledgement(request: &[u8], tag: &str) -> Vec<u8> {
    let replies = frames(request).map(|(kind, _)| match kind {
        b'P' => frame(b'1', &[]),
        b'B' => frame(b'2', &[]),
        b'D' => frame(b'n', &[]),
        b'E' | b'Q' => frame(b'C', &[tag.as_bytes(), b"\0"]),
        _ => Vec::new(),
    });
    replies.flatten().collect()
}

pub(super) fn frame(tag: u8, body: &[&[u8]]) -> Vec<u8> {
    let mut frame = Vec::new();
    put_frame(&mut frame, tag, body);
    frame
}

pub(super) fn put_frame(out: &mut Vec<u8>, tag: u8, body: &[&[u8]]) {
    let length = 4 + body.iter().map(|part| part.len()).sum::<usize>();
    out.reserve(1 + length);
    out.push(tag);
    out.extend_from_slice(&(length as u32).to_be_bytes());
    body.iter().for_each(|part| out.extend_from_slice(part));
}

/// `types` is their number, and then the id of each.
pub(super) fn put_parse(name: &[u8], text: [&[u8]; 2], types: &[u8], out: &mut Vec<u8>) {
    put_frame(out, b'P', &[name, b"\0", text[0], text[1], b"\0", types]);
}

/// That is no error if there is no such statement.
pub(super) fn put_close(name: &[u8], out: &mut Vec<u8>) {
    put_frame(out, b'C', &[b"S", name, b"\0"]);
}

/// Parses and runs one that has no parameters.
pub(super) fn put_statement(sql: impl AsRef<[u8]>, out: &mut Vec<u8>) {
    put_parse(b"", [sql.as_ref(), b""], &[0, 0], out);
    put_run(b"", NO_VALUES, out);
}

/// Binds a statement to the unnamed portal, and executes it. `values` is the Bind from the end of
/// the statement's name on.
pub(super) fn put_run(name: &[u8], values: &[u8], out: &mut Vec<u8>) {
    put_frame(out, b'B', &[b"\0", name, values]);
    put_frame(out, b'E', &[&[0; 5]]);
}
