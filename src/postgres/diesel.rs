//! diesel-async's connection, on the same sessions as the pool's own.
//!
//! Diesel takes the driver's client for itself. The machine beneath it works as ever.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use deadpool_postgres::Client;
use diesel::connection::CacheSize;
use diesel::result::{DatabaseErrorKind, Error as DieselError};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;

use crate::backend::{Backend, ConnectError};
use crate::error::Error;
use crate::pool::{Dial, Pool};
use crate::postgres::backend::{CancelHandle, PgBackend, PgObserver, Postgres};
use crate::postgres::connection::{Connection, Versions};
use crate::postgres::error::{LOGGED_IN, is_refused_by_driver};
use crate::postgres::protocol::ServerError;
use crate::verdict::{Action, Verdict, reason};

/// A pool of diesel-async's PostgreSQL connections.
pub type DieselPool = Pool<Diesel>;

/// The backend of a [`DieselPool`], for diesel-async 0.10. It needs the `diesel` feature.
///
/// ```no_run
/// use diesel_async::RunQueryDsl;
/// use mendpool::postgres::{Diesel, DieselPool, Postgres};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let backend = Diesel::new(Postgres::new("postgres://app@localhost/app")?)?;
/// let pool = DieselPool::with_backend(backend, Default::default())?;
/// diesel::sql_query("DELETE FROM visits").execute(&mut pool.get().await?).await?;
/// # Ok(()) }
/// ```
///
/// The pool heals, cleans and reports as a `PgPool` does. It has `create_commit_table` and
/// `position`, and its scopes have [`get`](super::Scope::get) and [`run`](super::Scope::run) with
/// the same options. Under `exactly_once`, a write that was cut off and not stored is Diesel's
/// `SerializationFailure`.
///
/// # Migrations
///
/// `AsyncMigrationHarness` takes the pool's handle. DDL on any of the pool's connections clears
/// Diesel's cached statements on all of them. After DDL from elsewhere a borrower sees one error,
/// and `run` sees none.
///
/// Diesel cannot be made to forget the id of a custom type. After such a type was dropped and made
/// again, each connection that knew it fails once, and is closed. `pool.reset()` avoids that.
///
/// # What differs from a `PgPool`
///
/// - Listeners, locks and the heartbeat need a `PgPool`. Build one beside it: unused, it opens no
///   connection.
/// - Every transaction ends at the return, also that of `begin_test_transaction`.
/// - Diesel looks up a custom type by its name, once for each connection. So scopes with different
///   `search_path`s must share their custom types.
/// - Diesel's statement cache is bounded only by its bytes of SQL. Clearing it also turns it back
///   on, so `set_prepared_statement_cache_size` does not last.
/// - Diesel sends `SET TIME ZONE 'UTC'` and `SET CLIENT_ENCODING` after `on_connect` has run, and
///   cleaning keeps them.
/// - Take `cancel_handle()` or `cancel_token()` from the pool's handle, since that of a bare
///   `AsyncPgConnection` has no address.
/// - `notifications_stream()` yields nothing.
#[derive(Debug)]
pub struct Diesel(Postgres);

/// What a [`DieselPool`] lends. It derefs to [`AsyncPgConnection`], so Diesel takes it, and the
/// handle around it, wherever it takes a connection.
pub struct DieselConnection {
    diesel: AsyncPgConnection,
    observer: PgObserver,
    /// The session's, when Diesel's own state was last brought into line with it.
    seen: Versions,
    /// The session ends when this is dropped, though the driver's client is no longer in it.
    _shell: Client,
}

impl Diesel {
    /// Connects as `postgres` says, with its TLS, credentials and `on_connect` hook.
    ///
    /// # Errors
    /// None at present.
    pub fn new(postgres: Postgres) -> Result<Self, Error> {
        let apps_own = postgres.options().classify.clone();
        Ok(Self(postgres.override_action(move |error| {
            let action = apps_own.as_ref().and_then(|classify| classify(error));
            action.or(may_name_dropped_type(error).then_some(Action::Close))
        })))
    }
}

/// Diesel cannot be made to forget the id of a type, so only a new connection mends that.
fn may_name_dropped_type(error: &ServerError) -> bool {
    // The server translates no message of this code.
    *error.code() == SqlState::INTERNAL_ERROR
        && error.message().starts_with("cache lookup failed for type")
}

impl Backend for Diesel {
    type Connection = DieselConnection;
    type Error = DieselError;
    const IS_PROBED_BY_OBSERVER: bool = true;

    async fn connect(&self) -> Result<DieselConnection, ConnectError> {
        let (mut shell, observer) = self.0.open().await?;
        observer.session.ignore_types();
        let client = std::mem::replace(&mut **shell, closed_client().await?);
        let diesel = AsyncPgConnection::try_from(client).await?;
        Dial::current().observe_with(Arc::new(observer.clone()));
        Ok(DieselConnection {
            diesel,
            seen: observer.session.versions(),
            observer,
            _shell: shell,
        })
    }

    /// Also rolls back an open transaction, and cleans the session.
    async fn exercise(&self, connection: &mut DieselConnection) -> Result<(), DieselError> {
        connection.observer.clone().exercise(connection).await?;
        *connection.transaction_state() = Default::default();
        Ok(())
    }

    /// As for [`Postgres`].
    fn classify(&self, error: &DieselError) -> Verdict {
        use DatabaseErrorKind::{ClosedConnection, UnableToSendCommand};
        let alone = match error {
            // If this session saw no such failure, it may be another connection's.
            DieselError::DatabaseError(ClosedConnection | UnableToSendCommand, cause)
                if !is_refused_by_driver(cause.message()) =>
            {
                Verdict::unknown(reason::CONNECTION_LOST).at_most(0)
            }
            _ => Verdict::failed(),
        };
        alone.unless_observed()
    }

    fn endpoint(&self) -> String {
        self.0.endpoint()
    }
}

impl PgBackend for Diesel {
    fn postgres(&self) -> &Postgres {
        &self.0
    }

    async fn select_one(connection: &mut DieselConnection) -> Result<(), DieselError> {
        connection.batch_execute("SELECT 1").await
    }
}

/// deadpool's client does not give up the driver's, except in exchange for another.
async fn closed_client() -> Result<tokio_postgres::Client, tokio_postgres::Error> {
    let server = tokio::io::join(LOGGED_IN, tokio::io::sink());
    let mut login = tokio_postgres::Config::new();
    Ok(login.user("nobody").connect_raw(server, NoTls).await?.0)
}

impl DieselConnection {
    /// A way to cancel this borrower's running statement from another task.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle::new(self.observer.clone())
    }

    /// The same, under Diesel's name. Diesel's own token does not know the server's address.
    pub fn cancel_token(&self) -> CancelHandle {
        self.cancel_handle()
    }

    /// Diesel keeps its own statements and its own idea of the transaction, which the pool's
    /// work on the session can outdate.
    fn refresh(&mut self) {
        let now = self.observer.session.versions();
        let before = std::mem::replace(&mut self.seen, now);
        if now.loan != before.loan {
            *self.diesel.transaction_state() = Default::default();
        }
        if now.statements != before.statements {
            // Only a change of size empties the cache.
            (self.diesel).set_prepared_statement_cache_size(CacheSize::Disabled);
            (self.diesel).set_prepared_statement_cache_size(CacheSize::Unbounded);
        }
    }
}

impl Connection for DieselConnection {
    type Error = DieselError;

    async fn probe(&mut self) -> Result<(), DieselError> {
        self.batch_execute("").await
    }

    fn clear_caches(&mut self) {
        self.refresh();
    }

    fn client(&self) -> Option<&Client> {
        None
    }
}

impl Deref for DieselConnection {
    type Target = AsyncPgConnection;

    fn deref(&self) -> &AsyncPgConnection {
        &self.diesel
    }
}

impl DerefMut for DieselConnection {
    fn deref_mut(&mut self) -> &mut AsyncPgConnection {
        self.refresh();
        &mut self.diesel
    }
}

impl fmt::Debug for DieselConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DieselConnection").finish_non_exhaustive()
    }
}
