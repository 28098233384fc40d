//! The pool's error, where the driver's is behind it.

use futures_util::future::join;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{Config, NoTls};

use crate::error::{Error, ErrorKind, FinalOutcome, chain};
use crate::postgres::protocol::{
    Decision, Facts, IN_DOUBT, Outcomes, Report, RequestOutcome, ServerError, WireError, Work,
    decide,
};
use crate::verdict::{Effect, Verdict};

/// AuthenticationOk and ReadyForQuery, for a driver that is to talk to no server.
pub(crate) const LOGGED_IN: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

impl Error {
    /// The server's error, with its DETAIL, if the driver's error is the cause of this one.
    pub fn as_db_error(&self) -> Option<&DbError> {
        self.get_ref()?
            .downcast_ref::<tokio_postgres::Error>()?
            .as_db_error()
    }

    /// Whether `query_one` found no row, as for a 404.
    ///
    /// The driver has one error for no row and for too many. So where `?` has made this error from
    /// the driver's, it is true for both.
    pub fn is_no_rows(&self) -> bool {
        self.is_no_rows
    }

    /// The SQLSTATE, if the server sent an error.
    pub fn code(&self) -> Option<&SqlState> {
        let seen_on_wire = || self.get_ref()?.downcast_ref().map(ServerError::code);
        self.as_db_error().map(DbError::code).or_else(seen_on_wire)
    }
}

tokio::task_local! {
    /// That of the innermost closure that the pool is running. The closure's error
    /// can be of any type, so the pool could not reach one of its own inside it any other way.
    pub(crate) static FINAL_OUTCOME: FinalOutcome;
}

/// Says only what the driver's error proves about the one request that failed.
///
/// | The driver's error | `kind()` | `outcome()` |
/// |---|---|---|
/// | a closed connection, a FATAL, a proxy's own error, 08007 or 40003 | `OutcomeUnknown` | `Unknown` |
/// | the server's, from a request that may have committed a part, which the pool adds to its CONTEXT | `Statement` | `Unknown` |
/// | the server's, from inside a function, trigger or procedure | `Statement` | `Unknown` |
/// | any other of the server's, or parameters that cannot be sent | `Statement` | `NotApplied` |
/// | anything else, such as the wrong number of rows | `Statement` | `Unknown` |
///
/// In one of the pool's closures it can say more: see [`Error::outcome`].
impl From<tokio_postgres::Error> for Error {
    fn from(cause: tokio_postgres::Error) -> Self {
        let server = cause.as_db_error().map(ServerError::from_driver);
        let note = server.as_ref().and_then(ServerError::note);
        let is_undone = match &server {
            // With a context it comes from inside a routine, which may have committed.
            Some(error) => {
                error.is_refusal() && note.map_or(!error.has_context(), |it| it != IN_DOUBT)
            }
            None => is_refused_by_driver(&cause.to_string()),
        };
        let decision = decide_alone(&cause, is_undone.then_some(RequestOutcome::Uncommitted));
        let is_no_rows = is_wrong_row_count(&cause);
        let mut error = statement_error(cause);
        error.is_no_rows = is_no_rows;
        match decision.verdict.effect {
            Effect::Unknown => error.into_unknown(),
            _ if note == Some(IN_DOUBT) => error,
            _ => (error.with_outcome(decision.outcome))
                .until(FINAL_OUTCOME.try_with(Clone::clone).ok()),
        }
    }
}

/// Its outcome is unknown.
pub(crate) fn statement_error(cause: tokio_postgres::Error) -> Error {
    let server = cause.as_db_error().map(ServerError::from_driver);
    let context = server.as_ref().and_then(failed_step);
    Error::caused(
        ErrorKind::Statement,
        context.unwrap_or("statement failed"),
        cause,
    )
}

/// Apps downcast the source to the driver's error. Only the driver can make one, so it is given an
/// empty result.
pub(crate) async fn no_rows() -> Error {
    const NO_DATA: &[u8] = b"n\0\0\0\x04Z\0\0\0\x05I";
    let (stream, mut server) = tokio::io::duplex(256);
    let serve = async {
        for reply in [LOGGED_IN, NO_DATA] {
            let _ = server.read(&mut [0; 256]).await;
            let _ = server.write_all(reply).await;
        }
    };
    let ask = async {
        let (client, connection) = Config::new().user("-").connect_raw(stream, NoTls).await?;
        let (row, _) = join(
            async move { client.query_typed_one("", &[]).await },
            connection,
        )
        .await;
        row
    };
    let cause = join(ask, serve).await.0.err();
    let mut error = cause.map_or_else(|| ErrorKind::Statement.into(), statement_error);
    error.is_no_rows = true;
    error
}

/// In words, if it is one of the pool's own statements that has failed.
pub(crate) fn failed_own_step(report: &Report) -> Option<&str> {
    failed_step(report.error.as_ref()?.server_error()?)
}

fn failed_step(error: &ServerError) -> Option<&str> {
    error.note().filter(|note| *note != IN_DOUBT)
}

/// The decision for an error that comes without the wire's report.
pub(crate) fn decide_alone(
    error: &tokio_postgres::Error,
    outcome: Option<RequestOutcome>,
) -> Decision {
    decide(&Facts {
        outcomes: outcome.map(|outcome| Outcomes::default().and(outcome)),
        ..Facts::of(wire_error(error, false).as_ref())
    })
}

/// The same for work that stores nothing. Any error that a stale statement can draw counts as one.
/// `None` unless the driver's error is the cause.
pub(crate) fn verdict_on_read(error: &Error) -> Option<Verdict> {
    let error = wire_error(error.get_ref()?.downcast_ref()?, true);
    let facts = Facts {
        work: Work::Harmless,
        ..Facts::of(error.as_ref())
    };
    Some(decide(&facts).verdict)
}

fn wire_error(error: &tokio_postgres::Error, rebinding: bool) -> Option<WireError> {
    match error.as_db_error() {
        Some(error) => Some(WireError::Error {
            error: ServerError::from_driver(error),
            rebinding,
        }),
        None => error.is_closed().then_some(WireError::Lost {
            outstanding: true,
            forewarned: false,
        }),
    }
}

/// The driver has no accessor for it, and a wrapping backend may have put it in an error of its own.
pub(crate) fn is_wrong_row_count(error: &(dyn std::error::Error + 'static)) -> bool {
    chain(error)
        .filter_map(|error| error.downcast_ref::<tokio_postgres::Error>())
        .any(|error| error.to_string().contains("unexpected number of rows"))
}

/// Whether the driver has refused to send a request. It says so only in the text of its error.
pub(crate) fn is_refused_by_driver(text: &str) -> bool {
    let refusals = ["error serializing parameter", "expected ", "error encoding"];
    refusals.iter().any(|start| text.starts_with(start))
}
