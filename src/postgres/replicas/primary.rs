//! A read's attempts on the primary's pool, which may have missed a promotion.

use std::pin::pin;

use futures_util::future::Either::{Left, Right};

use super::destination::{Destination, Reason};
use super::lsn_check::{LsnCheck, LsnStatus};
use super::position::Bounds;
use super::way_back::WayBack;
use crate::error::Error;
use crate::pool::{Checkout, Failure, Pooled, Underway};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::Context;
use crate::verdict::Verdict;

/// `None` if the read is to go back to the replicas.
pub(super) async fn run<B: PgBackend, T, E, A, S>(
    bounds: Bounds,
    context: Context<'_, B>,
    underway: &mut Underway<'_, B>,
    destination: &Destination,
    alone: A,
    shared: S,
    way_back: &mut WayBack<'_, B>,
) -> Option<Result<T, E>>
where
    A: AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
    S: AsyncFnOnce(&Context<'_, B>, Checkout) -> Result<Option<T>, Failure<E>> + Clone,
    E: From<Error>,
{
    let mut may_search = true;
    loop {
        let is_watched = way_back.may_leave_attempt;
        let check = LsnCheck::for_primary(context.pool, bounds, may_search, is_watched);
        let context = Context {
            check: check.as_ref().map(|check| check as _),
            ..context
        };
        let (alone, shared, check, checkout) = (
            alone.clone(),
            shared.clone(),
            check.as_ref(),
            underway.checkout(),
        );
        let attempts = async {
            if let Some(result) = underway.shortcut(pin!(shared(&context, checkout))).await {
                return Some(result);
            }
            let attempt = async move |connection: &mut Pooled<B>| {
                let result = alone(&context, connection).await;
                result.map_err(|failure| judge(check, failure))
            };
            match Box::pin(underway.retry(attempt, pin!(way_back.instead_of_queueing()))).await {
                Left(result) => Some(result),
                Right(()) => None,
            }
        };
        let result = tokio::select! {
            biased;
            result = attempts => result?,
            () = way_back.instead_of_silence(check) => {
                way_back.may_leave_attempt = false;
                return None;
            }
        };
        match check.and_then(LsnCheck::status) {
            Some(LsnStatus::Searching) => drop(result),
            status => {
                if status == Some(LsnStatus::Missing) {
                    destination.set(Reason::PositionMissing);
                }
                return Some(result);
            }
        }
        // The connection has gone back by now, so a made-up position holds up nobody else.
        let search = pin!(async {
            LsnCheck::search_ended(context.pool).await;
            Ok(None)
        });
        if let Some(timed_out) = underway.shortcut(search).await {
            return Some(timed_out);
        }
        may_search = false;
    }
}

/// If the check has turned the attempt away, the next connection may do better.
fn judge<B: PgBackend, E>(check: Option<&LsnCheck<B>>, failure: Failure<E>) -> Failure<E> {
    let verdict = match check.and_then(LsnCheck::status) {
        Some(LsnStatus::Behind) => Verdict::not_run("behind"),
        // If the refusal lasts, the next attempt on a primary does not ask.
        Some(LsnStatus::Withheld) => Verdict::not_run("lag_unknown").at_most(3),
        Some(LsnStatus::Searching) => Verdict::failed(),
        _ => failure.verdict,
    };
    Failure { verdict, ..failure }
}
