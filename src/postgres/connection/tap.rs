//! The stream that the driver is given. It carries bytes between the driver, the machine and the socket.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use super::Session;
use crate::postgres::connect::transport::Stream;

pub(super) struct Tap {
    stream: Stream,
    session: Arc<Session>,
    has_started: bool,
    /// What the machine has given, until the stream has taken it all, and how much it has taken.
    unsent: Vec<u8>,
    taken: usize,
    is_shut_down: bool,
}

impl Tap {
    pub(super) fn new(stream: Stream, session: Arc<Session>) -> Self {
        Self {
            stream,
            session,
            has_started: false,
            unsent: Vec::new(),
            taken: 0,
            is_shut_down: false,
        }
    }

    /// Ready once the stream has all that the machine has for it.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut written = 0;
        loop {
            let mut state = self.session.state.lock();
            if !state.may_send() {
                let machine = &state.machine;
                let has_news = machine.has_bytes_for_driver() || !machine.lingers();
                if state.end.is_some() && state.traffic.reading && has_news {
                    cx.waker().wake_by_ref();
                }
                // A driver that lingers must not keep the backend waiting.
                let lingers = machine.lingers();
                drop(state);
                if lingers {
                    self.stream = Stream::Closed;
                }
                return Poll::Ready(Ok(()));
            }
            state.traffic.wrote(written);
            if self.taken == self.unsent.len() {
                state.machine.reuse(std::mem::take(&mut self.unsent));
                self.taken = 0;
                if state.machine.deadline().is_some() {
                    state.machine.tick(Instant::now());
                    self.session.set_alarm(state.machine.deadline());
                }
                self.unsent = state.machine.take_for_server();
                state.traffic.will_write(self.unsent.len());
                // A driver that waits for a slow reader comes back by itself.
                if state.machine.has_bytes_for_driver() && state.traffic.reading {
                    cx.waker().wake_by_ref();
                }
            }
            self.session.socket.set_bulk(state.traffic.bulk_bytes() > 0);
            let is_blocked = state.traffic.write_blocked;
            drop(state);
            if self.unsent.is_empty() {
                if is_blocked {
                    ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
                    self.session.state.lock().traffic.write_blocked = false;
                }
                return Poll::Ready(Ok(()));
            }
            written =
                ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent[self.taken..]))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.taken += written;
        }
    }
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        loop {
            let mut state = self.session.state.lock();
            state.give_to_driver(buf);
            if buf.filled().len() > before || state.end.is_some() && !state.machine.lingers() {
                return Poll::Ready(Ok(()));
            }
            if state.end.is_some() || state.machine.awaits_verdict() {
                state.traffic.reading = state.end.is_some();
                return Poll::Pending;
            }
            let write_failed = state.traffic.write_failure.is_some();
            drop(state);
            if write_failed {
                self.session.socket.set_forced(true);
            }
            // Faults are acted on in `update`, before the driver can pass an error to its caller.
            match Pin::new(&mut self.stream).poll_read(cx, buf) {
                Poll::Pending if !write_failed => {
                    self.session.state.lock().traffic.reading = true;
                    return Poll::Pending;
                }
                Poll::Ready(Err(error)) => {
                    if !self.session.update(|state| state.lost(&error.to_string())) {
                        return Poll::Ready(Err(error));
                    }
                }
                _ if buf.filled().len() == before => {
                    (self.session).update(|state| state.lost("the server closed the connection"));
                }
                _ => {
                    let passed =
                        (self.session).update(|state| state.received(&buf.filled()[before..]));
                    buf.set_filled(before + passed);
                }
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
        // A slow socket must hold up the driver, or a COPY would pile up here.
        if !self.unsent.is_empty() {
            ready!(self.as_mut().poll_flush(cx))?;
        }
        let has_started = std::mem::replace(&mut self.has_started, true);
        let parameters = &self.session.settings().server_parameters;
        self.session.update(|state| match has_started {
            true => state.machine.send(bytes, Instant::now()),
            false => state.machine.start(&startup_message(bytes, parameters)),
        });
        Poll::Ready(Ok(bytes.len()))
    }

    /// An error is kept from the driver, which would end at once. It must first read the server's
    /// last words, which may acknowledge a commit, or say that nothing ran.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Err(error) = ready!(self.poll_send(cx)) {
            let mut state = self.session.state.lock();
            state.traffic.write_failure = Some(error.to_string());
            state.machine.is_write_closed = true;
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    /// Waits for the server to close its side, which it does when the backend is gone.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut_down {
            ready!(Pin::new(&mut self.stream).poll_shutdown(cx))?;
            self.is_shut_down = true;
        }
        let mut space = [0; 64];
        loop {
            let mut ignored = ReadBuf::new(&mut space);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut ignored))?;
            if ignored.filled().is_empty() {
                self.session.state.lock().traffic.closed_politely = true;
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl TlsStream for Tap {
    fn channel_binding(&self) -> ChannelBinding {
        self.stream.channel_binding()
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

/// The driver's, which it writes whole, with more parameters before the NUL that ends it.
fn startup_message(drivers: &[u8], parameters: &[(&str, String)]) -> Vec<u8> {
    let mut message = drivers.strip_suffix(b"\0").unwrap_or(drivers).to_vec();
    for (name, value) in parameters {
        message.extend(format!("{name}\0{value}\0").bytes());
    }
    message.push(0);
    let length = (message.len() as u32).to_be_bytes();
    if let Some(header) = message.first_chunk_mut() {
        *header = length;
    }
    message
}
