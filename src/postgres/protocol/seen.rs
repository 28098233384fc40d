//! What the scanner has to tell.

use super::fate::RequestOutcome;
use super::server_error::ServerError;

#[derive(Debug, PartialEq)]
pub(crate) enum Seen {
    /// `request` counts from 0, which is the login.
    Fate {
        request: u64,
        fate: RequestOutcome,
    },
    WireError(WireError),
    /// `default_transaction_read_only` changed to this.
    ReadOnly(bool),
    /// The server is not a standby, or no longer.
    OutOfRecovery,
    /// `client_encoding` is no longer the UTF-8 that the driver speaks.
    WrongEncoding,
    /// Some `SET` or `RESET` ran.
    Set,
    /// `RESET ALL` or `DISCARD ALL` ran.
    SettingsReset,
    /// A statement that sets `synchronous_commit` ran.
    CommitModeSet,
    /// SQL's `PREPARE` ran, or its `DEALLOCATE` of one statement.
    SqlPrepare,
    /// `DEALLOCATE ALL` or `DISCARD ALL` ran.
    Deallocated,
    /// DDL ran or was undone. Other connections see it only once it is `committed`.
    SchemaChanged {
        committed: bool,
    },
    /// The client has tried to prepare a statement, and has had the time to cache it.
    Prepared,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum WireError {
    /// `rebinding`: it is about a statement that was prepared earlier, and nothing has run.
    Error { error: ServerError, rebinding: bool },
    /// The stream ended or failed, with no FATAL before it.
    Lost { outstanding: bool, forewarned: bool },
    /// The pool itself ended the connection.
    Aborted,
    /// A commit's wait for a synchronous standby was cancelled, or may have been. The server then
    /// reports success, though a failover would lose the commit.
    Unreplicated,
    /// A COPY went wrong, after which replies cannot be matched to requests for sure.
    OutOfStep,
}

impl WireError {
    pub fn server_error(&self) -> Option<&ServerError> {
        match self {
            Self::Error { error, .. } => Some(error),
            _ => None,
        }
    }
}
