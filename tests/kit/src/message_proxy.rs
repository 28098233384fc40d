//! A proxy that passes PostgreSQL's messages one by one, so that a fault can hit any of them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::frames::{error, take_frame};
use crate::port::Port;
use crate::proxy::handshake::read_startup;

/// What a [`MessageProxy`] does with the chosen message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interception {
    /// Only reports that a client's message has passed.
    PassRequest,
    /// Closes the connection in place of a client's message.
    CutRequest,
    /// Closes the connection in place of a server's message.
    CutReply,
    /// Sends an ERROR of its own in place of a server's message, and the rest of that reply.
    ReplaceReply,
}

/// It runs on the test's own runtime, so that a run can be repeated closely.
pub struct MessageProxy {
    port: Port,
    plan: Arc<Mutex<Option<Plan>>>,
    _task: JoinSet<()>,
}

struct Plan {
    interception: Interception,
    skip: usize,
    done: oneshot::Sender<()>,
}

impl MessageProxy {
    pub async fn start(target: SocketAddr) -> Self {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.addr()).await.expect("listen");
        let plan = Arc::new(Mutex::default());
        let (mut task, for_task) = (JoinSet::new(), plan.clone());
        task.spawn(async move {
            let mut clients = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                clients.spawn(serve(client, target, for_task.clone()));
            }
        });
        Self {
            port,
            plan,
            _task: task,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// Lets `skip` messages pass in that direction, on all connections together, and intercepts the
    /// next. The receiver hears when it has. Dropping the receiver calls it off.
    pub fn intercept(&self, interception: Interception, skip: usize) -> oneshot::Receiver<()> {
        let (done, receiver) = oneshot::channel();
        *self.plan.lock() = Some(Plan {
            interception,
            skip,
            done,
        });
        receiver
    }
}

async fn serve(
    mut client: TcpStream,
    target: SocketAddr,
    plan: Arc<Mutex<Option<Plan>>>,
) -> io::Result<()> {
    let startup = read_startup(&mut client).await?;
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let length = (startup.len() as u32 + 4).to_be_bytes();
    server.write_all(&[&length[..], &startup].concat()).await?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = [Interception::PassRequest, Interception::CutRequest];
    let replies = [Interception::CutReply, Interception::ReplaceReply];
    tokio::select! {
        ended = relay(from_client, to_server, |tag| next_due(&plan, requests, tag)) => ended,
        ended = relay(from_server, to_client, |tag| next_due(&plan, replies, tag)) => ended,
    }
}

/// Counts one message, if the plan is for one of `kinds`.
fn next_due(plan: &Mutex<Option<Plan>>, kinds: [Interception; 2], tag: u8) -> Option<Interception> {
    let due = plan.lock().take_if(|plan| {
        // ReadyForQuery comes when the reply is over.
        let is_too_late = plan.interception == Interception::ReplaceReply && tag == b'Z';
        let counts = kinds.contains(&plan.interception) && !is_too_late;
        let is_due = counts && plan.skip == 0;
        plan.skip = plan.skip.saturating_sub(counts.into());
        is_due
    })?;
    due.done.send(()).ok().map(|()| due.interception)
}

async fn relay(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    next_due: impl Fn(u8) -> Option<Interception>,
) -> io::Result<()> {
    let (mut read, mut is_replacing) = (Vec::with_capacity(8192), false);
    while from.read_buf(&mut read).await? > 0 {
        let mut passed = Vec::new();
        while let Some(frame) = take_frame(&mut read) {
            match next_due(frame[0]) {
                Some(Interception::CutRequest | Interception::CutReply) => {
                    return to.write_all(&passed).await;
                }
                Some(Interception::ReplaceReply) => {
                    passed.extend(error("ERROR", "58000", "the proxy lost track"));
                    is_replacing = true;
                }
                Some(Interception::PassRequest) | None => {}
            }
            is_replacing &= frame[0] != b'Z';
            if !is_replacing {
                passed.extend(frame);
            }
        }
        to.write_all(&passed).await?;
    }
    Ok(())
}
