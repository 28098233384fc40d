//! What lies beneath the tap: the stream itself or, behind a pooler, the stream through the adapter.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

use super::Session;
use crate::postgres::connect::transport::Stream;
use crate::postgres::protocol::{Adapter, Pooler};

pub(super) struct Line {
    pub(super) stream: Stream,
    session: Arc<Session>,
    has_started: bool,
    /// What has been rewritten, and the stream has not taken.
    unsent: BytesMut,
    /// For a probe that waits. Made in advance, since a turn may be taken outside any runtime.
    alarm: Pin<Box<Sleep>>,
}

impl Session {
    /// Does nothing on a direct connection.
    pub(super) fn adapt<R: Default>(&self, change: impl FnOnce(&mut Adapter) -> R) -> R {
        if !self.is_adapted() {
            return R::default();
        }
        let mut state = self.state.lock();
        state.adapter.as_deref_mut().map(change).unwrap_or_default()
    }

    fn is_adapted(&self) -> bool {
        self.server().pooler != Pooler::None
    }
}

impl Line {
    pub(super) fn new(stream: Stream, session: Arc<Session>) -> Self {
        Self {
            stream,
            session,
            has_started: false,
            unsent: BytesMut::new(),
            alarm: Box::pin(sleep_until(Instant::now())),
        }
    }

    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.session.is_adapted() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let before = buf.filled().len();
        loop {
            let reply = (self.session).adapt(|adapter| adapter.next_for_driver(buf.remaining()));
            if !reply.is_empty() {
                buf.put_slice(&reply);
                return Poll::Ready(Ok(()));
            }
            ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
            match &buf.filled()[before..] {
                [] => return Poll::Ready(Ok(())),
                bytes => (self.session).adapt(|adapter| adapter.received(bytes, Instant::now())),
            }
            buf.set_filled(before);
        }
    }

    /// A request that is held back needs no waking: the driver writes after each read.
    pub(super) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !std::mem::replace(&mut self.has_started, true) {
            self.unsent = startup_message(bytes, &self.session.settings().server_parameters);
            return Poll::Ready(Ok(bytes.len()));
        }
        if !self.session.is_adapted() {
            return Pin::new(&mut self.stream).poll_write(cx, bytes);
        }
        ready!(self.poll_flush(cx))?;
        match (self.session).adapt(|adapter| adapter.take_requests(bytes, Instant::now())) {
            0 => Poll::Pending,
            taken => Poll::Ready(Ok(taken)),
        }
    }

    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() || self.session.is_adapted() && self.refill(cx) {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written if written < self.unsent.len() => self.unsent.advance(written),
                _ => self.unsent = BytesMut::new(),
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Returns whether there is more to send, and sees to it that the driver is polled in time.
    fn refill(&mut self, cx: &mut Context<'_>) -> bool {
        let mut state = self.session.state.lock();
        let is_reading = state.traffic.reading;
        let Some(adapter) = &mut state.adapter else {
            return false;
        };
        let (unsent, probe_due) = adapter.next_for_server(Instant::now());
        // A driver that waits for a slow reader comes back by itself.
        let has_reply = adapter.has_reply() && is_reading;
        drop(state);
        self.unsent = unsent;
        let rings = probe_due.is_some_and(|due| {
            self.alarm.as_mut().reset(due);
            self.alarm.as_mut().poll(cx).is_ready()
        });
        if has_reply || rings {
            cx.waker().wake_by_ref();
        }
        !self.unsent.is_empty()
    }
}

/// The driver's, which it writes whole, with more parameters before the NUL that ends it.
fn startup_message(drivers: &[u8], parameters: &[(&str, String)]) -> BytesMut {
    let mut message = BytesMut::from(drivers.strip_suffix(b"\0").unwrap_or(drivers));
    for (name, value) in parameters {
        message.put_slice(format!("{name}\0{value}\0").as_bytes());
    }
    message.put_u8(0);
    let length = (message.len() as u32).to_be_bytes();
    if let Some(header) = message.first_chunk_mut() {
        *header = length;
    }
    message
}
