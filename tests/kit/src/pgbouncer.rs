use std::net::SocketAddr;

use nix::sys::signal::Signal;
use tokio::net::TcpStream;

use crate::port::Port;
use crate::process::{Server, unprivileged};
use crate::{Cluster, eventually, programs};

const OLD: &str = "pgbouncer-1.18";
/// It tracks prepared statements.
const NEW: &str = "pgbouncer-1.24";

/// A throwaway PgBouncer in front of all of a cluster's databases, in transaction mode.
/// It is version 1.18, unless said otherwise.
pub struct PgBouncer {
    _server: Server,
    port: Port,
}

impl PgBouncer {
    /// Trusts `postgres` and `app`. The lines of `extra_ini` go last in the `[pgbouncer]` section, and win.
    pub async fn start(cluster: &Cluster, extra_ini: &str) -> Self {
        Self::launch(OLD, cluster.addr(), "trust", "", extra_ini).await
    }

    /// The same with version 1.24.
    pub async fn start_1_24(cluster: &Cluster, extra_ini: &str) -> Self {
        Self::launch(NEW, cluster.addr(), "trust", "", extra_ini).await
    }

    /// Asks `postgres` for a password, by SCRAM. [`url`](Self::url) does not include it.
    pub async fn start_with_password(cluster: &Cluster, password: &str, extra_ini: &str) -> Self {
        Self::launch(OLD, cluster.addr(), "scram-sha-256", password, extra_ini).await
    }

    /// Like [`start`](Self::start), in front of any address, such as a load balancer's.
    pub async fn in_front_of(target: SocketAddr, extra_ini: &str) -> Self {
        Self::launch(OLD, target, "trust", "", extra_ini).await
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    pub fn url(&self) -> String {
        crate::cluster::url(self.addr())
    }

    async fn launch(
        program: &str,
        target: SocketAddr,
        auth_type: &str,
        password: &str,
        extra_ini: &str,
    ) -> Self {
        let (server, port) = (Server::new(Signal::SIGKILL), Port::reserve());
        let ini = [
            "[databases]",
            &format!("* = host={} port={}", target.ip(), target.port()),
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            &format!("listen_port = {}", port.number()),
            "unix_socket_dir =",
            "pool_mode = transaction",
            "admin_users = postgres",
            &format!("auth_type = {auth_type}"),
            "auth_file = users.txt",
            extra_ini,
            "",
        ];
        server.write("pgbouncer.ini", ini.join("\n"));
        server.write(
            "users.txt",
            format!(
                "\"app\" \"\"\n\"postgres\" \"{}\"\n",
                password.replace('"', "\"\"")
            ),
        );
        let mut command = unprivileged(programs::program(program));
        command.current_dir(server.dir()).arg("pgbouncer.ini");
        server.spawn(command);
        eventually("PgBouncer listens", || async {
            server.assert_running();
            TcpStream::connect(port.addr()).await.is_ok()
        })
        .await;
        Self {
            _server: server,
            port,
        }
    }
}
