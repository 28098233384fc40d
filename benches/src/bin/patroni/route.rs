//! The ways from a pool to the leader.

use std::fmt;

use bench::peer::Kind;
use testkit::{HaProxy, Patroni, PgBouncer};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    HaProxy,
    HostList,
    PgBouncer,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::HaProxy, Self::HostList, Self::PgBouncer];

    /// Returns the URL for a pool, and the PgBouncer that was started for that pool alone.
    pub async fn open(
        self,
        kind: Kind,
        patroni: &Patroni,
        haproxy: &HaProxy,
    ) -> (String, Option<PgBouncer>) {
        let mut pooler = None;
        let hosts = match self {
            Self::HaProxy => haproxy.addr().to_string(),
            Self::HostList => {
                let hosts = patroni.nodes().iter().map(|node| node.addr().to_string());
                hosts.collect::<Vec<_>>().join(",")
            }
            Self::PgBouncer => {
                let started = PgBouncer::in_front_of(haproxy.addr(), "").await;
                pooler.insert(started).addr().to_string()
            }
        };
        let mut url = format!("postgres://postgres@{hosts}/postgres?sslmode=disable");
        if kind != Kind::Mendpool {
            // The driver would wait for a frozen first host at every attempt.
            url += "&load_balance_hosts=random";
        }
        (url, pooler)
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
