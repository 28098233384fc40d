//! Putting the account of a failed attempt in words.

use std::borrow::Cow;

use crate::error::{BoxError, Error, ErrorKind};
use crate::pool::Failure;
use crate::postgres::connection::{Account, Session};
use crate::postgres::protocol::Work;

/// Where an attempt stopped.
pub(super) struct Setback {
    pub context: Cow<'static, str>,
    /// The driver's error, where the call has it. Otherwise the wire's stands in.
    pub cause: Option<tokio_postgres::Error>,
}

impl Setback {
    pub const ROLLED_BACK: &str = "the transaction was rolled back";

    pub fn new(
        context: impl Into<Cow<'static, str>>,
        cause: impl Into<Option<tokio_postgres::Error>>,
    ) -> Self {
        Self {
            context: context.into(),
            cause: cause.into(),
        }
    }

    /// The wire decides. The driver takes a COMMIT that is answered with ROLLBACK for a success,
    /// and one that is acknowledged just before a FATAL for a failure.
    pub fn of_commit(
        session: &Session,
        reply: Result<(), tokio_postgres::Error>,
    ) -> Result<(), Self> {
        match reply {
            _ if session.has_committed_all() => Ok(()),
            Ok(()) => Err(Self::new(Self::ROLLED_BACK, None)),
            Err(error) => Err(Self::new("cannot commit", error)),
        }
    }

    /// Call it before anything more is sent.
    pub async fn judge<T, E>(self, session: &Session, work: Work) -> Failure<T, E> {
        self.with_account(Box::pin(session.account(work)).await)
    }

    pub fn with_account<T, E>(self, account: Account) -> Failure<T, E> {
        let cause = (self.cause.map(BoxError::from)).or(account.error.map(BoxError::from));
        let error = match cause {
            Some(cause) => Error::caused(ErrorKind::Statement, &self.context, cause),
            None => Error::new(ErrorKind::Statement, self.context),
        };
        let error = error
            .adding(account.cause_of_end)
            .with_outcome(account.decision.outcome);
        Failure::new(account.decision.verdict, error)
    }
}
