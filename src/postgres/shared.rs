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
use futures_util::future::try_join;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::error::{Error, Outcome};
use crate::pool::{Call, Failure, Supply, patiently};
use crate::postgres::backend::PgConnection;
use crate::postgres::call::{Attempt, Context, Output, Params, Runner};
use crate::postgres::error::verdict_on_read;
use crate::postgres::protocol::{Ending, Span, Sql};
use crate::verdict::{Effect, Verdict};

/// A connection takes new reads for one to two times this, so that they do not all end at once.
/// Other callers get their turn when its reads have ended.
const JOIN_WINDOW: Duration = Duration::from_millis(20);
const DEPTH: usize = 16;
/// A read leaves if none of those ahead of it has ended for this long.
const STALL: Duration = Duration::from_millis(500);

#[derive(Default)]
struct SharedConnections {
    /// With the time at which each takes no more reads.
    open: Mutex<Vec<(Weak<SharedConnection>, Instant)>>,
    vacancy: Notify,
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
    call: Call<'_>,
    sql: &str,
    params: Params<'_>,
) -> Result<Option<T>, Failure<Error>> {
    let pool = context.pool;
    if !Sql::read(sql.as_bytes()).looks_like_read || context.terms.ending() != Ending::Rollback {
        return Ok(None);
    }
    let all = pool.backend().extensions.get::<SharedConnections>();
    let joined = match pool.supply() {
        Supply::NotFull => return Ok(None),
        Supply::Idle => None,
        Supply::AllInUse => all.least_busy(),
    };
    if let Some(shared) = joined {
        return shared.read(context, sql, params).await;
    }
    let limit = (context.limits.timeout).unwrap_or(pool.config().acquire_timeout);
    let waiting = context.trace.waiting();
    let shared = tokio::select! {
        biased;
        own = pool.get_for(call, limit) => {
            all.open(own.map_err(|error| Failure::new(Verdict::failed(), error))?)
        }
        shared = all.join() => shared,
    };
    drop(waiting);
    shared.read(context, sql, params).await
}

impl SharedConnection {
    async fn read<T: Output>(
        &self,
        context: &Context<'_>,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Option<T>, Failure<Error>> {
        let runner = Runner::new(&self.connection, context.terms);
        let (client, session) = (runner.client, runner.session);
        let turn = match self.turn.try_lock() {
            Ok(turn) => Some(turn),
            Err(_) => self.unless_stalled(pin!(self.turn.lock())).await,
        };
        let goes_alone = context.check.is_some_and(|check| check.goes_first(session));
        let Some(mut turn) = turn.filter(|_| !goes_alone) else {
            return Ok(None);
        };
        context.trace.attempt_begins(self.connection.observer());
        let ahead = std::mem::replace(&mut *turn, true).then(|| session.replies_so_far(client));
        let ahead = async {
            match ahead {
                Some(ahead) => self.unless_stalled(pin!(ahead)).await.ok_or(()),
                None => Ok(()),
            }
        };
        let (mut attempt, mut turn) = (
            Attempt::begin(context, client, session, Span::Request),
            Some(turn),
        );
        let run = pin!(runner.run(sql, params, || drop(turn.take())));
        let Ok(((), result)) = try_join(ahead, attempt.checked(run).map(Ok)).await else {
            return Ok(None);
        };
        self.reads_ended.fetch_add(1, Relaxed);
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
            (1..DEPTH).for_each(|_| self.vacancy.notify_one());
        }
        shared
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
        let (now, open) = (Instant::now(), self.open.lock());
        (open.iter())
            .filter(|(shared, until)| now < *until && (1..DEPTH).contains(&shared.strong_count()))
            .min_by_key(|(shared, _)| shared.strong_count())
            .and_then(|(shared, _)| shared.upgrade())
    }
}
