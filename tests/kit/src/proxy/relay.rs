//! One connection through the proxy.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Notify, mpsc, watch};

use super::{Mode, Shared, Tampering, Withheld, handshake};
use crate::frames::{self, ends_request, frames};

const TERMINATE: &[u8] = b"X\0\0\0\x04";
const CHUNK_BYTES: usize = 64 * 1024;
/// Far more than a test has in flight, yet a bound on memory if the receiver stalls.
const CHUNKS_IN_FLIGHT: usize = 8192;

/// Bytes on their way. An empty chunk is the sender's close.
struct Chunk {
    due: Instant,
    bytes: Vec<u8>,
}

pub(super) struct Link {
    state: Shared,
    silenced: watch::Sender<bool>,
    /// Set once the needle has gone by.
    tampering: Mutex<Option<Tampering>>,
    answered: Notify,
}

/// Keeps the counters for as long as the client's side is open.
struct Meter {
    state: Shared,
    last_bytes: Vec<u8>,
}

impl Link {
    pub(super) fn new(state: Shared, silenced: watch::Sender<bool>) -> Self {
        Self {
            state,
            silenced,
            tampering: Mutex::default(),
            answered: Notify::new(),
        }
    }

    pub(super) async fn serve(
        self,
        mut client: TcpStream,
        mode: Mode,
        target: SocketAddr,
        delay: Duration,
    ) -> io::Result<()> {
        let mut meter = Meter::new(self.state.clone());
        client.set_nodelay(true)?;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        match mode {
            Mode::Forward => {
                self.relay(client, TcpStream::connect(target).await?, meter)
                    .await
            }
            Mode::Refuse => Ok(()),
            Mode::Hold => {
                let mut buffer = [0; 1024];
                while let length @ 1.. = client.read(&mut buffer).await? {
                    meter.count(&buffer[..length]);
                }
                Ok(())
            }
            Mode::CloseMidHandshake => handshake::read_message(&mut client).await.map(drop),
            Mode::Reject { code, message } => handshake::reject(&mut client, code, message).await,
        }
    }

    async fn relay(
        &self,
        mut client: TcpStream,
        mut server: TcpStream,
        meter: Meter,
    ) -> io::Result<()> {
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let (requests, queued_requests) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (replies, queued_replies) = mpsc::channel(CHUNKS_IN_FLIGHT);
        tokio::join!(
            self.read_requests(from_client, requests, replies.downgrade(), meter),
            self.deliver(queued_requests, to_server),
            self.read_replies(from_server, replies),
            self.deliver(queued_replies, to_client),
        );
        Ok(())
    }

    async fn read_requests(
        &self,
        mut client: ReadHalf<'_>,
        queue: mpsc::Sender<Chunk>,
        replies: mpsc::WeakSender<Chunk>,
        mut meter: Meter,
    ) {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let length = tokio::select! {
                read = client.read(&mut buffer) => read.unwrap_or(0),
                // A reply was dropped, so act as if the client had closed. Even if that reply was to
                // an earlier request, the server runs all that it has been sent before it closes.
                () = self.answered.notified() => 0,
            };
            let bytes = &buffer[..length];
            meter.count(bytes);
            let found = self.find_needle(bytes);
            if let Some((at, Tampering::WithholdRequest(part, delay))) = found {
                let (passed, withheld) = match part {
                    Withheld::FromNeedle => bytes.split_at(at),
                    Withheld::WholePiece => bytes.split_at(0),
                };
                if let Some(replies) = replies.upgrade() {
                    self.enqueue(&replies, &[]).await;
                }
                if !passed.is_empty() {
                    self.enqueue(&queue, passed).await;
                }
                tokio::time::sleep(delay.unwrap_or(Duration::MAX)).await;
                self.enqueue(&queue, withheld).await;
                // A pooler would drop a request whose client closes right behind it.
                self.answered.notified().await;
                self.enqueue(&queue, &[]).await;
                return;
            }
            let bytes = match found {
                Some((_, Tampering::RefuseRequest(instead))) => {
                    *self.tampering.lock() = Some(Tampering::ReplaceWithError("58000"));
                    &with_first_request(instead, bytes)
                }
                _ => bytes,
            };
            if !self.enqueue(&queue, bytes).await {
                return;
            }
        }
    }

    /// Where in `bytes` it is. From then on this connection is tampered with.
    fn find_needle(&self, bytes: &[u8]) -> Option<(usize, Tampering)> {
        let mut state = self.state.lock();
        let (needle, how) = state.needle.as_ref().filter(|_| !*self.silenced.borrow())?;
        let found = (bytes.windows(needle.len()).position(|w| w == needle)?, *how);
        state.needle = None;
        *self.tampering.lock() = Some(found.1);
        Some(found)
    }

    async fn read_replies(&self, mut server: ReadHalf<'_>, queue: mpsc::Sender<Chunk>) {
        let (mut buffer, mut held) = (vec![0; CHUNK_BYTES], Vec::new());
        loop {
            let length = server.read(&mut buffer).await.unwrap_or(0);
            held.extend(&buffer[..length]);
            let tampering = self.tampering.lock().filter(|_| length > 0);
            match tampering {
                Some(Tampering::Drop | Tampering::WithholdRequest(..)) => {
                    held.clear();
                    self.answered.notify_one();
                }
                Some(Tampering::HoldUntilClose) => continue,
                Some(Tampering::ReplaceWithError(code)) => match replaced(&held, code) {
                    Some(reply) => (held, *self.tampering.lock()) = (reply, None),
                    None => continue,
                },
                Some(Tampering::RefuseRequest(_)) | None => {}
            }
            if !held.is_empty() && !self.enqueue(&queue, &std::mem::take(&mut held)).await {
                return;
            }
            if length == 0 {
                self.enqueue(&queue, &[]).await;
                return;
            }
        }
    }

    /// Says whether more can follow.
    async fn enqueue(&self, queue: &mpsc::Sender<Chunk>, bytes: &[u8]) -> bool {
        let latency = self.state.lock().latency;
        if latency.is_zero() {
            // Wait for an empty queue, so that a slow receiver holds back the sender.
            let _ = queue.reserve_many(CHUNKS_IN_FLIGHT).await;
        }
        let chunk = Chunk {
            due: Instant::now() + latency,
            bytes: bytes.to_vec(),
        };
        queue.send(chunk).await.is_ok() && !bytes.is_empty()
    }

    async fn deliver(&self, mut queue: mpsc::Receiver<Chunk>, mut receiver: WriteHalf<'_>) {
        let forward = async {
            while let Some(chunk) = queue.recv().await {
                sleep_precisely_until(chunk.due).await;
                if chunk.bytes.is_empty() {
                    return receiver.shutdown().await;
                }
                receiver.write_all(&chunk.bytes).await?;
            }
            Ok(())
        };
        let mut silenced = self.silenced.subscribe();
        tokio::select! {
            biased;
            _ = silenced.wait_for(|silenced| *silenced) => {}
            _ = forward => return,
        }
        while queue.recv().await.is_some() {}
    }
}

/// `requests` with the simple query `sql` in place of the first.
fn with_first_request(sql: &str, requests: &[u8]) -> Vec<u8> {
    let last = frames(requests).find(|(_, frame)| ends_request(frame));
    let rest = last.map_or(requests.len(), |(at, frame)| at + frame.len());
    [&frames::query(sql), &requests[rest..]].concat()
}

/// `replies` with an ERROR in place of the first that has any work in it, once that is complete.
fn replaced(replies: &[u8], code: &str) -> Option<Vec<u8>> {
    // ReadyForQuery and CloseComplete answer a probe and the closing of a statement: not work.
    let mut rest = frames(replies).skip_while(|(_, frame)| matches!(frame[0], b'Z' | b'3'));
    let (work, _) = rest.next()?;
    let (ready, _) = rest.find(|(_, frame)| frame[0] == b'Z')?;
    let error = frames::error("ERROR", code, "the proxy lost track");
    Some([&replies[..work], &error, &replies[ready..]].concat())
}

/// Tokio's timers round up to whole milliseconds, which would double a short latency.
async fn sleep_precisely_until(due: Instant) {
    if due > Instant::now() {
        let sleep = move || std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let _ = tokio::task::spawn_blocking(sleep).await;
    }
}

impl Meter {
    fn new(state: Shared) -> Self {
        {
            let mut state = state.lock();
            state.open += 1;
            state.most_open = state.most_open.max(state.open);
        }
        Self {
            state,
            last_bytes: Vec::new(),
        }
    }

    fn count(&mut self, bytes: &[u8]) {
        let mut state = self.state.lock();
        state.bytes_to_server += bytes.len();
        state.packets_to_server += 1;
        self.last_bytes
            .extend(&bytes[bytes.len().saturating_sub(TERMINATE.len())..]);
        self.last_bytes
            .drain(..self.last_bytes.len().saturating_sub(TERMINATE.len()));
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.open -= 1;
        state.terminates += usize::from(self.last_bytes == TERMINATE);
    }
}
