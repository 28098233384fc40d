//! What the engine asks of a backend that watches its own connections.
//!
//! An observer does not have the connection, which the app may have wrapped in a type of its own.
//! Whatever needs that happens in `Backend::exercise`.

use std::any::Any;
use std::error::Error as StdError;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::link::{Caller, Link};
use super::trace::Database;
use crate::error::{Error, ErrorKind, Outcome, Source};
use crate::verdict::{Action, Verdict};

pub(crate) trait Observer: Any + Send + Sync {
    fn link(&self) -> &Arc<Link>;

    fn database(&self) -> &dyn Database;

    /// Whether anyone still has the connection.
    fn is_held(&self) -> bool;

    /// The pool has taken the connection from its dial.
    fn adopt(&self);

    /// Called under the pool's lock, so it must not report.
    fn condition(&self) -> Condition;

    /// False if it needs a check before its next loan, as when its server may have been replaced.
    /// Also called under the pool's lock.
    fn is_trusted(&self, now: Instant) -> bool;

    /// Whether `Backend::forget_types` has come due since this was last asked.
    fn take_stale_types(&self) -> bool;

    /// Called just before a borrower gets the connection.
    fn lend(&self, borrower: Caller);

    /// Called on return, and must not block. If the connection is provably tidy, it sends a
    /// `probe`, whose reply nobody has to wait for.
    fn release(&self, probe: bool) -> Condition;

    /// The first step of a check: waits for what is outstanding, or cancels it. `queue_probe` is
    /// the backend's.
    fn finish_work(&self, queue_probe: &dyn Fn() -> bool) -> BoxFuture<'_, ()>;

    /// The last step of a check. A connection that was `exercised` and is not tidy is closed.
    fn end_check(&self, exercised: bool) -> BoxFuture<'_, ()>;

    /// Reads and writes what it can right now, since the connection's own runtime may be blocked.
    fn catch_up(&self);

    /// What a probe without an answer calls for.
    fn on_probe_timeout(&self) -> Action;

    /// One of the pool's own calls begins an attempt, with nothing cached if `afresh`. Until
    /// that has ended well, whatever is outstanding on return is known to be abandoned.
    fn begin_attempt(&self, afresh: bool);

    /// The work has returned `Ok`. If it may have left a transaction open, the result finds out, and
    /// reports if it has.
    fn end_attempt(&self) -> Option<BoxFuture<'_, Option<AttemptReport>>>;

    /// What became of the requests since `begin_attempt`, given that they ended in `error`. With
    /// none the attempt was dropped, and this waits for no reply.
    fn report(&self, error: Option<&(dyn StdError + 'static)>) -> BoxFuture<'_, AttemptReport>;

    /// Whether another connection might take the write that this one refused. The answer comes
    /// from the check that follows the return.
    fn refused_by_role(&self) -> BoxFuture<'static, bool>;

    /// Takes the connection from a borrower who outstayed the pool.
    fn evict(&self) -> BoxFuture<'_, ()>;

    /// Resolves when the socket is closed.
    fn ended(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Condition {
    Quiet,
    /// The probe sent on return has no answer yet.
    Probing,
    /// It needs a check before it is lent, which will take one round trip.
    Uncleaned,
    /// It needs a check before it is lent, which can take any time.
    Untidy,
}

/// What a connection has seen of an attempt that failed.
pub(crate) struct AttemptReport {
    pub(crate) outcome: Outcome,
    pub(crate) verdict: Verdict,
    /// It has moved data that another run would not find again, such as the source of a COPY.
    pub(crate) needs_idempotence: bool,
    /// Its cause may pass, so it would be repeated if it had taken no effect.
    pub(crate) is_transient: bool,
    /// The error that decided it.
    pub(crate) cause: Option<Source>,
    /// Why the connection ended, if it did.
    pub(crate) cause_of_end: Option<String>,
}

impl AttemptReport {
    /// For a call that has no error of the driver's to show.
    pub(crate) fn explain(&self, context: &str) -> Error {
        match &self.cause {
            Some(cause) => Error::caused_by(ErrorKind::Statement, context, cause.clone()),
            None => Error::new(ErrorKind::Statement, context),
        }
    }
}
