//! PostgreSQL's messages after the startup: a tag, a length and a body.

/// The complete frames at the start of `bytes`, each with its offset.
pub(crate) fn frames(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let at = next;
        let &[_, length @ ..] = bytes.get(at..)?.first_chunk::<5>()?;
        next += 1 + u32::from_be_bytes(length) as usize;
        Some((at, bytes.get(at..next)?))
    })
}

/// Removes the first frame, if it is complete.
pub(crate) fn take_frame(bytes: &mut Vec<u8>) -> Option<Vec<u8>> {
    let length = frames(bytes).next()?.1.len();
    Some(bytes.drain(..length).collect())
}

/// Whether the server answers this frame of a client's with a ReadyForQuery.
pub(crate) fn ends_request(frame: &[u8]) -> bool {
    matches!(frame[0], b'S' | b'Q')
}

pub(crate) fn query(sql: &str) -> Vec<u8> {
    frame(b'Q', format!("{sql}\0"))
}

/// An ErrorResponse as a proxy makes it up: with no file, line or routine.
pub(crate) fn error(severity: &str, code: &str, message: &str) -> Vec<u8> {
    let fields = format!("S{severity}\0V{severity}\0C{code}\0M{message}\0\0");
    frame(b'E', &fields)
}

pub(crate) fn frame(tag: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    let length = (body.len() as u32 + 4).to_be_bytes();
    [&[tag], &length[..], body].concat()
}
