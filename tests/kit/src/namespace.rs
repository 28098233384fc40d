use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use crate::port::Port;
use crate::process::{Janitor, SERVER_USER, isolated, run};
use crate::programs;

/// 198.18.0.0/15 is set aside for tests of networks (RFC 2544).
const TEST_NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

/// A network namespace at the far end of a virtual cable, where packets can really be lost.
/// Needs Linux, root, and a network namespace around the test, as `scripts/test --root` makes.
///
/// It lasts until its clones and its clusters are dropped.
#[derive(Clone)]
pub struct Namespace(Arc<Inner>);

struct Inner {
    name: String,
    ip: Ipv4Addr,
    _janitor: Janitor,
    /// Its number makes the name and the subnet unique among running tests.
    _ticket: Port,
}

impl Namespace {
    pub async fn new() -> Self {
        assert!(SERVER_USER.is_some(), "a network namespace needs root");
        let ticket = Port::reserve();
        let subnet = TEST_NETWORK.to_bits() + 4 * u32::from(ticket.number());
        let [near, far] = [subnet + 1, subnet + 2].map(Ipv4Addr::from_bits);
        let routes = ip(&format!("-4 route show table all match {far}")).await;
        // A socket that outlives the cable goes on sending, along any route that is left.
        assert!(
            routes.is_empty(),
            "packets for {far} could leave this machine ({routes}): use scripts/test --root"
        );

        // Also the name of our end of the cable, which allows 15 characters.
        let name = format!("mend{}-{:04x}", ticket.number(), fastrand::u16(..));
        ip(&format!("netns add {name}")).await;
        let _janitor = Janitor::new(
            r#""$1" link delete "$2"; "$1" netns delete "$2""#,
            &[programs::program("ip").as_ref(), name.as_ref()],
        );
        for step in [
            format!("link add {name} type veth peer name cable netns {name}"),
            format!("address add {near}/30 dev {name}"),
            format!("link set {name} up"),
            format!("-n {name} address add {far}/30 dev cable"),
            format!("-n {name} link set cable up"),
            format!("-n {name} link set lo up"),
        ] {
            ip(&step).await;
        }
        Self(Arc::new(Inner {
            name,
            ip: far,
            _janitor,
            _ticket: ticket,
        }))
    }

    /// The address inside the namespace.
    pub fn ip(&self) -> Ipv4Addr {
        self.0.ip
    }

    /// Silently drops every IP packet on the cable, in both directions.
    pub async fn drop_packets(&self) {
        self.nft(
            r#"table inet loss {
                chain arriving { type filter hook input priority 0; iifname "cable" drop; }
                chain leaving { type filter hook output priority 0; oifname "cable" drop; }
            }"#,
        )
        .await;
    }

    /// Lets packets through again.
    pub async fn restore(&self) {
        // Adding it first makes this harmless when nothing is being dropped.
        self.nft("add table inet loss; delete table inet loss")
            .await;
    }

    /// A command that runs inside the namespace, as the servers' user.
    pub(crate) fn unprivileged(&self, program: &Path) -> Command {
        let mut command = self.enter();
        if let Some(user) = &*SERVER_USER {
            command.args([
                format!("--setuid={}", user.uid),
                format!("--setgid={}", user.gid),
            ]);
        }
        command.arg(program);
        command
    }

    async fn nft(&self, rules: &str) {
        let mut command = self.enter();
        command.arg(programs::program("nft")).arg(rules);
        run(command).await;
    }

    fn enter(&self) -> Command {
        let mut command = isolated(programs::program("nsenter"));
        command.arg(format!("--net=/var/run/netns/{}", self.0.name));
        command
    }
}

async fn ip(arguments: &str) -> String {
    let mut command = isolated(programs::program("ip"));
    command.args(arguments.split(' '));
    run(command).await
}
