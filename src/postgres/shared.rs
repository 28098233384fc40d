//! Reads that share a connection, instead of queueing for one.
//!
//! To the pool a shared connection has one borrower, who soon gives it back. The connection's report
//! covers all of its reads at once, so each goes by the reply to its own request.

use std::pin::{Pin, pin};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, try_join};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::{Error, Outcome};
use crate::pool::{Checkout, Failure, Supply, patiently};
use crate::postgres::backend::PgConnection;
use crate::postgres::call::{Attempt, Context, Output, Params, Runner};
use crate::postgres::error::verdict_on_read;
use crate::postgres::protocol::{Ending, Span, Sql};
use crate::verdict::Effect;

/// A connection takes new reads for one to two times this, so that they do not all end at once.
/// Other callers get their turn when its reads have ended.
const JOIN_WINDOW: Duration = Duration::from_millis(20);
const DEPTH: usize = 16;
/// Fewer reads join a connection if the server would take longer than this for them.
const LONGEST_PIPELINE: Duration = Duration::from_millis(40);
/// How long a read waits for those ahead of it before it looks for something better. Between these,
/// it is twice what a read usually takes.
const SHORTEST_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// It leaves after this many waits in which no read has ended, even if it then has to queue.
const WAITS_TO_A_STALL: u32 = 3;

#[derive(Default)]
struct SharedConnections {
    /// With the time at which each takes no more reads.
    open: Mutex<Vec<(Weak<SharedConnection>, Instant)>>,
    vacancy: Notify,
    times: Mutex<Times>,
}

/// Moving averages of what a read takes.
#[derive(Default)]
struct Times {
    /// With none ahead of it, and so with a round trip.
    alone: Duration,
    /// From the end of the one ahead of it.
    on_server: Duration,
}

/// The connection goes back when the last read has left.
struct SharedConnection {
    connection: PgConnection,
    /// Held from a read's terms until its statement is queued. It says whether a read has gone ahead.
    turn: tokio::sync::Mutex<bool>,
    reads_ended: AtomicUsize,
}

/// `Ok(None)` if the statement is to run on a connection of its own.
pub(crate) async fn attempt<T: Output>(
    context: &Context<'_>,
    checkout: Checkout,
    sql: &str,
    params: Params<'_>,
) -> Result<Option<T>, Failure<Error>> {
    let pool = context.pool;
    if !Sql::read(sql.as_bytes()).looks_like_read || context.terms.ending() != Ending::Rollback {
        return Ok(None);
    }
    let all = pool.backend().extensions.get::<SharedConnections>();
    let joined = match pool.supply(&checkout) {
        Supply::NotFull => return Ok(None),
        Supply::Idle => None,
        Supply::AllInUse => all.least_busy(),
    };
    if let Some(shared) = joined {
        return shared.read(&all, context, &checkout, sql, params).await;
    }
    let found = context.get_unless::<_, Error>(checkout, pool.config().acquire_timeout, all.join());
    let shared = match found.await? {
        Either::Left(own) => all.open(own),
        Either::Right(shared) => shared,
    };
    shared.read(&all, context, &checkout, sql, params).await
}

impl SharedConnection {
    async fn read<T: Output>(
        &self,
        all: &SharedConnections,
        context: &Context<'_>,
        checkout: &Checkout,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Option<T>, Failure<Error>> {
        let runner = Runner::new(&self.connection, context.terms);
        let (client, session) = (runner.client, runner.session);
        let turn = match self.turn.try_lock() {
            Ok(turn) => Some(turn),
            Err(_) => {
                self.unless_held_up(all, context, checkout, pin!(self.turn.lock()))
                    .await
            }
        };
        let goes_alone = context.check.is_some_and(|check| check.goes_first(session));
        let Some(mut turn) = turn.filter(|_| !goes_alone) else {
            return Ok(None);
        };
        context.trace.attempt_begins(self.connection.observer());
        let ahead = std::mem::replace(&mut *turn, true).then(|| session.replies_so_far(client));
        let is_first = ahead.is_none();
        let ahead = async {
            if let Some(ahead) = ahead {
                (self
                    .unless_held_up(all, context, checkout, pin!(ahead))
                    .await)
                    .ok_or(())?;
            }
            Ok::<_, ()>(Instant::now())
        };
        let (mut attempt, mut turn) = (
            Attempt::begin(context, client, session, Span::Request),
            Some(turn),
        );
        let run = pin!(runner.run(sql, params, || drop(turn.take())));
        let Ok((its_turn, result)) = try_join(ahead, attempt.checked(run).map(Ok)).await else {
            return Ok(None);
        };
        self.reads_ended.fetch_add(1, Relaxed);
        all.note_read(is_first, its_turn.elapsed());
        let error = match result {
            Ok(output) => return Ok(Some(output)),
            Err(error) => error.with_outcome(Outcome::NotApplied),
        };
        match verdict_on_read(&error) {
            // Only the connection's report can tell what these mean, or what a failed check does.
            Some(verdict) if !matches!(verdict.effect, Effect::Stale | Effect::ReadOnly) => {
                Err(Failure::new(verdict, error))
            }
            _ => Ok(None),
        }
    }

    /// `None` if the read would be better off alone. It then has the place in the pool's queue that it
    /// would have had. A read ahead that has lost its caller is cancelled only once all have left.
    async fn unless_held_up<F: Future>(
        &self,
        all: &SharedConnections,
        context: &Context<'_>,
        checkout: &Checkout,
        mut turn: Pin<&mut F>,
    ) -> Option<F::Output> {
        let patience = (context.limits.timeout).map_or(Duration::MAX, |all| all / 4);
        let wait = (all.times.lock().alone * 2)
            .min(patience / 4)
            .clamp(SHORTEST_WAIT, LONGEST_WAIT);
        let (since, mut stalled) = (Instant::now(), 0);
        loop {
            let ended = self.reads_ended.load(Relaxed);
            let output = patiently(wait, &mut turn).await;
            let has_moved = self.reads_ended.load(Relaxed) != ended;
            stalled = if has_moved { 0 } else { stalled + 1 };
            if output.is_some()
                || stalled == WAITS_TO_A_STALL
                || since.elapsed() > patience
                || !matches!(context.pool.supply(checkout), Supply::AllInUse)
            {
                return output;
            }
        }
    }
}

impl SharedConnections {
    fn open(&self, connection: PgConnection) -> Arc<SharedConnection> {
        let session = &connection.pg().session;
        session.begin_attempt(false);
        // A pooler takes one transaction at a time, so nothing would be gained.
        let is_shareable = !session.server().shares_backend();
        let shared = Arc::new(SharedConnection {
            connection,
            turn: false.into(),
            reads_ended: AtomicUsize::new(0),
        });
        if is_shareable {
            let until = Instant::now() + JOIN_WINDOW.mul_f64(1.0 + fastrand::f64());
            let mut open = self.open.lock();
            open.retain(|(shared, _)| shared.strong_count() > 0);
            open.push((Arc::downgrade(&shared), until));
            drop(open);
            (1..self.depth()).for_each(|_| self.vacancy.notify_one());
        }
        shared
    }

    fn note_read(&self, was_first: bool, took: Duration) {
        let (took, times) = (took.min(LONGEST_WAIT), &mut *self.times.lock());
        if was_first {
            // A slow link is learnt at once, or the reads behind this one would all leave too soon.
            times.alone = match times.alone.is_zero() {
                true => took,
                false => (times.alone * 7 + took) / 8,
            };
            // This fades, so that sharing is tried again after reads that were too slow for it.
            times.on_server = times.on_server * 31 / 32;
        } else {
            times.on_server = (times.on_server * 7 + took) / 8;
        }
    }

    fn depth(&self) -> usize {
        let fitting = LONGEST_PIPELINE.div_duration_f64(self.times.lock().on_server);
        (fitting as usize).min(DEPTH)
    }

    /// The caller sets the deadline.
    async fn join(&self) -> Arc<SharedConnection> {
        loop {
            if let Some(shared) = self.least_busy() {
                return shared;
            }
            self.vacancy.notified().await;
        }
    }

    fn least_busy(&self) -> Option<Arc<SharedConnection>> {
        let (now, depth, open) = (Instant::now(), self.depth(), self.open.lock());
        (open.iter())
            .filter(|(shared, until)| now < *until && (1..depth).contains(&shared.strong_count()))
            .min_by_key(|(shared, _)| shared.strong_count())
            .and_then(|(shared, _)| shared.upgrade())
    }
}
