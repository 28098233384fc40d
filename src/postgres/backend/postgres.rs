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

    /// Uses this TLS connector instead of the built-in one, such as that of `postgres-native-tls`
    /// or `postgres-openssl`, or `NoTls`. It needs only the `postgres` feature.
    ///
    /// `sslmode` still decides whether TLS is used. The connector alone decides what is verified
    /// and which certificate is sent, and `~/.postgresql` is not read. For `sslnegotiation=direct`
    /// it must offer the ALPN protocol `postgresql`.
    ///
    /// The pool cannot see what a connector verifies. So `verify-ca`, `verify-full`, `sslrootcert`,
    /// `sslcert`, `sslkey` and any limit on versions, SNI or client certificates make every TCP
    /// connection fail, with an error that names the setting. Configure the connector, and write
    /// `sslmode=require`.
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

    /// Asks `provider` for the password at each login, for IAM tokens and rotated secrets. It must
    /// answer within `connect_timeout`, so cache in it what is costly to fetch. Its error is logged
    /// as it is, so keep secrets out of that.
    ///
    /// ```no_run
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// use mendpool::postgres::{Credentials, Postgres};
    ///
    /// let postgres = Postgres::new("postgres://app@db.example/app")?
    ///     .credentials(|| async { Ok(Credentials::password(fetch_token().await?)) });
    /// # Ok::<(), mendpool::Error>(())
    /// ```
    ///
    /// - Open connections stay logged in when the secret is rotated. [`reset`](crate::Pool::reset)
    ///   replaces them.
    /// - If the server refuses the password, the pool asks once more. Then it serves from its open
    ///   connections, or fails the waiters with `LoginRefused` if it has none.
    /// - If the provider fails, hangs or panics, the pool warns once and keeps trying. Callers
    ///   wait, and then get `Unreachable` with the cause.
    pub fn credentials<F>(mut self, provider: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, Box<dyn StdError + Send + Sync>>> + Send + 'static,
    {
        self.options_mut().credentials = Some(Arc::new(move || Box::pin(provider())));
        self
    }

    /// Runs `hook` once on each new connection, before it is lent.
    ///
    /// The attempt to connect fails if the hook fails, panics, outlasts `connect_timeout` or leaves
    /// a transaction open. It is tried again, but a mistake in the hook's SQL (class 42) fails the
    /// waiters at once with `LoginRefused`. A statement that the hook leaves running is cancelled.
    ///
    /// The pool records the hook's SQL, and sends some of it again after each
    /// [cleaning](Self::clean_on_return). That part must be safe to repeat, and a lock that it
    /// takes is free for a moment each time.
    ///
    /// | The hook ran | Sent again |
    /// |---|---|
    /// | `SET`, `RESET`, `LISTEN`, `DO`, `CALL`, `EXECUTE`, `DECLARE`, or a query that may call a function | yes, with the same parameters |
    /// | a statement that makes a temporary table, or changes one that it has made | the same |
    /// | other writes, and DDL | no, but the role and the built-in user settings that they leave are restored |
    /// | other queries, `PREPARE`, or a statement that failed | no |
    ///
    /// A hook cannot be replayed if, for example, it runs `COPY FROM` or `pg_try_advisory_lock`,
    /// calls `set_config` in a write, sends over 1 MiB, or ignores an error inside a transaction.
    /// The pool then warns with the cause, and closes each connection on return.
    pub fn on_connect<F>(mut self, hook: F) -> Self
    where
        F: Fn(&mut Client) -> BoxFuture<'_, Result<(), Box<dyn StdError + Send + Sync>>>,
        F: Send + Sync + 'static,
    {
        self.options_mut().on_connect = Some(Arc::new(hook));
        self
    }

    /// Gives each borrower the session as the [hook](Self::on_connect) left it. Default: on.
    ///
    /// Cleaning clears the role, settings, advisory locks, `LISTEN`s, cursors and temporary tables,
    /// also those that a function made. A custom setting that was once made then reads `''`, not
    /// NULL. A connection whose borrower sent SQL's `PREPARE` or `DEALLOCATE` is closed.
    ///
    /// It keeps the driver's prepared statements, the settings of the connection string, the seed
    /// of `random()` and a `PREPARE` inside a function. It also keeps what `currval` and `lastval`
    /// return, since discarding that would waste cached numbers.
    ///
    /// It costs no round trip. It goes in front of the next borrower's first request, or leaves by
    /// itself after about a millisecond. If it fails, the connection is closed and that request has
    /// not run: the pool's own calls run it again, and a borrower gets 40001.
    ///
    /// Where failing is likely, the connection is cleaned before it is lent, within
    /// `check_timeout`. That is so after a borrower has left a transaction open, or has set
    /// `statement_timeout` or the session authorization, and always if the hook does more than
    /// `SET`, `set_config` and `LISTEN`.
    ///
    /// Behind a pooler in transaction mode nothing can be cleaned, so SQL that would leave such
    /// state is refused.
    ///
    /// With `false`, all that a borrower leaves reaches the next one, except an open transaction. A
    /// connection whose borrower undid the hook with `DISCARD ALL` or `RESET ALL` is then closed.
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

    /// Says that the pooler in transaction mode tracks prepared statements, so that they may keep
    /// their names. That saves the server the parsing, and lets it reuse plans. Default: off.
    ///
    /// It needs PgBouncer 1.21 or later with `max_prepared_statements` above 0, which is the
    /// default from 1.24. Such a statement ends in a comment, which keeps it apart from one with
    /// other columns or another time zone. Under a scope's settings it has no name.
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
