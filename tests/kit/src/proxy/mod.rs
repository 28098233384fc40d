pub(crate) mod handshake;
mod relay;

use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use crate::port::{self, Port};
use relay::Link;

/// What a [`Proxy`] does with a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Relays it to the target, or closes it if the target is down.
    Forward,
    /// Does not listen. The kernel refuses these attempts, so the proxy cannot count them.
    Refuse,
    /// Accepts it and never answers, whatever the mode becomes later.
    Hold,
    /// Reads the first message, and closes.
    CloseMidHandshake,
    /// Declines TLS, and answers the startup message with a FATAL error.
    Reject {
        code: &'static str,
        message: &'static str,
    },
}

/// How much [`Proxy::withhold_request`] keeps from the server.
#[derive(Clone, Copy, Debug)]
pub enum Withheld {
    FromNeedle,
    /// Also what the client wrote along with it.
    WholePiece,
}

/// A loopback address whose target can change, and whose network can fail.
///
/// It runs on its own thread, whatever the test's runtime is doing. So wait for a counter
/// with [`eventually`](crate::eventually).
pub struct Proxy {
    port: Port,
    state: Shared,
    listener: Mutex<Option<(Arc<TcpListener>, AbortHandle)>>,
    /// Taken only by `drop`.
    runtime: Option<Runtime>,
}

type Shared = Arc<Mutex<State>>;

struct State {
    /// New connections take them in turn.
    targets: Vec<SocketAddr>,
    mode: Mode,
    connect_delay: Duration,
    latency: Duration,
    needle: Option<(Vec<u8>, Tampering)>,
    connections: Vec<Connection>,
    attempts: Vec<Instant>,
    open: usize,
    most_open: usize,
    bytes_to_server: usize,
    packets_to_server: usize,
    terminates: usize,
}

/// What happens to the reply to the request that has the needle.
#[derive(Clone, Copy)]
enum Tampering {
    Drop,
    HoldUntilClose,
    ReplaceWithError(&'static str),
    RefuseRequest(&'static str),
    WithholdRequest(Withheld, Option<Duration>),
}

struct Connection {
    silenced: watch::Sender<bool>,
    task: AbortHandle,
}

impl Proxy {
    /// Starts forwarding to `target`.
    pub async fn start(target: SocketAddr) -> Self {
        let state = State {
            targets: vec![target],
            mode: Mode::Forward,
            connect_delay: Duration::ZERO,
            latency: Duration::ZERO,
            needle: None,
            connections: Vec::new(),
            attempts: Vec::new(),
            open: 0,
            most_open: 0,
            bytes_to_server: 0,
            packets_to_server: 0,
            terminates: 0,
        };
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build();
        let proxy = Self {
            port: Port::reserve(),
            state: Arc::new(Mutex::new(state)),
            listener: Mutex::default(),
            runtime: Some(runtime.expect("start the proxy's runtime")),
        };
        proxy.on_connect(Mode::Forward);
        proxy
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn url(&self) -> String {
        crate::cluster::url(self.addr())
    }

    /// Sends new connections elsewhere, as a change of DNS would.
    pub fn point_to(&self, target: SocketAddr) {
        self.deal_to(&[target]);
    }

    /// Sends new connections to each of these in turn, as a load balancer would.
    pub fn deal_to(&self, targets: &[SocketAddr]) {
        self.state.lock().targets = targets.to_vec();
    }

    /// Sets what happens to new connections. Open ones are not affected.
    pub fn on_connect(&self, mode: Mode) {
        let mut listener = self.listener.lock();
        if mode != Mode::Refuse {
            self.state.lock().mode = mode;
            listener.get_or_insert_with(|| self.listen());
        } else if let Some((socket, task)) = listener.take() {
            task.abort();
            // On Linux this takes effect at once, before the task lets go of the socket.
            let _ = SockRef::from(&*socket).shutdown(Shutdown::Both);
        }
    }

    /// Keeps each new connection waiting this long after accepting it.
    pub fn connect_delay(&self, delay: Duration) {
        self.state.lock().connect_delay = delay;
    }

    /// Delays all bytes this long in each direction, so a round trip takes twice that.
    pub fn latency(&self, one_way: Duration) {
        self.state.lock().latency = one_way;
    }

    /// From now on the open connections acknowledge bytes, but pass on no byte and no close.
    pub fn black_hole(&self) {
        for connection in &self.state.lock().connections {
            connection.silenced.send_replace(true);
        }
    }

    /// Closes all open connections, black-holed and held ones too.
    pub fn cut(&self) {
        let connections = std::mem::take(&mut self.state.lock().connections);
        for connection in connections {
            connection.silenced.send_replace(true);
            connection.task.abort();
        }
    }

    /// Lets the server finish the next request that contains `needle`, and closes that
    /// connection in place of the reply.
    ///
    /// A prepared statement's text travels when it is prepared, not when it runs: to lose the
    /// reply to its run, give the value of one of its parameters.
    pub fn drop_reply_to(&self, needle: &[u8]) {
        self.tamper(needle, Tampering::Drop);
    }

    /// The same, but the connection lives on, and the client gets an ERROR of the proxy's own.
    pub fn replace_reply_to(&self, needle: &[u8], code: &'static str) {
        self.tamper(needle, Tampering::ReplaceWithError(code));
    }

    /// The same, but all that the server sends from then on comes in one piece, once it closes.
    pub fn hold_reply_to(&self, needle: &[u8]) {
        self.tamper(needle, Tampering::HoldUntilClose);
    }

    /// When the client next writes `needle`, answers the first request of that write with an ERROR
    /// of the proxy's own. The server runs the SQL `instead`, and then the other requests.
    pub fn refuse_first_request_with(&self, needle: &[u8], instead: &'static str) {
        self.tamper(needle, Tampering::RefuseRequest(instead));
    }

    /// Closes the client's side when it next sends `needle`. The server's side stays open, and gets
    /// that request after `delay`, or never.
    pub fn withhold_request(&self, needle: &[u8], part: Withheld, delay: Option<Duration>) {
        self.tamper(needle, Tampering::WithholdRequest(part, delay));
    }

    fn tamper(&self, needle: &[u8], how: Tampering) {
        assert!(!needle.is_empty(), "the needle is empty");
        self.state.lock().needle = Some((needle.to_vec(), how));
    }

    /// How many connections were accepted.
    pub fn attempts(&self) -> usize {
        self.state.lock().attempts.len()
    }

    /// When each of them was accepted.
    pub fn attempt_times(&self) -> Vec<Instant> {
        self.state.lock().attempts.clone()
    }

    /// How many of them neither the client nor the proxy has closed.
    pub fn open(&self) -> usize {
        self.state.lock().open
    }

    /// The most that were open at once.
    pub fn most_open(&self) -> usize {
        self.state.lock().most_open
    }

    /// How many bytes clients have sent, including those that went into a black hole.
    pub fn bytes_to_server(&self) -> usize {
        self.state.lock().bytes_to_server
    }

    /// In how many pieces they came: at least one for each round trip.
    pub fn packets_to_server(&self) -> usize {
        self.state.lock().packets_to_server
    }

    /// How many connections ended with a Terminate message as the client's last bytes.
    pub fn terminates(&self) -> usize {
        self.state.lock().terminates
    }

    fn listen(&self) -> (Arc<TcpListener>, AbortHandle) {
        let _context = self.runtime.as_ref().map(Runtime::enter);
        let listener = port::bind(self.addr()).and_then(|socket| {
            socket.listen(1024)?;
            socket.set_nonblocking(true)?;
            TcpListener::from_std(socket.into())
        });
        let listener = Arc::new(listener.expect("listen on the proxy's port"));
        let task = tokio::spawn(accept(listener.clone(), self.state.clone()));
        (listener, task.abort_handle())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.on_connect(Mode::Refuse);
        self.cut();
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn accept(listener: Arc<TcpListener>, shared: Shared) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(1)).await;
            continue;
        };
        let silenced = watch::Sender::new(false);
        let link = Link::new(shared.clone(), silenced.clone());
        let mut state = shared.lock();
        let target = state.targets[state.attempts.len() % state.targets.len()];
        state.attempts.push(Instant::now());
        let serve = link.serve(client, state.mode, target, state.connect_delay);
        let task = tokio::spawn(serve).abort_handle();
        state
            .connections
            .retain(|connection| !connection.task.is_finished());
        state.connections.push(Connection { silenced, task });
    }
}
