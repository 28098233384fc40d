//! What the engine asks of a backend that watches its own connections.
//!
//! The app may wrap such a backend, and its connection, in types of its own. So an observer gets
//! them as `Any`, uses them where it knows them, and leaves the rest to `Backend::exercise`.

use std::any::Any;
use std::error::Error;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::link::Link;
use super::trace::Database;
use crate::error::Outcome;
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

    /// False if its server may have been replaced, which a check finds out. Also called under the
    /// pool's lock.
    fn is_trusted(&self, now: Instant) -> bool;

    /// Called just before a borrower gets the connection.
    fn lend(&self, connection: &mut dyn Any);

    /// Called on return, and must not block. If the connection is provably tidy, it sends a
    /// `probe`, whose reply nobody has to wait for.
    fn release(&self, connection: &dyn Any, probe: bool) -> Condition;

    /// The first step of a check: waits for what is outstanding, or cancels it.
    fn finish_work(&self, connection: &dyn Any) -> BoxFuture<'_, ()>;

    /// The last step of a check. A connection that was `exercised` and is not tidy is doomed.
    fn end_check(&self, exercised: bool) -> BoxFuture<'_, ()>;

    /// Reads and writes what it can right now, since the connection's own runtime may be blocked.
    fn catch_up(&self);

    /// What a probe without an answer calls for.
    fn on_probe_timeout(&self) -> Action;

    /// One of the pool's own calls begins an attempt, with nothing cached if `afresh`. Until
    /// `attempt_succeeded`, whatever is outstanding on return is known to be abandoned.
    fn begin_attempt(&self, afresh: bool);

    fn attempt_succeeded(&self);

    /// What became of the requests since `begin_attempt`, given that they ended in `error`.
    fn judge(&self, error: &(dyn Error + 'static)) -> BoxFuture<'_, AttemptReport>;

    /// What became of them, given that their attempt has been dropped. It waits for no reply.
    fn outcome_so_far(&self) -> BoxFuture<'_, Outcome>;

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

pub(crate) struct AttemptReport {
    pub(crate) outcome: Outcome,
    pub(crate) verdict: Verdict,
    /// Why the connection ended, if it did.
    pub(crate) cause_of_end: Option<String>,
}
