//! A real Patroni cluster on loopback.

mod haproxy;
mod node;

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tokio::time::sleep;

pub use haproxy::HaProxy;
pub use node::PatroniNode;

use crate::port::Port;
use crate::process::{Server, unprivileged};
use crate::{eventually, http_get, programs};

/// Several times what a failover takes with Patroni's default times.
const ELECTION_PATIENCE: Duration = Duration::from_secs(120);
/// Of each node, and of HAProxy. The usual 100 are too few for many pools at once.
const MAX_CONNECTIONS: u32 = 200;

/// Three nodes with synchronous replication and Patroni's default times, and their etcd.
/// It is good for one change of leader.
pub struct Patroni {
    nodes: [PatroniNode; 3],
    _etcd: Etcd,
}

impl Patroni {
    /// Waits until a standby is ready to take over. Each commit is answered `commit_delay` late,
    /// when the standby has it already.
    pub async fn start(commit_delay: Duration) -> Self {
        let etcd = Etcd::start().await;
        let start = |name| PatroniNode::start(name, etcd.clients.addr(), commit_delay);
        let leader = start("first");
        first_that_is("primary", &[&leader]).await;
        let (second, third) = (start("second"), start("third"));
        first_that_is("replica", &[&second]).await;
        first_that_is("replica", &[&third]).await;
        first_that_is("synchronous", &[&second, &third]).await;
        Self {
            nodes: [leader, second, third],
            _etcd: etcd,
        }
    }

    /// The first leader comes first.
    pub fn nodes(&self) -> &[PatroniNode] {
        &self.nodes
    }

    pub fn first_leader(&self) -> &PatroniNode {
        &self.nodes[0]
    }

    /// Waits until another node leads.
    pub async fn successor(&self) -> &PatroniNode {
        first_that_is("primary", &[&self.nodes[1], &self.nodes[2]]).await
    }
}

/// Asks less often than [`eventually`], because each answer costs Patroni a query.
async fn first_that_is<'a>(role: &str, nodes: &[&'a PatroniNode]) -> &'a PatroniNode {
    let began = Instant::now();
    while began.elapsed() < ELECTION_PATIENCE {
        for node in nodes {
            if node.is(role).await {
                return node;
            }
        }
        sleep(Duration::from_millis(250)).await;
    }
    let logs: Vec<_> = nodes.iter().map(|node| node.log()).collect();
    panic!("no node became {role}; their logs:\n{}", logs.join("\n"));
}

struct Etcd {
    _server: Server,
    clients: Port,
    _peers: Port,
}

impl Etcd {
    async fn start() -> Self {
        let server = Server::new(Signal::SIGKILL);
        let (clients, peers) = (Port::reserve(), Port::reserve());
        let mut etcd = command(&server, "etcd");
        etcd.args([
            format!("--listen-client-urls=http://{}", clients.addr()),
            format!("--advertise-client-urls=http://{}", clients.addr()),
            format!("--listen-peer-urls=http://{}", peers.addr()),
            format!("--initial-advertise-peer-urls=http://{}", peers.addr()),
            format!("--initial-cluster=default=http://{}", peers.addr()),
        ]);
        server.spawn(etcd);
        eventually("etcd is healthy", || async {
            server.assert_running();
            http_get(clients.addr(), "/health").await.0 == 200
        })
        .await;
        Self {
            _server: server,
            clients,
            _peers: peers,
        }
    }
}

/// Without the developer's variables: `PATRONI_*` and `ETCD_*` could lead to a real cluster.
fn command(server: &Server, program: &str) -> Command {
    let mut command = unprivileged(programs::program(program));
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .current_dir(server.dir());
    command
}
