//! A server that is reached directly, or through PgBouncer.

use mendpool::postgres::Scope;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::tokio_postgres::{Client, Error};
use mendpool::{Outcome, PgPool, PoolConfig};
use testkit::{Cluster, PgBouncer, Proxy};

refinery::embed_migrations!("migrations");
pub use migrations::runner;

/// Part of the message in which the pool commits under `exactly_once()`.
const COMMIT: &[u8] = b"; COMMIT AND CHAIN";

/// Makes two tests of each of these functions, which take a [`Route`].
macro_rules! on_both_routes {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use crate::route::Route;

            #[tokio::test]
            async fn direct() {
                super::$name(&Route::start(false).await).await;
            }

            #[tokio::test]
            async fn pooled() {
                super::$name(&Route::start(true).await).await;
            }
        }
    )*};
}
pub(crate) use on_both_routes;

/// The pool, then `link`, then any pooler, then the server.
pub struct Route {
    /// It has one connection, so each borrower gets the one that the last has used.
    pub pool: PgPool,
    pub link: Proxy,
    _bouncer: Option<PgBouncer>,
    pub cluster: Cluster,
}

/// An id, a tenant and a body.
pub type Note = (i64, String, String);

impl Route {
    pub async fn start(is_pooled: bool) -> Self {
        let cluster = Cluster::start().await;
        // Row-level security does not bind a superuser.
        let role = "CREATE ROLE app LOGIN; GRANT CREATE ON SCHEMA public TO app";
        cluster.sql(role).await;
        let bouncer = match is_pooled {
            true => Some(PgBouncer::start(&cluster, "").await),
            false => None,
        };
        let link = Proxy::start(bouncer.as_ref().map_or(cluster.addr(), PgBouncer::addr)).await;
        let url = format!("postgres://app@{}/postgres", link.addr());
        let pool = PgPool::new(&url, PoolConfig::default().max_size(1)).unwrap();
        pool.create_commit_table().await.unwrap();
        Self {
            pool,
            link,
            _bouncer: bouncer,
            cluster,
        }
    }

    pub async fn migrate(&self) {
        let mut connection = self.pool.get().await.unwrap();
        let client: &mut Client = &mut connection;
        runner().run_async(client).await.unwrap();
    }

    pub fn tenant(&self, name: &str) -> Scope {
        self.pool.scope().set("app.tenant", name).exactly_once()
    }

    /// Runs `work` while the server's reply to its commit is lost.
    pub async fn losing_the_commit_reply<T>(&self, work: impl Future<Output = T>) -> T {
        let dials = self.link.attempts();
        self.link.drop_reply_to(COMMIT);
        let result = work.await;
        assert!(self.link.attempts() > dials, "no reply was lost");
        result
    }

    /// The notes of all tenants, as a superuser reads them.
    pub async fn stored(&self) -> Vec<Note> {
        let sql = "SELECT id, tenant, body FROM notes ORDER BY id";
        let rows = self.cluster.client().await.query(sql, &[]).await.unwrap();
        let notes = rows.iter().map(|row| (row.get(0), row.get(1), row.get(2)));
        notes.collect()
    }
}

pub fn note(id: i64, tenant: &str, body: &str) -> Note {
    (id, tenant.to_owned(), body.to_owned())
}

#[track_caller]
pub fn assert_not_applied(error: Error) {
    let code = Some(&SqlState::T_R_SERIALIZATION_FAILURE);
    assert_eq!(error.code(), code, "{error:?}");
    assert_eq!(mendpool::Error::from(error).outcome(), Outcome::NotApplied);
}
