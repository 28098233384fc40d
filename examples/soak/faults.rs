//! A primary with a synchronous standby behind one address, and what can happen to it.

use std::time::Duration;

use fastrand::Rng;
use testkit::{CREATE_TABLE, Cluster, Proxy, Shutdown};

use crate::app::App;

pub struct Database {
    address: Proxy,
    primary: Cluster,
    standby: Cluster,
}

impl Database {
    pub async fn start() -> Self {
        let server = Cluster::builder().setting("wal_retrieve_retry_interval", "100ms");
        let primary = server.start().await;
        primary.sql(CREATE_TABLE).await;
        primary.sql("ALTER TABLE numbers ADD spare int4").await;
        Self {
            address: Proxy::start(primary.addr()).await,
            standby: primary.sync_standby().await,
            primary,
        }
    }

    pub fn url(&self) -> String {
        self.address.url()
    }

    pub fn primary(&self) -> &Cluster {
        &self.primary
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Restart,
    Crash,
    Promotion,
    BlackHole,
    Termination,
    Migration,
    Cancellation,
}

impl Fault {
    pub const ALL: [Self; 7] = [
        Self::Restart,
        Self::Crash,
        Self::Promotion,
        Self::BlackHole,
        Self::Termination,
        Self::Migration,
        Self::Cancellation,
    ];

    pub async fn strike(self, database: &mut Database, app: &App, rng: &mut Rng) {
        let Database {
            address,
            primary,
            standby,
        } = database;
        match self {
            Self::Restart if rng.bool() => primary.restart(Shutdown::Fast).await,
            Self::Restart => primary.restart(Shutdown::Immediate).await,
            Self::Crash => primary.crash_and_recover().await,
            Self::Promotion => {
                primary.stop(Shutdown::Immediate).await;
                address.point_to(standby.addr());
                tokio::time::sleep(Duration::from_millis(rng.u64(..1000))).await;
                standby.promote().await;
                let next = standby.sync_standby().await;
                *primary = std::mem::replace(standby, next);
            }
            Self::BlackHole => {
                address.black_hole();
                app.progress().await;
                // The stranded backends would hold their locks for ever.
                address.cut();
            }
            Self::Termination => primary.terminate_backends().await,
            Self::Migration => {
                let kind = ["int2", "int8", "text"][rng.usize(..3)];
                let change = format!("ALTER TABLE numbers DROP spare, ADD spare {kind}");
                primary.sql(&change).await;
            }
            Self::Cancellation => app.cancel_calls_for(Duration::from_secs(1)).await,
        }
    }
}
