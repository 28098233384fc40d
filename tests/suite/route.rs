//! A server that is reached directly, or through a pooler.

use mendpool::{PgPool, PoolConfig};
use testkit::{Cluster, PgBouncer, Proxy, Rules, StandIn};

use crate::support::{cluster, config, pool, scrape};

/// Makes two tests of each of these functions, which take a [`Route`].
macro_rules! on_both_routes {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use crate::route::Route;

            #[tokio::test]
            async fn direct() {
                super::$name(&Route::direct(stringify!($name)).await).await;
            }

            #[tokio::test]
            async fn pooled() {
                super::$name(&Route::pooled(stringify!($name)).await).await;
            }
        }
    )*};
}
pub(crate) use on_both_routes;

/// The pool, then `link`, then any pooler, then `address`, then the server.
pub struct Route {
    /// It has the table `numbers`, and the commit table.
    pub cluster: Cluster,
    pub address: Proxy,
    pub link: Proxy,
    bouncer: Option<PgBouncer>,
    _stand_in: Option<StandIn>,
    name: String,
}

impl Route {
    pub async fn direct(name: &str) -> Self {
        Self::start(name.to_owned(), false).await
    }

    pub async fn pooled(name: &str) -> Self {
        Self::start(format!("{name}_pooled"), true).await
    }

    /// Through a pooler that keeps unnamed statements.
    pub async fn odyssey(name: &str) -> Self {
        let direct = Self::direct(name).await;
        let stand_in = StandIn::start(direct.address.addr(), Rules::Odyssey).await;
        Self {
            link: Proxy::start(stand_in.addr()).await,
            _stand_in: Some(stand_in),
            ..direct
        }
    }

    async fn start(name: String, is_pooled: bool) -> Self {
        let cluster = cluster().await;
        let setup = pool(&cluster.url(), config("route"));
        setup.create_commit_table().await.unwrap();
        setup.close().await;
        let address = Proxy::start(cluster.addr()).await;
        // By default it waits 15 s before it tries a server that has failed again.
        let ini = "server_login_retry = 1";
        let bouncer = match is_pooled {
            true => Some(PgBouncer::in_front_of(address.addr(), ini).await),
            false => None,
        };
        let link = Proxy::start(bouncer.as_ref().map_or(address.addr(), PgBouncer::addr)).await;
        Self {
            cluster,
            address,
            link,
            bouncer,
            _stand_in: None,
            name,
        }
    }

    pub fn is_pooled(&self) -> bool {
        self.bouncer.is_some()
    }

    /// The name of its pools, in logs and metrics.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn config(&self) -> PoolConfig {
        config(&self.name)
    }

    pub fn pool(&self, max_size: usize) -> PgPool {
        pool(&self.link.url(), self.config().max_size(max_size))
    }

    pub async fn numbers(&self) -> Vec<i64> {
        self.cluster.numbers().await
    }

    /// How many settlings ended as applied, not applied, and unknown.
    pub fn settlings(&self) -> [u32; 3] {
        let scrape = scrape(&self.name);
        ["applied", "not_applied", "unknown"].map(|result| {
            let labels = [("pool", self.name.as_str()), ("result", result)];
            scrape.sum("mendpool_settlings_total", &labels) as u32
        })
    }
}
