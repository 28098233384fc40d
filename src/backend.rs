//! What the engine needs to know about a protocol.

use std::error::Error as StdError;
use std::fmt;

use crate::error::{BoxError, Error, ErrorKind, Source, describe};
use crate::verdict::Verdict;

/// A protocol that [`Pool`](crate::Pool) can pool: how to open a connection, how to check it, and
/// what its errors mean. The pool adds its queue, reaping, resets, retries and metrics. With
/// `default-features = false` the crate builds without the PostgreSQL driver.
///
/// The pool puts a deadline on each of these methods, and may drop the future at any await. It
/// never uses a connection again after dropping a future that held it.
///
/// This backend is for a server that echoes each byte. The repository has others in `examples`, for
/// MySQL, Kafka and Aurora's Data API.
///
/// ```no_run
/// use std::{io, time::Duration};
///
/// use mendpool::{Action, Backend, ConnectError, Pool, PoolConfig, Verdict};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// use tokio::{net::TcpStream, time::timeout};
///
/// struct Echo(String);
///
/// async fn echo(stream: &mut TcpStream, byte: u8) -> io::Result<u8> {
///     let exchange = async {
///         stream.write_u8(byte).await?;
///         stream.read_u8().await
///     };
///     timeout(Duration::from_secs(5), exchange).await?
/// }
///
/// impl Backend for Echo {
///     type Connection = TcpStream;
///     type Error = io::Error;
///
///     async fn connect(&self) -> Result<TcpStream, ConnectError> {
///         Ok(TcpStream::connect(&self.0).await?)
///     }
///
///     async fn exercise(&self, stream: &mut TcpStream) -> io::Result<()> {
///         match echo(stream, 0).await? {
///             0 => Ok(()),
///             _ => Err(io::Error::other("read the reply to an earlier request")),
///         }
///     }
///
///     fn classify(&self, _: &io::Error) -> Verdict {
///         Verdict::unknown("connection_lost").then(Action::Close)
///     }
/// }
///
/// async fn example(address: String) -> Result<u8, mendpool::Error> {
///     let pool = Pool::with_backend(Echo(address), PoolConfig::default())?;
///     pool.idempotent().run("echo", async |stream| echo(stream, 7).await).await
/// }
/// ```
///
/// The pool puts no deadline on your own requests, so use the driver's, or add one as `echo` does.
/// Turn off the driver's own retries, or they may repeat a write before the pool sees the error.
///
/// # Wrapping `Postgres`
///
/// A backend that forwards `connect`, `exercise` and `classify` to `Postgres` is as safe as that.
/// Its connection may be the client, or a type that holds it. Its `exercise` runs on every return,
/// and cleaning keeps what its own `connect` sets.
///
/// The pool cannot watch a client if `connect` opens it in another task, or keeps several. Put
/// their settings in `on_connect`, and leave `exercise_on_return` on: it then rolls back, cleans
/// and cancels, all within one `check_timeout`. Such connections always count as borrowed, and
/// `reset()` does not make `Postgres` forget promotions, so restart the app after a restore from a
/// backup.
pub trait Backend: Send + Sync + Sized + 'static {
    /// What a borrower gets.
    type Connection: Send + 'static;
    /// What a request on a connection fails with.
    type Error: StdError + Send + Sync + 'static;

    /// Opens a connection. Cancelling it gives up the attempt.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, ConnectError>> + Send;

    /// Makes a cheap round trip within `check_timeout`, and fails unless the connection is fit for
    /// another borrower. It runs on return, and at checkout after `check_after_idle`. A failure
    /// closes the connection, and a timeout resets the pool. After it is cancelled the pool closes
    /// the connection.
    fn exercise(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Says what an error proves about the request, and what to do with the connection.
    fn classify(&self, error: &Self::Error) -> Verdict {
        let _ = error;
        Verdict::failed()
    }

    /// The `endpoint` label of the metrics, such as `host:port`. It must hold no secret.
    fn endpoint(&self) -> String {
        String::new()
    }

    /// Closes a connection politely. Cancelling it drops the connection.
    fn disconnect(&self, connection: Self::Connection) -> impl Future<Output = ()> + Send {
        async move { drop(connection) }
    }

    /// Whether the probe that its observer sends does all that `exercise` would for a tidy
    /// connection. A wrapper's `exercise` may do more.
    #[doc(hidden)]
    const IS_PROBED_BY_OBSERVER: bool = false;

    /// Queues a probe behind what the borrower has left, without waiting. False if it cannot.
    #[doc(hidden)]
    fn queue_probe(_connection: &Self::Connection) -> bool {
        false
    }

    /// Drops what the driver knows of custom types, in the middle of a loan.
    #[doc(hidden)]
    fn forget_types(_connection: &Self::Connection) {}
}

/// Why [`Backend::connect`] failed.
///
/// Any error converts into one with `?`, and the pool then tries again on its back-off.
#[derive(Clone)]
pub struct ConnectError {
    pub(crate) reason: DialFailure,
    pub(crate) message: String,
    pub(crate) source: Source,
}

impl ConnectError {
    /// A failure that waiting will not mend, such as a wrong password. Unless the pool has a
    /// working connection, its waiters fail at once with [`ErrorKind::LoginRefused`].
    pub fn login_refused(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::new(DialFailure::LoginRefused, error)
    }

    /// The server is up, but takes no more connections. The pool tries again, and meanwhile
    /// serves from those that it has: a caller who runs out of time gets [`ErrorKind::Busy`].
    pub fn too_many_connections(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::new(DialFailure::TooManyConnections, error)
    }

    /// The server is not the kind wanted, such as a read-only one. The pool tries again.
    pub fn wrong_role(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::new(DialFailure::WrongRole, error)
    }

    pub(crate) fn new(reason: DialFailure, error: impl Into<BoxError>) -> Self {
        let source = Source::from(error.into());
        Self {
            reason,
            message: describe(&*source),
            source,
        }
    }

    pub(crate) fn timed_out(message: &str) -> Self {
        let error = std::io::Error::new(std::io::ErrorKind::TimedOut, message);
        Self::new(DialFailure::Timeout, error)
    }

    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    pub(crate) fn to_error(&self, kind: ErrorKind, context: &str) -> Error {
        Error::new(kind, format!("{context}: {self}")).with_source(self.source.clone())
    }
}

impl<E: StdError + Send + Sync + 'static> From<E> for ConnectError {
    fn from(error: E) -> Self {
        Self::new(DialFailure::Unreachable, error)
    }
}

/// Without the source, which can hold the server's DETAIL.
impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectError")
            .field("reason", &self.reason)
            .field("message", &self.message)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DialFailure {
    Unreachable,
    Timeout,
    LoginRefused,
    TooManyConnections,
    WrongRole,
    Credentials,
}

impl DialFailure {
    pub(crate) const ALL: [Self; 6] = [
        Self::Unreachable,
        Self::Timeout,
        Self::LoginRefused,
        Self::TooManyConnections,
        Self::WrongRole,
        Self::Credentials,
    ];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Timeout => "timeout",
            Self::LoginRefused => "login_refused",
            Self::TooManyConnections => "too_many_connections",
            Self::WrongRole => "wrong_role",
            Self::Credentials => "credentials",
        }
    }
}
