//! The ways from a pool to the leader.

use std::fmt;

use testkit::{HaProxy, Patroni, PgBouncer};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    HaProxy,
    HostList,
    PgBouncer,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::HaProxy, Self::HostList, Self::PgBouncer];

    /// Listeners and locks need one.
    pub fn has_sessions(self) -> bool {
        self != Self::PgBouncer
    }
}

/// What lies between the pools and the nodes.
pub struct Network {
    poolers: Vec<PgBouncer>,
    haproxy: HaProxy,
    host_list: String,
}

impl Network {
    pub async fn start(patroni: &Patroni) -> Self {
        let hosts = patroni.nodes().iter().map(|node| node.addr().to_string());
        Self {
            poolers: Vec::new(),
            host_list: hosts.collect::<Vec<_>>().join(","),
            haproxy: HaProxy::start(patroni).await,
        }
    }

    /// The URL for one pool. Each gets a PgBouncer of its own.
    pub async fn open(&mut self, route: Route, user: &str) -> String {
        let hosts = match route {
            Route::HaProxy => self.haproxy.addr().to_string(),
            Route::HostList => self.host_list.clone(),
            Route::PgBouncer => {
                let pooler = PgBouncer::in_front_of(self.haproxy.addr(), "").await;
                let addr = pooler.addr();
                self.poolers.push(pooler);
                addr.to_string()
            }
        };
        format!("postgres://{user}@{hosts}/postgres?sslmode=disable")
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HaProxy => "haproxy",
            Self::HostList => "host-list",
            Self::PgBouncer => "pgbouncer",
        })
    }
}
