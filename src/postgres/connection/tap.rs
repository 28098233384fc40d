//! The stream that the driver is given: the real one, with the scanner listening in.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use super::Session;
use super::line::Line;
use super::state::State;
use crate::postgres::connect::transport::Stream;

pub(super) struct Tap {
    line: Line,
    session: Arc<Session>,
    shut_down: bool,
}

impl Tap {
    pub(super) fn new(stream: Stream, session: Arc<Session>) -> Self {
        Self {
            line: Line::new(stream, session.clone()),
            session,
            shut_down: false,
        }
    }

    /// Faults are acted on here, before the driver can pass the error to its caller.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        self.session.update(|state| {
            let result = change(state);
            self.session.socket.set_bulk(state.bulk_bytes() > 0);
            result
        })
    }

    /// Keeps the error from the driver, which would end at once. It must first read the server's
    /// last words, which may acknowledge a commit, or say that nothing ran.
    fn write_failed(&self, error: &io::Error, cx: &Context<'_>) {
        self.update(|state| state.traffic.write_failure = Some(error.to_string()));
        cx.waker().wake_by_ref();
    }
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.session.state.lock();
        if state.end.is_some() {
            let farewell = &mut state.traffic.farewell;
            buf.put_slice(&farewell.split_to(farewell.len().min(buf.remaining())));
            return Poll::Ready(Ok(()));
        }
        let write_failed = state.traffic.write_failure.is_some();
        drop(state);
        if write_failed {
            self.session.socket.set_forced(true);
        }
        let before = buf.filled().len();
        let poll = self.line.poll_read(cx, buf);
        match (poll, &buf.filled()[before..]) {
            (Poll::Pending, _) if !write_failed => {
                self.session.state.lock().traffic.reading = true;
                Poll::Pending
            }
            (Poll::Ready(Err(error)), _) => {
                self.update(|state| state.lost(&error.to_string()));
                Poll::Ready(Err(error))
            }
            (_, []) => {
                self.update(|state| state.lost("the server closed the connection"));
                Poll::Ready(Ok(()))
            }
            (_, bytes) if self.update(|state| state.received(bytes)) => Poll::Ready(Ok(())),
            _ => {
                buf.set_filled(before);
                self.poll_read(cx, buf)
            }
        }
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.session.state.lock().may_send() {
            return Poll::Ready(Ok(bytes.len()));
        }
        let poll = self.line.poll_write(cx, bytes).map(|result| {
            result.unwrap_or_else(|error| {
                self.write_failed(&error, cx);
                // They count as sent, since TLS may have got some of them out before it failed.
                bytes.len()
            })
        });
        self.update(|state| {
            state.traffic.write_blocked = true;
            if let Poll::Ready(written) = poll {
                state.sent(bytes.get(..written).unwrap_or(bytes));
            }
        });
        poll.map(Ok)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = self.session.state.lock();
        // An adapter may have a probe to send.
        if !state.may_send() || !state.traffic.write_blocked && state.adapter.is_none() {
            return Poll::Ready(Ok(()));
        }
        drop(state);
        match ready!(self.line.poll_flush(cx)) {
            Ok(()) => self.session.state.lock().traffic.write_blocked = false,
            Err(error) => self.write_failed(&error, cx),
        }
        Poll::Ready(Ok(()))
    }

    /// Waits for the server to close its side, which it does when the backend is gone.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.shut_down {
            ready!(Pin::new(&mut self.line.stream).poll_shutdown(cx))?;
            self.shut_down = true;
        }
        let closed =
            ready!(Pin::new(&mut self.line.stream).poll_read(cx, &mut ReadBuf::new(&mut [0])));
        self.session.state.lock().traffic.closed_politely = closed.is_ok();
        Poll::Ready(closed)
    }
}

impl TlsStream for Tap {
    fn channel_binding(&self) -> ChannelBinding {
        self.line.stream.channel_binding()
    }
}

/// TLS is already in place beneath the tap. This lets the driver see its channel binding.
pub(super) struct AlreadyEncrypted;

impl TlsConnect<Tap> for AlreadyEncrypted {
    type Stream = Tap;
    type Error = Infallible;
    type Future = Ready<Result<Tap, Infallible>>;

    fn connect(self, tap: Tap) -> Self::Future {
        ready(Ok(tap))
    }
}
