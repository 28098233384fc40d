//! Reads that share a connection, instead of queueing for one.
//!
//! To the pool a ride is one borrower, who soon gives the connection back. The wire's account
//! covers all of its reads at once, so each goes by the replies to its own requests.
//!
//! Each request costs the server a packet, so one request ends a read's transaction and begins the
//! next. The pool rolls back the last, as it would any that a borrower left open.

use std::pin::{Pin, pin};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, try_join};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::pipeline::queue;
use super::runner::{Output, Params, Runner};
use super::statement::{has_escaped, open};
use super::terms::{Ending, Terms};
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Call, Failure, Supply, patiently};
use crate::postgres::backend::PgConnection;
use crate::postgres::error::{is_refusal, is_wrong_row_count, verdict_on_read};
use crate::postgres::protocol::Sql;
use crate::verdict::{Effect, Verdict};

/// A ride takes new reads for one to two times this, so that they do not all end at once. Other
/// callers get their turn when its reads have ended.
const BOARDING: Duration = Duration::from_millis(20);
const DEPTH: usize = 16;
/// A read leaves if none of those ahead of it has ended for this long.
const STALL: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Rides {
    /// With the time at which each takes no more reads.
    open: Mutex<Vec<(Weak<Ride>, Instant)>>,
    vacancy: Notify,
}

/// The connection goes back when the last read has left.
struct Ride {
    connection: PgConnection,
    /// DedicatedSession from a read's `BEGIN` until its statement is queued.
    turn: tokio::sync::Mutex<Ahead>,
    reads_ended: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq)]
enum Ahead {
    Nothing,
    EndedTransaction,
    OpenTransaction,
}

/// `Ok(None)` if the statement is to run on a connection of its own.
pub(super) async fn attempt<T: Output>(
    terms: &Terms<'_>,
    call: Call<'_>,
    sql: &str,
    params: Params<'_>,
) -> Result<Option<T>, Failure<T, Error>> {
    let (pool, text) = (terms.pool, Sql::read(sql.as_bytes()));
    if !text.looks_like_read || text.may_end_transaction() || terms.ending() != Ending::Rollback {
        return Ok(None);
    }
    let rides = pool.backend().extensions.get::<Rides>();
    let joined = match pool.supply() {
        Supply::NotFull => return Ok(None),
        Supply::Idle => None,
        Supply::AllInUse => rides.shortest(),
    };
    if let Some(ride) = joined {
        return read(&ride, terms, sql, params).await;
    }
    let limit = (terms.options.limits.timeout).unwrap_or(pool.config().acquire_timeout);
    let waiting = terms.trace.waiting();
    let ride = tokio::select! {
        biased;
        own = pool.get_for(call, limit) => {
            rides.open(own.map_err(|error| Failure::new(Verdict::failed(), error))?)
        }
        ride = rides.join() => ride,
    };
    drop(waiting);
    read(&ride, terms, sql, params).await
}

async fn read<T: Output>(
    ride: &Arc<Ride>,
    terms: &Terms<'_>,
    sql: &str,
    params: Params<'_>,
) -> Result<Option<T>, Failure<T, Error>> {
    let runner = Runner::new(&ride.connection, terms);
    let turn = match ride.turn.try_lock() {
        Ok(turn) => Some(turn),
        Err(_) => ride.unless_stalled(pin!(ride.turn.lock())).await,
    };
    let Some(mut turn) = turn.filter(|_| !terms.screens_first(runner.session)) else {
        return Ok(None);
    };
    terms.trace.attempt_begins(ride.connection.observer());
    let mut begin = terms.begin_sql();
    let ahead = std::mem::replace(&mut *turn, Ahead::OpenTransaction);
    if ahead == Ahead::OpenTransaction {
        // Not `AND CHAIN`, which forgets `READ ONLY` after an error.
        begin.insert_str(0, "ROLLBACK; ");
    }
    let (mut turn, mut end) = (Some(turn), None);
    let opening = pin!(open(terms, runner, &begin));
    let opening = async {
        match ahead {
            Ahead::Nothing => Ok(opening.await),
            _ => ride.unless_stalled(opening).await.ok_or(()),
        }
    };
    let run = T::run(runner, sql, params, || {
        if let Some(mut turn) = turn.take().filter(|_| Arc::strong_count(ride) == 1) {
            *turn = Ahead::EndedTransaction;
            end = Some(queue(runner.client.batch_execute("ROLLBACK")));
        }
    });
    let Ok((opened, result)) = try_join(opening, run.map(Ok)).await else {
        return Ok(None);
    };
    ride.reads_ended.fetch_add(1, Relaxed);
    // Waiting for the ROLLBACK leaves the connection fit to lend at once. It is not waited for
    // after a surplus row, since the rest of the rows come first.
    let is_whole = !result
        .as_ref()
        .is_err_and(|error| is_wrong_row_count(error));
    OptionFuture::from(end.filter(|_| is_whole)).await;
    let failure = |verdict, context: &str, cause, outcome| {
        let error = Error::caused(ErrorKind::Statement, context, cause);
        Failure::new(verdict, error.with_outcome(outcome))
    };
    match (opened, result) {
        (Ok(()), Ok(output)) => Ok(Some(output)),
        (Ok(()), Err(error)) => match verdict_on_read(&error) {
            // Only the wire's account can tell what these mean.
            verdict if matches!(verdict.effect, Effect::Stale | Effect::ReadOnly) => Ok(None),
            verdict => Err(failure(
                verdict,
                "statement failed",
                error,
                Outcome::NotApplied,
            )),
        },
        (Err(setback), result) => {
            let may_have_written =
                has_escaped(runner, &setback) && !result.is_err_and(|error| is_refusal(&error));
            match setback.cause.filter(|_| may_have_written) {
                Some(cause) => {
                    let verdict = Verdict::unknown("proxy_error");
                    Err(failure(verdict, &setback.context, cause, Outcome::Unknown))
                }
                // Another read of the ride may have caused the error, so this one runs again alone.
                None => Ok(None),
            }
        }
    }
}

impl Ride {
    /// A read ahead may be slow, or have lost its caller. It is cancelled only once all have left.
    async fn unless_stalled<F: Future>(&self, mut wait: Pin<&mut F>) -> Option<F::Output> {
        loop {
            let ended = self.reads_ended.load(Relaxed);
            let output = patiently(STALL, &mut wait).await;
            if output.is_some() || self.reads_ended.load(Relaxed) == ended {
                return output;
            }
        }
    }
}

impl Rides {
    fn open(&self, connection: PgConnection) -> Arc<Ride> {
        let session = &connection.pg().session;
        session.begin_attempt();
        // A pooler takes one transaction at a time, so nothing would be gained.
        let is_shareable = !session.server().shares_backend();
        let ride = Arc::new(Ride {
            connection,
            turn: Ahead::Nothing.into(),
            reads_ended: AtomicUsize::new(0),
        });
        if is_shareable {
            let until = Instant::now() + BOARDING.mul_f64(1.0 + fastrand::f64());
            let mut open = self.open.lock();
            open.retain(|(ride, _)| ride.strong_count() > 0);
            open.push((Arc::downgrade(&ride), until));
            drop(open);
            (1..DEPTH).for_each(|_| self.vacancy.notify_one());
        }
        ride
    }

    /// The caller sets the deadline.
    async fn join(&self) -> Arc<Ride> {
        loop {
            if let Some(ride) = self.shortest() {
                return ride;
            }
            self.vacancy.notified().await;
        }
    }

    fn shortest(&self) -> Option<Arc<Ride>> {
        let (now, open) = (Instant::now(), self.open.lock());
        (open.iter())
            .filter(|(ride, until)| now < *until && (1..DEPTH).contains(&ride.strong_count()))
            .min_by_key(|(ride, _)| ride.strong_count())
            .and_then(|(ride, _)| ride.upgrade())
    }
}
