//! A read's attempts on the primary's pool, which may have missed a promotion.

use std::pin::pin;

use super::Reads;
use super::destination::{Destination, Reason};
use super::lsn_check::{LsnCheck, LsnStatus};
use crate::error::Error;
use crate::pool::{Failure, Underway};
use crate::postgres::backend::{PgConnection, Postgres};
use crate::postgres::calls::terms::Terms;
use crate::verdict::Verdict;

pub(super) async fn run<T, E, A, S>(
    reads: &Reads,
    terms: Terms<'_>,
    underway: &mut Underway<'_, Postgres>,
    destination: &Destination,
    alone: A,
    shared: S,
) -> Result<T, E>
where
    A: AsyncFnOnce(&Terms<'_>, &mut PgConnection) -> Result<T, Failure<T, E>> + Clone,
    S: AsyncFnOnce(&Terms<'_>) -> Result<Option<T>, Failure<T, E>> + Clone,
    E: From<Error>,
{
    let mut may_search = true;
    loop {
        let screen = LsnCheck::for_primary(terms.pool, reads, may_search);
        let terms = Terms {
            screen: screen.as_ref(),
            ..terms
        };
        let result = underway.shortcut(pin!(shared.clone()(&terms))).await;
        let result = match result {
            Some(result) => result,
            None => {
                let alone = alone.clone();
                let attempt = async move |connection: &mut PgConnection| {
                    let result = alone(&terms, connection).await;
                    result.map_err(|failure| judge(&terms, failure))
                };
                Box::pin(underway.retry(attempt)).await
            }
        };
        match screen.as_ref().and_then(LsnCheck::status) {
            Some(LsnStatus::Searching) => drop(result),
            status => {
                if status == Some(LsnStatus::Missing) {
                    destination.set(Reason::PositionMissing);
                }
                return result;
            }
        }
        // The connection has gone back by now, so a made-up position holds up nobody else.
        let search = pin!(async {
            LsnCheck::search_ended(terms.pool).await;
            Ok(None)
        });
        if let Some(timed_out) = underway.shortcut(search).await {
            return timed_out;
        }
        may_search = false;
    }
}

/// If the screen has turned the attempt away, the next connection may do better.
fn judge<T, E>(terms: &Terms<'_>, failure: Failure<T, E>) -> Failure<T, E> {
    let verdict = match terms.screen.and_then(LsnCheck::status) {
        Some(LsnStatus::Behind) => Verdict::not_run("behind"),
        // If the refusal lasts, the next attempt on a primary does not ask.
        Some(LsnStatus::Withheld) => Verdict::not_run("lag_unknown").at_most(3),
        Some(LsnStatus::Searching) => Verdict::failed(),
        Some(LsnStatus::Fit | LsnStatus::Missing | LsnStatus::Serializable) | None => {
            failure.verdict
        }
    };
    Failure { verdict, ..failure }
}
