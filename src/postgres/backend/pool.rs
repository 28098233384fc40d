//! The engine's pool and handle, for PostgreSQL.

use std::any::Any;

use crate::backend::Backend;
use crate::config::PoolConfig;
use crate::error::Error;
use crate::pool::{Pool, Pooled};
use crate::postgres::backend::{CancelHandle, PgObserver, Postgres};

/// A pool of PostgreSQL connections.
pub type PgPool = Pool<Postgres>;

/// A borrowed PostgreSQL connection. It derefs to [`deadpool_postgres::Client`], so pass
/// `&connection` for a `&Client`, and `&*connection` for a `&impl GenericClient`.
pub type PgConnection = Pooled<Postgres>;

/// [`Postgres`], or Diesel's backend on top of it. The trait is sealed.
pub trait PgBackend: Backend {
    fn postgres(&self) -> &Postgres;

    /// A request that does nothing.
    fn select_one(
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

impl PgBackend for Postgres {
    fn postgres(&self) -> &Self {
        self
    }

    async fn select_one(client: &mut Self::Connection) -> Result<(), Self::Error> {
        client.batch_execute("SELECT 1").await
    }
}

impl PgPool {
    /// Builds a pool from a libpq connection string, in URL or keyword form. It does not wait for
    /// the server. For TLS of your own, credentials or hooks, see [`Postgres`].
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the string or a setting is invalid.
    pub fn new(connection_string: &str, config: PoolConfig) -> Result<Self, Error> {
        Self::with_backend(Postgres::new(connection_string)?, config)
    }
}

impl PgConnection {
    /// A way to cancel this borrower's running statement from another task. Take it before the
    /// statement starts.
    ///
    /// ```no_run
    /// # async fn example(client: mendpool::PgConnection, stop: tokio::sync::oneshot::Receiver<()>) {
    /// let handle = client.cancel_handle();
    /// tokio::spawn(async move { let _ = stop.await; handle.cancel().await });
    /// let cancelled = client.batch_execute("SELECT pg_sleep(600)").await; // fails with 57014
    /// # }
    /// ```
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle::new(self.pg().clone())
    }

    /// The same, under the driver's name. A token from a `Transaction` or a bare `&Client` is the
    /// driver's own, which does not know the server's address, and fails.
    pub fn cancel_token(&self) -> CancelHandle {
        self.cancel_handle()
    }
}

impl<B: PgBackend> Pooled<B> {
    pub(crate) fn pg(&self) -> &PgObserver {
        let observer = self.observer().map(|observer| &**observer as &dyn Any);
        observer
            .and_then(<dyn Any>::downcast_ref)
            .expect("every PostgreSQL connection is observed")
    }
}
