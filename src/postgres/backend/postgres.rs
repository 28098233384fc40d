//! What only PostgreSQL needs to be told.

use std::error::Error as StdError;
use std::fmt;
use std::sync::{Arc, OnceLock};

use deadpool_postgres::Client;
use futures_util::future::BoxFuture;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

use crate::error::Error;
use crate::postgres::connect::Options;
use crate::postgres::connect::credentials::Credentials;
use crate::postgres::connect::settings::Settings;
use crate::postgres::connect::transport::{Socket, Transport};
use crate::postgres::connection::Extensions;
use crate::postgres::hosts::Dialer;
use crate::postgres::protocol::{Pooler, ServerError};
use crate::postgres::queries::commit_table::CommitTable;
use crate::postgres::watchdog::Watchdog;
use crate::verdict::Action;

/// How to reach a PostgreSQL server, for [`Pool::with_backend`](crate::Pool::with_backend).
///
/// ```no_run
/// use mendpool::{Pool, PoolConfig, Postgres};
///
/// let postgres = Postgres::from_env()?
///     .on_connect(|client| Box::pin(async { Ok(client.batch_execute("SET TIME ZONE 'UTC'").await?) }));
/// let pool = Pool::with_backend(postgres, PoolConfig::default())?;
/// # Ok::<(), mendpool::Error>(())
/// ```
#[must_use]
pub struct Postgres {
    options: Arc<Options>,
    /// Made at the first dial. This is why `Postgres` is not `Clone`: two pools must not share
    /// what they learn.
    watchdog: OnceLock<Arc<Watchdog>>,
    pub(crate) commit_table: Arc<CommitTable>,
    pub(crate) extensions: Extensions,
}

impl Postgres {
    /// From a libpq connection string, in URL or keyword form. Where it is silent, libpq's
    /// variables that demand security apply, such as `PGSSLMODE=verify-full`. None weakens or
    /// redirects it. The password file and a `service` are looked up where libpq would look.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the cause and never the password.
    pub fn new(connection_string: &str) -> Result<Self, Error> {
        Self::with_settings(Settings::parse(connection_string)?)
    }

    /// From `DATABASE_URL`, then from the `service` or `PGSERVICE`, then from libpq's other `PG*`
    /// variables. The first value for a setting wins.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn from_env() -> Result<Self, Error> {
        Self::with_settings(Settings::from_env()?)
    }

    /// From the driver's own configuration. Variables apply as in [`new`](Self::new).
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn from_config(config: &tokio_postgres::Config) -> Result<Self, Error> {
        Self::with_settings(Settings::from_config(config)?)
    }

    /// Uses this TLS connector instead of the built-in one. Verifying the server is then up to it,
    /// and `~/.postgresql` is not read.
    pub fn tls<T>(mut self, connector: T) -> Self
    where
        T: MakeTlsConnect<Socket> + Clone + Send + Sync + 'static,
        T::Stream: Send + 'static,
        T::TlsConnect: Send + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send + 'static,
    {
        self.options_mut().transport.set_connector(connector);
        self
    }

    /// Asks `provider` for the password at each dial, within `connect_timeout`: for IAM tokens and
    /// rotated secrets. If it fails, hangs or panics, the dial is tried again on the back-off.
    ///
    /// ```no_run
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// use mendpool::postgres::{Credentials, Postgres};
    ///
    /// let postgres = Postgres::new("postgres://app@db.example/app")?
    ///     .credentials(|| async { Ok(Credentials::password(fetch_token().await?)) });
    /// # Ok::<(), mendpool::Error>(())
    /// ```
    pub fn credentials<F>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, Box<dyn StdError + Send + Sync>>> + Send + 'static,
    {
        self.options_mut().credentials = Some(Arc::new(move || Box::pin(provider())));
        self
    }

    /// Runs `hook` on each new connection, within `connect_timeout`. The dial fails if it fails,
    /// panics or leaves a transaction open, and a statement that it leaves running is cancelled.
    ///
    /// It runs once. After each [cleaning](Self::clean_on_return) the pool sends again those of its
    /// statements that can set something, which takes in any query that calls a function.
    pub fn on_connect<F>(mut self, hook: F) -> Self
    where
        F: Fn(&mut Client) -> BoxFuture<'_, Result<(), Box<dyn StdError + Send + Sync>>>,
        F: Send + Sync + 'static,
    {
        self.options_mut().on_connect = Some(Arc::new(hook));
        self
    }

    /// Gives each borrower the session as the on-connect hook left it. The role, settings, advisory
    /// locks, `LISTEN`s, cursors and temporary tables of the last one are cleared, in front of the
    /// next request. Behind a pooler in transaction mode, where nothing can be
    /// cleared, SQL that would leave such state is refused. Default: on.
    pub fn clean_on_return(mut self, clean: bool) -> Self {
        self.options_mut().clean_on_return = clean;
        self
    }

    /// Says what is in front of the server, whatever the connection string says.
    ///
    /// By default each login finds out. A process id that is not the backend's own, or
    /// `pgbouncer=true`, means [`Pooler::Transaction`]. That is safe everywhere, but the server then
    /// parses a statement at each run, and the pool cannot look at a silent backend.
    ///
    /// Declare `None` or `Session` only if each connection does keep its backend. Otherwise a
    /// statement's name can mean another client's statement.
    ///
    /// ```
    /// use mendpool::postgres::{Pooler, Postgres};
    ///
    /// let postgres = Postgres::new("postgres://app@db.example:6432/app")?.pooler(Pooler::Session);
    /// # Ok::<(), mendpool::Error>(())
    /// ```
    pub fn pooler(mut self, pooler: Pooler) -> Self {
        self.options_mut().pooler = Some(pooler);
        self
    }

    /// Says that the pooler in transaction mode tracks prepared statements, as PgBouncer 1.21 and
    /// later can, so that they may stay prepared on the server. Default: off.
    pub fn pooler_supports_prepared_statements(mut self, supported: bool) -> Self {
        self.options_mut().pooler_prepares = supported;
        self
    }

    /// Decides what the pool does about a server error on an open connection. `None` leaves it to
    /// the pool. It runs as the error is read, so it must be quick, and must not use the pool.
    pub fn override_action(
        mut self,
        decide: impl Fn(&ServerError) -> Option<Action> + Send + Sync + 'static,
    ) -> Self {
        self.options_mut().classify = Some(Arc::new(decide));
        self
    }

    /// Names the table that [exactly-once](crate::postgres::Scope::exactly_once) writes use. Both names are
    /// taken as they are, with their case and without quotes. Default: `mendpool_commits`, on the
    /// connection's own `search_path`.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) unless each name has 1 to 63 bytes.
    pub fn commit_table(mut self, schema: &str, table: &str) -> Result<Self, Error> {
        self.commit_table = Arc::new(CommitTable::named(schema, table)?);
        Ok(self)
    }

    pub(crate) fn watchdog(&self) -> &Arc<Watchdog> {
        self.watchdog
            .get_or_init(|| Watchdog::new(Dialer::new(self.options.clone())))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn hosts(&self) -> String {
        let hosts = self.options.settings.hosts.iter().map(ToString::to_string);
        hosts.collect::<Vec<_>>().join(",")
    }

    fn with_settings(settings: Settings) -> Result<Self, Error> {
        let options = Options {
            transport: Transport::new(&settings)?,
            pooler: settings.pooler.then_some(Pooler::Transaction),
            settings: Arc::new(settings),
            credentials: None,
            on_connect: None,
            classify: None,
            clean_on_return: true,
            pooler_prepares: false,
        };
        Ok(Self {
            options: Arc::new(options),
            watchdog: OnceLock::new(),
            commit_table: Arc::default(),
            extensions: Extensions::default(),
        })
    }

    fn options_mut(&mut self) -> &mut Options {
        self.watchdog.take();
        Arc::make_mut(&mut self.options)
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres")
            .field("endpoint", &self.hosts())
            .finish_non_exhaustive()
    }
}
