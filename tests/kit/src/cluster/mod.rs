mod builder;
mod replication;
mod sql;
mod template;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

pub use builder::ClusterBuilder;
pub(crate) use sql::keeping_sessions;

use crate::port::Port;
use crate::process::{Server, unprivileged};
use crate::{Namespace, eventually, programs};

/// How a server goes down, as in `pg_ctl stop --mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// Ends each session with FATAL 57P01, and writes a checkpoint.
    Fast,
    /// Quits at once, and recovers at the next start as after a crash.
    Immediate,
}

/// A throwaway PostgreSQL server, whose superuser is `postgres`.
pub struct Cluster {
    server: Server,
    port: Port,
    namespace: Option<Namespace>,
}

impl Cluster {
    /// Starts a server that trusts every loopback connection.
    pub async fn start() -> Self {
        Self::builder().start().await
    }

    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    pub fn addr(&self) -> SocketAddr {
        match &self.namespace {
            Some(namespace) => (namespace.ip(), self.port()).into(),
            None => self.port.addr(),
        }
    }

    pub fn url(&self) -> String {
        url(self.addr())
    }

    /// The data directory.
    pub fn dir(&self) -> PathBuf {
        self.server.dir().join("data")
    }

    pub fn socket_dir(&self) -> &Path {
        self.server.dir()
    }

    /// Everything that the server has logged, across restarts.
    pub fn log(&self) -> String {
        self.server.log()
    }

    /// The path of one of this installation's programs, such as `psql`.
    pub fn program(&self, name: &str) -> PathBuf {
        programs::postgres(name)
    }

    /// Stops the server, even a frozen one, and waits until it is gone. Its port stays ours.
    pub async fn stop(&self, mode: Shutdown) {
        let signal = match mode {
            Shutdown::Fast => Signal::SIGINT,
            Shutdown::Immediate => Signal::SIGQUIT,
        };
        self.server.stop(signal).await;
        // One turn for the runtime to see the closed sockets, and one for their tasks to read them.
        for _ in 0..2 {
            tokio::task::yield_now().await;
        }
    }

    /// Starts a stopped server, and waits until it takes connections.
    pub async fn start_again(&self) {
        let postgres = self.program("postgres");
        let mut command = match &self.namespace {
            Some(namespace) => namespace.unprivileged(&postgres),
            None => unprivileged(postgres),
        };
        command
            .arg("-D")
            .arg(self.dir())
            .arg("-k")
            .arg(self.socket_dir());
        command.args([
            "-h",
            &self.addr().ip().to_string(),
            "-p",
            &self.port().to_string(),
        ]);
        self.server.spawn(command);
        self.wait_until_ready().await;
    }

    pub async fn restart(&self, mode: Shutdown) {
        self.stop(mode).await;
        self.start_again().await;
    }

    /// Waits until the server takes connections.
    pub async fn wait_until_ready(&self) {
        eventually("PostgreSQL takes connections", || async {
            self.server.assert_running();
            self.connect().await.is_ok()
        })
        .await;
    }

    /// Kills one backend, upon which the server ends all sessions and recovers by itself.
    /// Returns before the server has noticed.
    pub fn crash_backend(&self, pid: i32) {
        self.server.kill_child(Pid::from_raw(pid));
    }

    /// Crashes a session of the kit's own, and waits until the server has recovered from that.
    pub async fn crash_and_recover(&self) {
        let recoveries = || self.log().matches("reinitializing").count();
        let (before, victim) = (recoveries(), self.client().await);
        let row = victim.query_one("SELECT pg_backend_pid()", &[]).await;
        self.crash_backend(row.expect("ask for the process id").get(0));
        eventually("the server recovers", || async { recoveries() > before }).await;
        self.wait_until_ready().await;
    }

    /// Suspends all of the server's processes. The kernel still accepts and acknowledges.
    pub fn freeze(&self) {
        self.server.freeze();
    }

    pub fn thaw(&self) {
        self.server.thaw();
    }
}

pub(crate) fn url(addr: SocketAddr) -> String {
    format!("postgres://postgres@{addr}/postgres")
}

fn quote(value: &str) -> String {
    format!("'{}'", value.replace('\'', "''"))
}
