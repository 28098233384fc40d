//! A pool of MySQL connections to a writable server, with a heartbeat.
//!
//! The pool does not see this protocol's errors by itself. Make requests with `Pool::run`, or pass
//! the errors of a borrowed connection to `Pooled::report`.
//!
//! `Pool::run` repeats a write that a read-only server refused. So use a borrowed connection for a
//! batch or a `CALL`, which may have committed something first.

mod heartbeat;

use mendpool::{Action, Backend, ConnectError, Verdict};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Error, Opts, OptsBuilder, ServerError};

const TOO_MANY_CONNECTIONS: u16 = 1040;
const DB_ACCESS_DENIED: u16 = 1044;
const ACCESS_DENIED: u16 = 1045;
const UNKNOWN_DATABASE: u16 = 1049;
const SERVER_SHUTDOWN: u16 = 1053;
const OPTION_PREVENTS_STATEMENT: u16 = 1290;
const CONNECTION_KILLED: u16 = 1927;

/// How to reach the server, for `Pool::with_backend`.
pub struct MySql(Opts);

impl MySql {
    /// From a URL such as `mysql://app@db.example/app`.
    pub fn new(url: &str) -> Result<Self, Error> {
        // Else the driver moves to whichever local socket the server names.
        let options = OptsBuilder::from_opts(Opts::from_url(url)?).prefer_socket(false);
        Ok(Self(options.into()))
    }
}

impl Backend for MySql {
    type Connection = Conn;
    type Error = Error;

    async fn connect(&self) -> Result<Conn, ConnectError> {
        let connected = Conn::new(self.0.clone()).await;
        let mut connection = connected.map_err(connect_error)?;
        // After a failover, DNS may still lead to the old server: the pool then dials again.
        self.exercise(&mut connection)
            .await
            .map_err(connect_error)?;
        Ok(connection)
    }

    async fn exercise(&self, connection: &mut Conn) -> Result<(), Error> {
        // The next borrower must not inherit a transaction, or write into one that nobody commits.
        let tidy = "ROLLBACK; SET autocommit = 1";
        connection.query_drop(tidy).await?;
        require_writable(connection).await
    }

    fn classify(&self, error: &Error) -> Verdict {
        match error {
            Error::Io(_) | Error::Driver(DriverError::ConnectionClosed) => {
                Verdict::unknown("connection_lost").then(Action::Reset)
            }
            Error::Server(error) => match error.code {
                SERVER_SHUTDOWN => Verdict::unknown("shutdown").then(Action::Reset),
                CONNECTION_KILLED => Verdict::unknown("killed").then(Action::Close),
                // Other options draw the same error code, so match the option's name, which is
                // never translated.
                OPTION_PREVENTS_STATEMENT if error.message.contains("read-only") => {
                    Verdict::not_run("read_only").then(Action::Reset)
                }
                _ => Verdict::failed(),
            },
            _ => Verdict::failed(),
        }
    }

    fn endpoint(&self) -> String {
        format!("{}:{}", self.0.ip_or_hostname(), self.0.tcp_port())
    }

    async fn disconnect(&self, connection: Conn) {
        let _ = connection.disconnect().await;
    }
}

fn connect_error(error: Error) -> ConnectError {
    match code(&error) {
        Some(DB_ACCESS_DENIED | ACCESS_DENIED | UNKNOWN_DATABASE) => {
            ConnectError::login_refused(error)
        }
        Some(TOO_MANY_CONNECTIONS) => ConnectError::too_many_connections(error),
        Some(OPTION_PREVENTS_STATEMENT) => ConnectError::wrong_role(error),
        _ => error.into(),
    }
}

/// Fails on a read-only server as a write would.
async fn require_writable(connection: &mut Conn) -> Result<(), Error> {
    let sql = "SELECT 1 FROM DUAL WHERE CAST(@@read_only AS CHAR) IN ('0', 'OFF')";
    match connection.query_first::<u8, _>(sql).await? {
        Some(_) => Ok(()),
        None => Err(Error::Server(ServerError {
            code: OPTION_PREVENTS_STATEMENT,
            state: "HY000".into(),
            message: "the server is read-only".into(),
        })),
    }
}

fn code(error: &Error) -> Option<u16> {
    match error {
        Error::Server(error) => Some(error.code),
        _ => None,
    }
}
