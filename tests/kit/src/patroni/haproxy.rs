use std::net::SocketAddr;

use nix::sys::signal::Signal;

use super::{MAX_CONNECTIONS, Patroni, command};
use crate::eventually;
use crate::port::Port;
use crate::process::Server;

/// HAProxy in front of whichever node leads, with the settings of Patroni's own `haproxy.cfg`,
/// but for a higher `maxconn`.
pub struct HaProxy {
    _server: Server,
    port: Port,
}

impl HaProxy {
    pub async fn start(patroni: &Patroni) -> Self {
        let (server, port) = (Server::new(Signal::SIGKILL), Port::reserve());
        let mut config = format!(
            "\
global
    maxconn {MAX_CONNECTIONS}
defaults
    mode tcp
    retries 2
    timeout client 30m
    timeout connect 4s
    timeout server 30m
    timeout check 5s
listen leader
    bind {}
    option httpchk
    http-check expect status 200
    default-server inter 3s fall 3 rise 2 on-marked-down shutdown-sessions
",
            port.addr()
        );
        for (index, node) in patroni.nodes().iter().enumerate() {
            let (addr, api) = (node.addr(), node.api_port());
            config += &format!(
                "    server node{index} {addr} maxconn {MAX_CONNECTIONS} check port {api}\n"
            );
        }
        server.write("haproxy.cfg", config);
        let mut haproxy = command(&server, "haproxy");
        haproxy.args(["-db", "-f", "haproxy.cfg"]);
        server.spawn(haproxy);
        // Until its first check, every node counts as up.
        eventually("HAProxy has ruled out the standbys", || async {
            server.assert_running();
            server.log().matches("is DOWN").count() >= patroni.nodes().len() - 1
        })
        .await;
        Self {
            _server: server,
            port,
        }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }
}
