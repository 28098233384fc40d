//! A cached statement gives the answer of a fresh one.

mod columns;
mod poolers;
mod schema;
mod settings;
mod types;

use std::time::Duration;

use testkit::Cluster;

/// As another process would. It returns once no statement runs on trust any more.
pub async fn migrate(cluster: &Cluster, ddl: &str) {
    cluster.sql(ddl).await;
    tokio::time::sleep(Duration::from_millis(10)).await;
}

/// After this, a lone write is described before it is sent.
pub async fn lull() {
    tokio::time::sleep(Duration::from_secs(1)).await;
}
