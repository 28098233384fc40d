//! What the machine has to tell.

use super::server_error::ServerError;
use crate::postgres::queries::commit_table::Writer;

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// A request failed, and the connection goes on.
    Failed(WireError),
    /// Nothing more is sent, and nothing that arrives counts.
    Ended(WireError),
    /// A transaction has begun under terms with this `Check::id`.
    Began(u64, Answer),
    /// The loan waits for an answer.
    Needs(Need),
    /// The oldest of the pool's own queries has ended, with its rows or the frame of its error.
    Replied(Result<Rows, Vec<u8>>),
    /// `default_transaction_read_only` changed to this.
    ReadOnly(bool),
    /// The server is not a standby, or no longer.
    OutOfRecovery,
    /// `client_encoding` is no longer the UTF-8 that the driver speaks.
    WrongEncoding,
    /// A statement ran after which the next request must not share the cleaning's fate.
    CleaningIsHindered,
    /// A statement was found stale, and no error says so.
    Stale,
    /// `RESET ALL` or `DISCARD ALL` ran.
    SettingsReset,
    /// A statement that sets `synchronous_commit` ran.
    CommitModeSet,
    /// SQL's `PREPARE` ran, or its `DEALLOCATE` of one statement.
    SqlPrepare,
    /// `DEALLOCATE ALL` or `DISCARD ALL` ran.
    Deallocated,
    /// DDL ran or was undone. Other connections see it only once it is `committed`.
    SchemaChanged { committed: bool },
    /// The client has tried to prepare a statement, and has had the time to cache it.
    Prepared,
    /// A COPY failed after it had begun, which can draw a reply that a pooler does not expect.
    CopyFailed,
}

/// What only the pool can find out, in the middle of a loan.
#[derive(Debug, PartialEq)]
pub(crate) enum Need {
    /// A new row in the commit table.
    Writer(Box<Writer>),
    /// Whether the writer's last attempt was committed.
    Settling(Box<Writer>),
    /// Whether the server will do, given this answer to the check of a borrower's transaction.
    Verdict(String),
}

/// DataRow frames.
pub(crate) type Rows = Vec<u8>;

/// The one value that a check's question returned. It is empty if there was no question.
pub(crate) type Answer = Result<String, ServerError>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum WireError {
    /// `rebinding`: it is about a statement that was prepared earlier, and nothing has run.
    Error { error: ServerError, rebinding: bool },
    /// The stream ended or failed, with no FATAL before it.
    Lost { outstanding: bool, forewarned: bool },
    /// The cleaning failed, so the request behind it has not run.
    Uncleaned(ServerError),
    /// The pool itself ended the connection.
    Aborted,
    /// A commit's wait for a synchronous standby was cancelled, or may have been. The server then
    /// reports success, though a failover would lose the commit.
    Unreplicated,
}

impl WireError {
    pub(super) const UNREPLICATED: &str =
        "a commit's wait for a synchronous standby was interrupted";

    pub fn server_error(&self) -> Option<&ServerError> {
        match self {
            Self::Error { error, .. } | Self::Uncleaned(error) => Some(error),
            _ => None,
        }
    }

    /// In words, if it can say that by itself.
    pub fn cause(&self) -> Option<&str> {
        match self {
            Self::Unreplicated => Some(Self::UNREPLICATED),
            _ => self.server_error().map(ServerError::message),
        }
    }
}
