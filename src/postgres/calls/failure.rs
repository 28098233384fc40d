//! Putting the account of a failed attempt in words.

use crate::error::{BoxError, Error, ErrorKind};
use crate::pool::Failure;
use crate::postgres::session::Account;

/// `cause` is the driver's error, where the call has it. Otherwise the wire's stands in.
pub(super) fn failure<E>(
    account: Account,
    context: &str,
    cause: Option<tokio_postgres::Error>,
) -> Failure<E> {
    let cause = cause
        .map(BoxError::from)
        .or(account.error.map(BoxError::from));
    let error = match cause {
        Some(cause) => Error::caused(ErrorKind::Statement, context, cause),
        None => Error::new(ErrorKind::Statement, context),
    };
    let error = error
        .adding(account.cause_of_end)
        .with_outcome(account.decision.outcome);
    Failure::new(account.decision.verdict, error)
}
