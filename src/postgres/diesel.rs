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

/// The backend of a [`DieselPool`]. It needs the `diesel` feature.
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
    /// Connects as `postgres` says, with its TLS, credentials and hook.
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
