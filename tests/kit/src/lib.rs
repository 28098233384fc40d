//! Throwaway servers and a fault proxy. Everything here cleans up when dropped, and panics
//! with a message when it cannot do what was asked.

mod audit;
mod certificates;
mod cluster;
mod daemon;
mod frames;
mod http;
mod ledger;
mod logs;
mod message_proxy;
mod namespace;
mod numbers;
mod patroni;
mod pgbouncer;
mod pgpool;
mod pgrep;
mod port;
mod process;
mod programs;
mod proxy;
mod scrape;
mod stand_in;
mod statement_cache;
mod wait;
mod writers;

pub use audit::{Audit, Told};
pub use certificates::{Certificates, Identity};
pub use cluster::{Cluster, ClusterBuilder, Shutdown};
pub use daemon::Daemon;
pub use http::{http_get, http_post};
pub use ledger::{Call, Ledger};
pub use logs::Logs;
pub use message_proxy::{Interception, MessageProxy};
pub use namespace::Namespace;
pub use numbers::{CREATE_TABLE, numbers_where};
pub use patroni::{HaProxy, Patroni, PatroniNode};
pub use pgbouncer::PgBouncer;
pub use pgpool::PgPoolII;
pub use port::free_port;
pub use programs::program;
pub use proxy::{Mode, Proxy, Withheld};
pub use scrape::Scrape;
pub use stand_in::{Rules, StandIn};
pub use tracing::Level;
pub use wait::{eventually, within_polls};
pub use writers::{Pace, Writers};
