//! Reads that share a connection, instead of queueing for one.
//!
//! To the pool a lease is one borrower, who soon gives the connection back. The wire's account of
//! it covers all of its reads, so each goes by the replies to its own requests.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, try_join};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::failure::Setback;
use super::pipeline::queue;
use super::runner::{Output, Params, Runner};
use super::statement::{close, has_escaped, open};
use super::terms::Terms;
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Call, Failure, patiently};
use crate::postgres::error::verdict_on_read;
use crate::postgres::pool::PgConnection;
use crate::postgres::session::Session;
use crate::postgres::wire::Sql;
use crate::verdict::{Effect, Verdict};

/// How long a lease takes new reads. Other callers get their turn when those have ended.
const LEASE: Duration = Duration::from_millis(20);
const DEPTH: usize = 16;
/// A read leaves a connection on which nothing has come for this long.
const STALL: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Leases {
    /// With the time at which each takes no more reads.
    open: Mutex<Vec<(Weak<Lease>, Instant)>>,
    vacancy: Notify,
}

/// The connection goes back when the last read has left.
struct Lease {
    connection: PgConnection,
    /// Held from a read's `BEGIN` until its end is queued. False once a read has left in between.
    turn: tokio::sync::Mutex<bool>,
}

/// `Ok(None)` if the statement is to run on a connection of its own.
pub(super) async fn attempt<T: Output>(
    terms: &Terms<'_>,
    call: Call,
    sql: &str,
    params: Params<'_>,
) -> Result<Option<T>, Failure<T, Error>> {
    let (pool, text) = (terms.pool, Sql::skim(sql.as_bytes(), T::IS_BATCH));
    if !text.looks_like_read || text.may_end_transaction() || !pool.is_full() {
        return Ok(None);
    }
    let leases = pool.backend().room::<Leases>();
    let limit = (terms.options.limits.timeout).unwrap_or(pool.config().acquire_timeout);
    let (lease, is_first) = tokio::select! {
        biased;
        own = pool.get_for(call, limit) => {
            (leases.open(own.map_err(|error| Failure::new(Verdict::failed(), error))?), true)
        }
        lease = leases.join() => (lease, false),
    };
    let runner = Runner::new(&lease.connection, terms);
    if terms.screens_first(runner.session) {
        return Ok(None);
    }
    let is_ahead = Some(runner.session).filter(|_| !is_first);
    let turn = unless_stalled(is_ahead, lease.turn.lock()).await;
    let Some(mut turn) = turn.filter(|is_clear| **is_clear) else {
        return Ok(None);
    };
    *turn = false;
    let (mut turn, mut end) = (Some(turn), None);
    let opening = unless_stalled(is_ahead, open(terms, runner)).map(|opened| opened.ok_or(()));
    let run = T::run(runner, sql, params, || {
        end = Some(queue(close(terms.ending(), runner.client)));
        if let Some(mut is_clear) = turn.take() {
            *is_clear = true;
        }
    });
    let Ok((opened, result)) = try_join(opening, run.map(Ok)).await else {
        return Ok(None);
    };
    drop(turn);
    let ended = OptionFuture::from(end).await.transpose();
    match (opened, result, ended) {
        (Ok(()), Ok(output), Ok(_)) => Ok(Some(output)),
        (Err(setback), ..) => judge(has_escaped(runner, &setback), setback),
        (_, Err(error), _) => judge(false, Setback::new("statement failed", error)),
        (.., Err(error)) => judge(false, Setback::new("cannot end the transaction", error)),
    }
}

fn judge<T>(may_have_written: bool, setback: Setback) -> Result<Option<T>, Failure<T, Error>> {
    // These are not the read's own failures, or only a connection of its own can tell.
    let is_foreign = |cause: &tokio_postgres::Error| {
        cause.code() == Some(&SqlState::IN_FAILED_SQL_TRANSACTION)
            || !may_have_written
                && matches!(
                    verdict_on_read(cause).effect,
                    Effect::Stale | Effect::ReadOnly
                )
    };
    let Some(cause) = setback.cause.filter(|cause| !is_foreign(cause)) else {
        return Ok(None);
    };
    let (verdict, outcome) = match may_have_written {
        true => (Verdict::unknown("proxy_error"), Outcome::Unknown),
        false => (verdict_on_read(&cause), Outcome::NotApplied),
    };
    let error = Error::caused(ErrorKind::Statement, &setback.context, cause);
    Err(Failure::new(verdict, error.with_outcome(outcome)))
}

/// A read ahead may be slow, or have lost its caller, who alone could have had it cancelled.
async fn unless_stalled<F: Future>(behind: Option<&Session>, wait: F) -> Option<F::Output> {
    let Some(session) = behind else {
        return Some(wait.await);
    };
    let mut wait = pin!(wait);
    loop {
        let reads = session.pulse().reads;
        let output = patiently(STALL, &mut wait).await;
        if output.is_some() || session.pulse().reads == reads {
            return output;
        }
    }
}

impl Leases {
    fn open(&self, connection: PgConnection) -> Arc<Lease> {
        let session = &connection.member().session;
        session.begin_attempt();
        // A pooler takes one transaction at a time, so nothing would be gained.
        let is_shareable = !session.server().shares_backend();
        let turn = tokio::sync::Mutex::new(true);
        let lease = Arc::new(Lease { connection, turn });
        if is_shareable {
            let mut open = self.open.lock();
            open.retain(|(lease, _)| lease.strong_count() > 0);
            open.push((Arc::downgrade(&lease), Instant::now() + LEASE));
            (1..DEPTH).for_each(|_| self.vacancy.notify_one());
        }
        lease
    }

    /// The caller sets the deadline.
    async fn join(&self) -> Arc<Lease> {
        loop {
            if let Some(lease) = self.shortest() {
                return lease;
            }
            self.vacancy.notified().await;
        }
    }

    fn shortest(&self) -> Option<Arc<Lease>> {
        let (now, open) = (Instant::now(), self.open.lock());
        (open.iter())
            .filter(|(lease, until)| now < *until && (1..DEPTH).contains(&lease.strong_count()))
            .min_by_key(|(lease, _)| lease.strong_count())
            .and_then(|(lease, _)| lease.upgrade())
    }
}
