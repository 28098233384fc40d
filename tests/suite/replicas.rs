//! Reads on replicas, and positions.

mod faults;
mod freshness;
mod hosts;
mod loans;
mod positions;
mod pressure;
mod serializable;
mod timelines;

use mendpool::PgPool;
use mendpool::postgres::{Position, Scope};
use testkit::{Cluster, PgBouncer, Proxy, eventually};

use crate::route::Route;
use crate::support::{INSERT, as_app, config, ends, pool, scrape};

/// How many numbers it sees, and whether it ran on a standby.
const READ: &str = "SELECT count(*), pg_is_in_recovery() FROM numbers";

/// A primary and its standby, each by a route of the same kind, and as an ordinary role.
struct Pair<'a> {
    route: &'a Route,
    primary: PgPool,
    standby: Cluster,
    /// The replicas' pool, then `link`, then any pooler, then `address`, then the standby.
    replicas: PgPool,
    link: Proxy,
    address: Proxy,
    _bouncer: Option<PgBouncer>,
}

impl<'a> Pair<'a> {
    async fn on(route: &'a Route) -> Self {
        let app = "CREATE ROLE app LOGIN; GRANT ALL ON numbers TO app";
        route.cluster.sql(app).await;
        let standby = route.cluster.standby().await;
        let address = Proxy::start(standby.addr()).await;
        // Each transaction takes another of its server connections.
        let ini = "server_login_retry = 1\nserver_round_robin = 1";
        let bouncer = match route.is_pooled() {
            true => Some(PgBouncer::in_front_of(address.addr(), ini).await),
            false => None,
        };
        let link = Proxy::start(bouncer.as_ref().map_or(address.addr(), PgBouncer::addr)).await;
        Self {
            route,
            primary: pool(&as_app(route.link.url()), route.config()),
            standby,
            replicas: pool(&as_app(link.url()), config("replicas")),
            link,
            address,
            _bouncer: bouncer,
        }
    }

    fn reads(&self) -> Scope {
        self.primary.scope().replicas(&self.replicas)
    }

    async fn write(&self) -> Position {
        write(&self.primary).await
    }

    async fn catch_up(&self) {
        self.standby.wait_for_replay(&self.route.cluster).await;
    }

    fn counted(&self, server: &str, reason: &str) -> u32 {
        counted(self.route.name(), server, reason)
    }
}

async fn write(primary: &PgPool) -> Position {
    primary.execute(INSERT, &[&1_i64]).await.unwrap();
    through_text(primary).await
}

async fn through_text(primary: &PgPool) -> Position {
    let text = primary.position().await.unwrap().to_string();
    text.parse().unwrap()
}

async fn read(db: &Scope) -> (i64, bool) {
    let row = ends(db.query_one(READ, &[])).await.unwrap();
    (row.get(0), row.get(1))
}

/// It tries repeatedly, since on a busy machine any single read may fall back to the primary.
async fn until_a_replica_serves(db: &Scope, rows: i64) {
    eventually("a replica serves the read", || async {
        let (seen, on_standby) = read(db).await;
        assert_eq!(seen, rows);
        on_standby
    })
    .await;
}

async fn pause_replay(standby: &Cluster) {
    // Unlike `pg_wal_replay_pause`, this holds up the very next commit.
    standby.set("recovery_min_apply_delay", "1h").await;
}

fn counted(pool: &str, server: &str, reason: &str) -> u32 {
    let labels = [("pool", pool), ("server", server), ("reason", reason)];
    scrape(pool).sum("mendpool_reads_total", &labels) as u32
}
