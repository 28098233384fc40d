//! The TCP or Unix socket beneath TLS, and its options.

use std::io::{self, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::{Address, TcpSettings};

/// Enough reads to get a whole TLS record. The limit keeps a server that never stops sending from
/// holding up the task.
const FORCED_READS: u8 = 16;

/// Lets the pool change and watch a socket that TLS and the driver now own.
#[derive(Debug, Default)]
pub(crate) struct SocketControl {
    bulk: AtomicBool,
    heard: AtomicBool,
    cut: AtomicBool,
    forced_reads: AtomicU8,
}

impl SocketControl {
    /// Turns `TCP_USER_TIMEOUT` off while set, from the socket's next read, write or flush. Linux
    /// also applies that timeout when the server stops reading, as it does if a COPY waits for a lock.
    pub fn set_bulk(&self, bulk: bool) {
        self.bulk.store(bulk, Relaxed);
    }

    /// While set, a few reads go to the kernel even if tokio says that there is nothing to read.
    /// tokio knows only what the socket's own runtime last saw, and that one may be blocked.
    pub fn set_forced(&self, forced: bool) {
        self.forced_reads
            .store(if forced { FORCED_READS } else { 0 }, Relaxed);
    }

    /// Whether any byte, or EOF, has arrived.
    pub fn heard(&self) -> bool {
        self.heard.load(Relaxed)
    }

    /// Whether the socket has met EOF or an error.
    pub(super) fn is_cut(&self) -> bool {
        self.cut.load(Relaxed)
    }
}

/// The TCP or Unix socket that a TLS connector is given to encrypt.
#[derive(Debug)]
pub struct Socket {
    io: Io,
    control: Arc<SocketControl>,
    user_timeout: Option<Duration>,
    /// The value of `control.bulk` that the socket's options reflect.
    bulk: bool,
}

#[derive(Debug)]
enum Io {
    Tcp(TcpStream),
    #[cfg(unix)]
    Unix(tokio::net::UnixStream),
}

macro_rules! forward {
    ($socket:ident.$method:ident($($argument:expr),*)) => {{
        let poll = match &mut $socket.io {
            Io::Tcp(io) => Pin::new(io).$method($($argument),*),
            #[cfg(unix)]
            Io::Unix(io) => Pin::new(io).$method($($argument),*),
        };
        $socket.note_failure(poll)
    }};
}

impl Socket {
    pub(super) async fn connect(
        address: &Address,
        tcp: &TcpSettings,
        control: Arc<SocketControl>,
    ) -> io::Result<Self> {
        let io = match address {
            Address::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                if tcp.keepalive {
                    SockRef::from(&stream).set_tcp_keepalive(&keepalive(tcp))?;
                }
                Io::Tcp(stream)
            }
            #[cfg(unix)]
            Address::Unix(path) => Io::Unix(tokio::net::UnixStream::connect(path).await?),
        };
        // A fall-back to the other encryption reuses the control, on a new socket.
        control.cut.store(false, Relaxed);
        let socket = Self {
            io,
            control,
            user_timeout: tcp.user_timeout,
            bulk: false,
        };
        socket.apply_user_timeout();
        Ok(socket)
    }

    fn follow_control(&mut self) {
        if self.control.bulk.load(Relaxed) != self.bulk {
            self.bulk = !self.bulk;
            self.apply_user_timeout();
        }
    }

    /// Best effort: some sandboxes lack the option, and a connection works without it.
    fn apply_user_timeout(&self) {
        if let Io::Tcp(stream) = &self.io
            && let Err(error) = set_user_timeout(stream, self.user_timeout.filter(|_| !self.bulk))
        {
            crate::shield::debug!(%error, "could not set TCP_USER_TIMEOUT");
        }
    }

    pub(super) fn raw(&self) -> SockRef<'_> {
        match &self.io {
            Io::Tcp(io) => io.into(),
            #[cfg(unix)]
            Io::Unix(io) => io.into(),
        }
    }

    fn note_failure<T>(&self, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if let Poll::Ready(Err(_)) = poll {
            self.control.cut.store(true, Relaxed);
        }
        poll
    }

    fn read_if_forced(&self, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Some(left) = self.control.forced_reads.load(Relaxed).checked_sub(1) else {
            return Poll::Pending;
        };
        self.control.forced_reads.store(left, Relaxed);
        match (&*self.raw()).read(buf.initialize_unfilled()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            result => self.note_failure(Poll::Ready(result.map(|read| buf.advance(read)))),
        }
    }
}

fn keepalive(tcp: &TcpSettings) -> TcpKeepalive {
    let mut keepalive = TcpKeepalive::new();
    if let Some(idle) = tcp.idle {
        keepalive = keepalive.with_time(idle);
    }
    #[cfg(any(
        target_os = "android",
        target_os = "freebsd",
        target_os = "illumos",
        target_os = "ios",
        target_os = "linux",
        target_os = "macos",
        target_os = "netbsd",
        target_os = "windows",
    ))]
    {
        if let Some(interval) = tcp.interval {
            keepalive = keepalive.with_interval(interval);
        }
        if let Some(probes) = tcp.probes {
            keepalive = keepalive.with_retries(probes);
        }
    }
    keepalive
}

#[cfg(any(target_os = "android", target_os = "linux"))]
fn set_user_timeout(stream: &TcpStream, timeout: Option<Duration>) -> io::Result<()> {
    SockRef::from(stream).set_tcp_user_timeout(timeout)
}

#[cfg(not(any(target_os = "android", target_os = "linux")))]
fn set_user_timeout(_: &TcpStream, _: Option<Duration>) -> io::Result<()> {
    Ok(())
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.follow_control();
        let room = buf.remaining();
        if forward!(self.poll_read(cx, buf))?.is_pending() {
            ready!(self.read_if_forced(buf))?;
        }
        if room > 0 {
            self.control.heard.store(true, Relaxed);
            if buf.remaining() == room {
                self.control.cut.store(true, Relaxed);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.follow_control();
        forward!(self.poll_write(cx, buf))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.follow_control();
        forward!(self.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_shutdown(cx))
    }
}
