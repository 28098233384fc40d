//! The servers of one scenario.

use anyhow::{Context, Result};
use bench::peer::Kind;
use testkit::{CREATE_TABLE, Cluster, Namespace, numbers_where};

use crate::scenarios::Scenario;
use crate::stage::Need;

pub struct Servers {
    pub primary: Cluster,
    successor: Option<Cluster>,
    replica: Option<Cluster>,
    cable: Option<Namespace>,
}

impl Servers {
    /// With the table `numbers`, and a role named after each pool.
    pub async fn start(scenario: &Scenario, pools: &[Kind]) -> Self {
        let mut builder = Cluster::builder().setting("max_connections", 300);
        let mut cable = None;
        if scenario.needs(Need::Cable) {
            builder = builder.namespace(cable.insert(Namespace::new().await));
        }
        let primary = builder.start().await;

        let limit = if scenario.needs(Need::ConnectionLimit) {
            4
        } else {
            -1
        };
        let mut sql = format!(
            "{CREATE_TABLE}; ALTER TABLE numbers ADD writer text DEFAULT current_user;
             GRANT ALL ON numbers TO PUBLIC;"
        );
        for kind in pools {
            sql += &format!(r#"CREATE ROLE "{kind}" LOGIN CONNECTION LIMIT {limit};"#);
        }
        primary.sql(&sql).await;

        let (mut successor, mut replica) = (None, None);
        if scenario.needs(Need::Successor) {
            successor = Some(primary.standby().await);
        }
        if scenario.needs(Need::Replica) {
            replica = Some(primary.standby().await);
        }
        Self {
            primary,
            successor,
            replica,
            cable,
        }
    }

    pub fn successor(&self) -> Result<&Cluster> {
        self.successor.as_ref().context("that needs `Successor`")
    }

    pub fn replica(&self) -> Result<&Cluster> {
        self.replica.as_ref().context("that needs `Replica`")
    }

    pub fn cable(&self) -> Result<&Namespace> {
        self.cable.as_ref().context("that needs `Cable`")
    }

    /// What a pool has committed, in order. Not after a promotion, which may lose commits itself.
    pub async fn stored(&self, kind: Kind) -> Option<Vec<i64>> {
        if self.successor.is_some() {
            return None;
        }
        let client = self.primary.client().await;
        Some(numbers_where(&client, &format!("writer = '{kind}'")).await)
    }
}
