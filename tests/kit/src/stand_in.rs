//! A small pooler that follows the known rules of those which the tests cannot install.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::frames::{ends_request, error, query, take_frame};
use crate::port::Port;
use crate::proxy::handshake::read_startup;
use crate::statement_cache::StatementCache;

const SYNC: &[u8] = b"S\0\0\0\x04";
const IDLE: &[u8] = b"Z\0\0\0\x05I";
const INVENTED_KEY: &[u8] = b"K\0\0\0\x0c\x7f\xff\xff\xffcode";

/// Whose rules to follow. All make up the process id. None tracks named statements, or
/// passes on a cancel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    /// Neon's proxy: a backend for each client.
    Neon,
    /// Odyssey in transaction mode. It reports a lost server as ERROR 08006, and hangs up.
    /// It keeps unnamed statements, as PgCat can too.
    Odyssey,
    /// PgDog in transaction mode. It refuses a simple Query that mixes `SET` with other commands.
    PgDog,
    /// Supavisor in transaction mode. While idle, it answers a packet that starts with Sync, and
    /// drops the rest of that packet.
    Supavisor,
    /// Up to 2.9.9 it also releases the backend at the first idle reply, and loses later ones.
    OldSupavisor,
}

impl Rules {
    fn answers_a_sync(self) -> bool {
        !matches!(self, Self::Odyssey | Self::PgDog)
    }
}

/// To PgDog, `RESET` is a `SET`, and `SET TRANSACTION` is not.
fn mixes_set(frame: &[u8]) -> bool {
    let text = String::from_utf8_lossy(&frame[5..]).to_uppercase();
    let statements = text.split([';', '\0']).map(str::trim);
    let are_sets: Vec<_> = (statements.filter(|sql| !sql.is_empty()))
        .map(|sql| {
            sql.starts_with("RESET ") || sql.starts_with("SET ") && !sql.contains("SET TRANSACTION")
        })
        .collect();
    frame[0] == b'Q' && are_sets.contains(&true) && are_sets.contains(&false)
}

pub struct StandIn {
    port: Port,
    shared: Arc<Shared>,
    _task: JoinSet<()>,
}

struct Shared {
    rules: Rules,
    target: SocketAddr,
    /// First in, first out, so that a client's transactions do change backends.
    spare: Mutex<VecDeque<Backend>>,
    losses: AtomicUsize,
    end_one: Notify,
}

struct Backend {
    socket: TcpStream,
    statements: StatementCache,
}

impl StandIn {
    /// The server must trust its clients, and they must all log in alike.
    pub async fn start(target: SocketAddr, rules: Rules) -> Self {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.addr()).await.expect("listen");
        let shared = Arc::new(Shared {
            rules,
            target,
            spare: Mutex::default(),
            losses: AtomicUsize::new(0),
            end_one: Notify::new(),
        });
        let (mut task, for_task) = (JoinSet::new(), shared.clone());
        task.spawn(async move {
            let mut clients = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                clients.spawn(for_task.clone().serve(client));
            }
        });
        Self {
            port,
            shared,
            _task: task,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    pub fn url(&self) -> String {
        crate::cluster::url(self.addr())
    }

    /// How often its rules have dropped a request or a reply. A Terminate is no loss.
    pub fn losses(&self) -> usize {
        self.shared.losses.load(SeqCst)
    }

    /// Ends one idle client with FATAL 08006, as Odyssey's idle timeout does.
    pub fn end_an_idle_client(&self) {
        self.shared.end_one.notify_one();
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        let startup = read_startup(&mut client).await?;
        let (first, greeting) = self.log_in(&startup).await?;
        client.write_all(&greeting).await?;
        let mut backend = Some(first);
        self.release(&mut backend);
        let (mut requests, mut replies, mut outstanding) = (Vec::new(), Vec::new(), 0_usize);
        let mut buffer = vec![0; 1 << 16];
        loop {
            tokio::select! {
                read = client.read(&mut buffer) => {
                    let packet = &buffer[..read?];
                    let is_idle = backend.is_none();
                    if packet.is_empty() || requests.is_empty() && packet[0] == b'X' {
                        return Ok(());
                    } else if is_idle && self.rules.answers_a_sync() && packet.starts_with(SYNC) {
                        let is_lost = !matches!(packet[SYNC.len()..], [] | [b'X', ..]);
                        self.losses.fetch_add(is_lost.into(), SeqCst);
                        client.write_all(IDLE).await?;
                        continue;
                    }
                    requests.extend(packet);
                    let server = match &mut backend {
                        Some(server) => server,
                        none => none.insert(self.check_out(&startup).await?),
                    };
                    let mut passed = Vec::new();
                    while let Some(frame) = take_frame(&mut requests) {
                        outstanding += usize::from(ends_request(&frame));
                        passed.extend(match self.rules {
                            Rules::Odyssey => server.statements.translate(frame),
                            Rules::PgDog if mixes_set(&frame) => query("PgDog refuses this"),
                            _ => frame,
                        });
                    }
                    server.socket.write_all(&passed).await?;
                }
                Some(read) = async { Some(backend.as_mut()?.socket.read_buf(&mut replies).await) } => {
                    if read.unwrap_or(0) == 0 {
                        return self.report_lost_server(client).await;
                    }
                    let mut passed = Vec::new();
                    while let Some(frame) = take_frame(&mut replies) {
                        // The server ignores the Sync that follows the start of a COPY IN.
                        outstanding -= usize::from(matches!(frame[0], b'Z' | b'G'));
                        passed.extend(&frame);
                        if let Some(server) = &mut backend {
                            server.statements.note_reply(frame[0]);
                        }
                        if frame == IDLE && outstanding == 0 && requests.is_empty() {
                            self.release(&mut backend);
                        } else if frame == IDLE && self.rules == Rules::OldSupavisor {
                            self.losses.fetch_add(1, SeqCst);
                            (backend, outstanding, replies) = (None, 0, Vec::new());
                        }
                    }
                    // A released backend may have begun its last words. The next must not finish them.
                    if backend.is_none() {
                        replies.clear();
                    }
                    client.write_all(&passed).await?;
                }
                () = self.end_one.notified(), if backend.is_none() => {
                    return client.write_all(&error("FATAL", "08006", "idle timeout")).await;
                }
            }
        }
    }

    /// Returns a new backend, and its greeting with a process id of our own.
    async fn log_in(&self, startup: &[u8]) -> io::Result<(Backend, Vec<u8>)> {
        let mut server = TcpStream::connect(self.target).await?;
        server.set_nodelay(true)?;
        let length = (startup.len() as u32 + 4).to_be_bytes();
        server.write_all(&[&length, startup].concat()).await?;
        let (mut read, mut greeting) = (Vec::new(), Vec::new());
        while !greeting.ends_with(IDLE) {
            match take_frame(&mut read) {
                Some(frame) if frame[0] == b'K' => greeting.extend(INVENTED_KEY),
                Some(frame) => greeting.extend(frame),
                None if server.read_buf(&mut read).await? > 0 => {}
                None => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
        let statements = StatementCache::default();
        Ok((
            Backend {
                socket: server,
                statements,
            },
            greeting,
        ))
    }

    async fn check_out(&self, startup: &[u8]) -> io::Result<Backend> {
        // An idle backend sends nothing but its last error, so anything to read means it is dead.
        let is_alive = |server: &Backend| {
            let read = server.socket.try_read(&mut [0]);
            read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        let spare = std::iter::from_fn(|| self.spare.lock().pop_front()).find(is_alive);
        match spare {
            Some(server) => Ok(server),
            None => Ok(self.log_in(startup).await?.0),
        }
    }

    fn release(&self, backend: &mut Option<Backend>) {
        if self.rules != Rules::Neon {
            self.spare.lock().extend(backend.take());
        }
    }

    async fn report_lost_server(&self, mut client: TcpStream) -> io::Result<()> {
        let last_words = match self.rules {
            Rules::Neon | Rules::PgDog => Vec::new(),
            Rules::Odyssey => error("ERROR", "08006", "remote server read/write error"),
            Rules::Supavisor | Rules::OldSupavisor => error("FATAL", "XX000", "DbHandler exited"),
        };
        client.write_all(&last_words).await
    }
}
