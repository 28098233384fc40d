//! Cuts one direction of the stream into frames, however the bytes were split.

/// A tag, and a length that counts itself.
pub(super) const HEADER: usize = 5;
/// How much of a frame's body to keep: its start, all of it, or none.
pub(super) const START: usize = 4096;
pub(super) const WHOLE: usize = usize::MAX;
pub(super) const NOTHING: usize = 0;
/// How much is kept of a longer frame's end. An error names its file, line and routine last.
const TAIL: usize = 256;

pub(super) struct Frame<'a> {
    pub(super) tag: u8,
    /// As much of the body as was asked for.
    pub(super) body: &'a [u8],
    /// The end of a truncated body, and otherwise empty.
    pub(super) tail: &'a [u8],
    /// Of the whole body.
    pub(super) length: usize,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Frames {
    /// The header of a frame that has not fully arrived.
    header: [u8; HEADER],
    header_len: usize,
    body_seen: usize,
    kept: Vec<u8>,
    tail: Vec<u8>,
}

impl Frames {
    /// The client's first frame has no tag. It is given the tag 0.
    pub(super) fn after_missing_tag() -> Self {
        Self {
            header_len: 1,
            ..Self::default()
        }
    }

    pub(super) fn is_between_frames(&self) -> bool {
        self.header_len == 0
    }

    /// Calls `complete` for each frame that ends within `bytes`.
    pub(super) fn feed(
        &mut self,
        mut bytes: &[u8],
        keep: impl Fn(u8) -> usize,
        mut complete: impl FnMut(Frame<'_>),
    ) {
        if !self.is_between_frames() {
            bytes = self.feed_partial(bytes, &keep, &mut complete);
        }
        while let Some((header, rest)) = bytes.split_first_chunk()
            && let Some((body, rest)) = rest.split_at_checked(body_len(header))
        {
            let kept = keep(header[0]);
            complete(Frame {
                tag: header[0],
                body: &body[..body.len().min(kept)],
                tail: &body[tail_start(body.len(), kept)..],
                length: body.len(),
            });
            bytes = rest;
        }
        if !bytes.is_empty() {
            self.feed_partial(bytes, &keep, &mut complete);
        }
    }

    /// Takes in bytes of one frame, and returns those beyond it.
    fn feed_partial<'a>(
        &mut self,
        bytes: &'a [u8],
        keep: &impl Fn(u8) -> usize,
        complete: &mut impl FnMut(Frame<'_>),
    ) -> &'a [u8] {
        let (header, bytes) = bytes.split_at(bytes.len().min(HEADER - self.header_len));
        self.header[self.header_len..][..header.len()].copy_from_slice(header);
        self.header_len += header.len();
        if self.header_len < HEADER {
            return bytes;
        }
        let (tag, len) = (self.header[0], body_len(&self.header));
        let (body, rest) = bytes.split_at(bytes.len().min(len - self.body_seen));
        let kept = keep(tag);
        self.kept
            .extend_from_slice(&body[..body.len().min(kept - self.kept.len())]);
        let before_tail = tail_start(len, kept).saturating_sub(self.body_seen);
        self.tail
            .extend_from_slice(&body[body.len().min(before_tail)..]);
        self.body_seen += body.len();
        if self.body_seen == len {
            let Self { kept, tail, .. } = std::mem::take(self);
            complete(Frame {
                tag,
                body: &kept,
                tail: &tail,
                length: len,
            });
        }
        rest
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.kept.capacity() + self.tail.capacity()
    }
}

fn tail_start(length: usize, kept: usize) -> usize {
    match kept == START && length > START {
        true => length - TAIL,
        false => length,
    }
}

fn body_len(&[_, length @ ..]: &[u8; HEADER]) -> usize {
    (u32::from_be_bytes(length) as usize).saturating_sub(4)
}

/// The length of the frame that `bytes` begin with, once its header is there.
pub(super) fn frame_len(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|header| HEADER + body_len(header))
}

/// Each frame that is complete, with its header.
pub(super) fn whole_frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..frame_len(bytes)?))
}

/// The NUL-terminated strings at the start of a body.
pub(super) fn strings(body: &[u8]) -> impl Iterator<Item = &[u8]> {
    body.split(|&byte| byte == 0)
}
