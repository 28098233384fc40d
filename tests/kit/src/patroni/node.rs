use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio_postgres::{Client, NoTls};

use super::{MAX_CONNECTIONS, command};
use crate::port::Port;
use crate::process::{Janitor, Server, run, unprivileged};
use crate::{cluster, eventually, http_get, pgrep, programs};

/// One Patroni, and the PostgreSQL that it runs.
pub struct PatroniNode {
    /// Patroni detaches PostgreSQL, so ending the one does not end the other.
    _postgres_janitor: Janitor,
    server: Server,
    port: Port,
    api: Port,
}

impl PatroniNode {
    pub(super) fn start(name: &str, etcd: SocketAddr, commit_delay: Duration) -> Self {
        let server = Server::new(Signal::SIGKILL);
        // Finds PostgreSQL as `pgrep::postmaster` does. Patroni must die first, or it would restart
        // PostgreSQL.
        let script = r#""$2" -F "$1/postmaster.pid" -f "$1" && sleep 1 &&
            kill -s QUIT $("$2" -F "$1/postmaster.pid" -f "$1")"#;
        let (data, pgrep) = (data_dir(&server), programs::program("pgrep"));
        let node = Self {
            _postgres_janitor: Janitor::new(script, &[data.as_ref(), pgrep.as_ref()]),
            server,
            port: Port::reserve(),
            api: Port::reserve(),
        };
        let config = node.config(name, etcd, commit_delay);
        node.server.write("patroni.yml", config);
        node.run_patroni();
        node
    }

    fn run_patroni(&self) {
        let mut patroni = command(&self.server, "patroni");
        patroni.arg("patroni.yml");
        self.server.spawn(patroni);
    }

    /// PostgreSQL's address. It trusts every loopback connection.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// A new superuser session.
    pub async fn client(&self) -> Client {
        let connected = tokio_postgres::connect(&cluster::url(self.addr()), NoTls).await;
        let (client, connection) =
            connected.unwrap_or_else(|error| panic!("connect: {error:?}\n{}", self.log()));
        tokio::spawn(connection);
        client
    }

    /// What Patroni and PostgreSQL have logged.
    pub fn log(&self) -> String {
        self.server.log()
    }

    /// Waits until this leader next renews its lock, when a fault takes longest to be noticed.
    pub async fn lock_renewal(&self) {
        let renewals = || self.log().matches("the leader with the lock").count();
        let before = renewals();
        eventually("the leader renews its lock", || async {
            renewals() > before
        })
        .await;
    }

    /// Has the leader hand over to its synchronous standby.
    pub async fn switch_over(&self) {
        let mut patronictl = command(&self.server, "patronictl");
        patronictl.args(["-c", "patroni.yml", "switchover", "--force"]);
        run(patronictl).await;
    }

    /// Suspends Patroni and all of PostgreSQL. The kernel still accepts and acknowledges.
    pub fn freeze(&self) {
        if let Some(patroni) = self.server.pid() {
            self.server.freeze_family(patroni);
        }
        if let Some(postmaster) = pgrep::postmaster(&data_dir(&self.server)) {
            self.server.freeze_family(postmaster);
        }
    }

    /// PostgreSQL goes on under a new Patroni. Patroni 3.0.2 renews its lock without checking whose
    /// it is, so the old one could take it back, and have the successor's commits rewound.
    pub async fn thaw(&self) {
        self.server.stop(Signal::SIGKILL).await;
        self.run_patroni();
    }

    /// Ends Patroni and all of PostgreSQL with SIGKILL.
    pub fn kill(&self) {
        // Frozen first, so that none sees another die and says goodbye to its client.
        self.freeze();
        self.remove_shared_memory();
        self.server.kill_frozen();
    }

    pub(super) fn api_port(&self) -> u16 {
        self.api.number()
    }

    /// `role` is one of the health checks of Patroni's REST API.
    pub(super) async fn is(&self, role: &str) -> bool {
        self.server.assert_running();
        http_get(self.api.addr(), &format!("/{role}")).await.0 == 200
    }

    /// A killed postmaster would leave its System V segment until the machine restarts.
    fn remove_shared_memory(&self) -> Option<()> {
        let data = data_dir(&self.server);
        pgrep::postmaster(&data)?;
        let file = std::fs::read_to_string(data.join("postmaster.pid")).ok()?;
        let id = file.lines().nth(6)?.split_whitespace().nth(1)?;
        let removed = unprivileged(programs::program("ipcrm"))
            .args(["-m", id])
            .output();
        removed.ok().map(drop)
    }

    fn config(&self, name: &str, etcd: SocketAddr, commit_delay: Duration) -> String {
        let (addr, api) = (self.addr(), self.api.addr());
        let (dir, data) = (self.server.dir(), data_dir(&self.server));
        let postgres = programs::postgres("postgres");
        let bin = postgres.parent().expect("a program lies in a folder");
        let (pgpass, delay) = (dir.join("pgpass"), commit_delay.as_millis());
        format!(
            "\
scope: throwaway
name: {name}
restapi: {{listen: '{api}', connect_address: '{api}'}}
etcd3: {{host: '{etcd}'}}
watchdog: {{mode: 'off'}}
bootstrap:
  dcs:
    synchronous_mode: true
    synchronous_mode_strict: true
    postgresql: {{use_pg_rewind: true, parameters: {{max_connections: {MAX_CONNECTIONS}}}}}
  initdb: [no-sync, no-locale, encoding: UTF8, auth: trust]
postgresql:
  listen: '{addr}'
  connect_address: '{addr}'
  bin_dir: {bin:?}
  data_dir: {data:?}
  pgpass: {pgpass:?}
  authentication:
    superuser: {{username: postgres}}
    replication: {{username: replicator}}
  basebackup: [no-sync, checkpoint: fast]
  recovery_conf: {{recovery_min_apply_delay: {delay}}}
  parameters:
    synchronous_commit: remote_apply
    fsync: 'off'
    shared_buffers: 16MB
    dynamic_shared_memory_type: mmap
    unix_socket_directories: {dir:?}
"
        )
    }
}

impl Drop for PatroniNode {
    fn drop(&mut self) {
        self.kill();
    }
}

fn data_dir(server: &Server) -> PathBuf {
    server.dir().join("data")
}
