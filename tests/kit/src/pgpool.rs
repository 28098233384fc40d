use std::net::SocketAddr;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;

use crate::port::Port;
use crate::process::{Server, unprivileged};
use crate::{Cluster, eventually, programs};

/// A throwaway pgpool-II in front of a primary and its standbys. It detaches no node.
pub struct PgPoolII {
    _server: Server,
    port: Port,
    _admin_port: Port,
}

impl PgPoolII {
    /// Each node comes with its weight: its share of the reads.
    pub async fn start(nodes: &[(&Cluster, u32)]) -> Self {
        let (server, port) = (Server::new(Signal::SIGQUIT), Port::reserve());
        let (admin_port, dir) = (Port::reserve(), server.dir().display());
        let mut conf = format!(
            "backend_clustering_mode = streaming_replication\n\
             listen_addresses = '127.0.0.1'\n port = {}\n\
             pcp_listen_addresses = '127.0.0.1'\n pcp_port = {}\n\
             socket_dir = '{dir}'\n unix_socket_directories = '{dir}'\n pcp_socket_dir = '{dir}'\n\
             pid_file_name = '{dir}/pid'\n logdir = '{dir}'\n pool_passwd = ''\n\
             num_init_children = 24\n max_pool = 1\n load_balance_mode = on\n\
             sr_check_user = 'postgres'\n sr_check_period = 0\n failover_on_backend_error = off\n",
            port.number(),
            admin_port.number(),
        );
        for (n, (node, weight)) in nodes.iter().enumerate() {
            conf += &format!(
                "backend_hostname{n} = '127.0.0.1'\n backend_port{n} = {}\n\
                 backend_weight{n} = {weight}\n backend_flag{n} = 'DISALLOW_TO_FAILOVER'\n",
                node.port()
            );
        }
        server.write("pgpool.conf", conf);
        server.write("pcp.conf", "");
        let mut command = unprivileged(programs::program("pgpool"));
        command.current_dir(server.dir());
        command.args(["-n", "-f", "pgpool.conf", "-F", "pcp.conf"]);
        // Its children do not end when it dies, so `Server` has to kill them as a group.
        command.process_group(0);
        server.spawn(command);
        // It takes connections before it has found its primary, and sends their writes to the first
        // node. Its admin process starts after that search.
        eventually("pgpool-II knows its primary", || async {
            server.assert_running();
            server.log().contains("PCP process: ")
        })
        .await;
        Self {
            _server: server,
            port,
            _admin_port: admin_port,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    pub fn url(&self) -> String {
        crate::cluster::url(self.addr())
    }
}
