use nix::sys::signal::Signal;

use super::{Cluster, quote, template};
use crate::port::Port;
use crate::process::Server;
use crate::{Certificates, Namespace};

const DEFAULTS: &str = "\
fsync = off
shared_buffers = 16MB
dynamic_shared_memory_type = mmap
max_wal_size = 256MB
wal_retrieve_retry_interval = 100ms
timezone = UTC
log_line_prefix = '%m [%p] %a '
";

/// The kit's own way in, whatever the test's rules say.
const KIT_HBA: &str = "local all postgres trust\nlocal replication postgres trust\n";
const TRUST_HBA: &str = "\
local all all trust
host all all samenet trust
host replication all samenet trust
";

/// What a [`Cluster`] starts with. Its standbys inherit all of it but the namespace.
#[derive(Default)]
#[must_use]
pub struct ClusterBuilder {
    settings: String,
    hba: Option<String>,
    files: Vec<(&'static str, String)>,
    namespace: Option<Namespace>,
    unrelated: bool,
    with_templates: bool,
}

impl ClusterBuilder {
    /// Adds a line to `postgresql.conf`. The value is given without quotes.
    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings += &format!("{name} = {}\n", quote(&value.to_string()));
        self
    }

    /// Replaces the rules that trust everyone. `postgres` stays trusted on the Unix socket.
    pub fn hba(mut self, rules: &str) -> Self {
        self.hba = Some(rules.into());
        self
    }

    /// Offers TLS as `localhost`, and trusts client certificates from the same authority.
    pub fn tls(mut self, certificates: &Certificates) -> Self {
        let read = |path| std::fs::read_to_string(path).expect("read a certificate");
        let server = certificates.server();
        self.files = vec![
            ("server.crt", read(server.cert)),
            ("server.key", read(server.key)),
            ("ca.crt", read(certificates.ca())),
        ];
        self.setting("ssl", "on").setting("ssl_ca_file", "ca.crt")
    }

    /// Runs the server inside a network namespace, listening on that namespace's address.
    pub fn namespace(mut self, namespace: &Namespace) -> Self {
        self.namespace = Some(namespace.clone());
        self
    }

    /// Gives it a system identifier of its own, which takes longer. Other clusters may share one.
    pub fn unrelated(mut self) -> Self {
        self.unrelated = true;
        self
    }

    /// Keeps the databases `template0` and `template1`, as `CREATE DATABASE` needs.
    pub fn with_templates(mut self) -> Self {
        self.with_templates = true;
        self
    }

    /// Starts the server, and waits until it takes connections.
    pub async fn start(self) -> Cluster {
        let cluster = Cluster::empty(self.namespace);
        match self.unrelated {
            true => template::initdb(&cluster.dir()).await,
            false => template::copy_to(&cluster.dir(), self.with_templates).await,
        }
        let write = |name: &str, text: &str| cluster.server.write(&format!("data/{name}"), text);
        let hba = self.hba.as_deref().unwrap_or(TRUST_HBA);
        write("postgresql.conf", &format!("{DEFAULTS}{}", self.settings));
        write("pg_hba.conf", &format!("{KIT_HBA}{hba}\n"));
        for (name, text) in &self.files {
            write(name, text);
        }
        cluster.start_again().await;
        cluster
    }
}

impl Cluster {
    /// A folder and a port, with no data yet.
    pub(super) fn empty(namespace: Option<Namespace>) -> Self {
        Self {
            server: Server::new(Signal::SIGQUIT),
            port: Port::reserve(),
            namespace,
        }
    }
}
