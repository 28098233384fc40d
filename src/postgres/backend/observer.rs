//! One connection, as the engine observes it.

use std::error::Error;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout};

use crate::pool::{AttemptReport, Caller, Condition, Database, Link, Observer};
use crate::postgres::connection::{Connection, Session};
use crate::postgres::error::is_wrong_row_count;
use crate::postgres::protocol::Work;
use crate::postgres::watchdog::Watchdog;
use crate::shield::info;
use crate::verdict::{Action, Verdict, reason};

#[derive(Clone)]
pub(crate) struct PgObserver {
    pub(crate) session: Arc<Session>,
    pub(crate) watchdog: Arc<Watchdog>,
}

impl PgObserver {
    pub(crate) async fn exercise<C: Connection>(&self, connection: &mut C) -> Result<(), C::Error> {
        if self.session.is_lent() {
            self.check_unobserved(connection).await
        } else {
            self.probe_and_tidy(connection).await
        }
    }

    /// Tidying makes round trips of its own. A probe can bring news that calls for it.
    async fn probe_and_tidy<C: Connection>(&self, connection: &mut C) -> Result<(), C::Error> {
        if self.session.is_tidy() {
            connection.probe().await?;
        }
        self.session.tidy(connection).await;
        Ok(())
    }

    /// A whole check, for a connection whose pool got no observer from the dial: the app's backend
    /// opened it in another task, or holds several in one.
    async fn check_unobserved<C: Connection>(&self, connection: &mut C) -> Result<(), C::Error> {
        self.session.release(false);
        let finished = self.finish_work(&|| connection.client().is_some_and(queue_probe));
        finished.await;
        self.probe_and_tidy(connection).await?;
        self.end_check(true).await;
        self.session.lend(None);
        let Some(reason) = self.session.link().close_reason() else {
            return Ok(());
        };
        // The caller needs an error of the driver's type, which an aborted connection gives.
        self.session.abort(reason);
        connection.probe().await
    }
}

pub(super) fn queue_probe(client: &deadpool_postgres::Client) -> bool {
    // The driver queues a request at its first poll.
    client.check_connection().now_or_never();
    true
}

impl Observer for PgObserver {
    fn link(&self) -> &Arc<Link> {
        self.session.link()
    }

    fn database(&self) -> &dyn Database {
        &*self.session
    }

    fn is_held(&self) -> bool {
        self.session.has_client()
    }

    fn adopt(&self) {
        self.session.adopt();
    }

    fn condition(&self) -> Condition {
        self.session.condition()
    }

    fn is_trusted(&self, now: Instant) -> bool {
        !self.session.has_stale_caches() && self.watchdog.dialer.is_trusted(&self.session, now)
    }

    fn take_stale_types(&self) -> bool {
        self.session.take_stale_types()
    }

    fn lend(&self, borrower: Caller) {
        self.session.lend(Some(borrower));
    }

    fn release(&self, probe: bool) -> Condition {
        (self.session).release(probe && self.link().close_reason().is_none())
    }

    fn finish_work(&self, queue_probe: &dyn Fn() -> bool) -> BoxFuture<'_, ()> {
        self.session.catch_up();
        let probed = self.session.is_working() && queue_probe();
        Box::pin(async move {
            if !self.session.outwait_borrower(probed).await {
                info!(
                    pool = self.session.config().name,
                    "cancelling an abandoned statement"
                );
                self.link().mark_for_close("abandoned");
                self.watchdog.cancel_work(&self.session).await;
            }
        })
    }

    fn end_check(&self, exercised: bool) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if exercised && !self.session.is_tidy() {
                self.link().mark_for_close("probe_failed");
            }
            if exercised {
                self.watchdog.confirm_primary(&self.session).await;
            }
            if !self.session.is_role_in_doubt() {
                return;
            }
            // One that is marked for close could not ask the server itself, so the watchdog does.
            let changed = match self.link().close_reason() {
                Some(_) => self.watchdog.has_server_changed(&self.session).await,
                None => None,
            };
            if changed == Some(true) {
                self.link().report(Action::Reset, reason::ROLE_CHANGE);
            }
            self.session.resolve_role(changed != Some(false));
        })
    }

    fn catch_up(&self) {
        self.session.catch_up();
    }

    fn on_probe_timeout(&self) -> Action {
        // A probe queues in a pooler like any statement, so a late answer may only mean that it is busy.
        if self.session.server().shares_backend() {
            Action::Close
        } else {
            Action::Reset
        }
    }

    fn begin_attempt(&self, afresh: bool) {
        self.session.begin_attempt(afresh);
    }

    fn end_attempt(&self) -> Option<BoxFuture<'_, Option<AttemptReport>>> {
        (!self.session.end_attempt()).then(|| {
            async {
                self.session.await_status().await;
                if self.session.end_attempt() {
                    return None;
                }
                let report = self.session.report(Work::Several).await;
                // Another run would do the same, unless the connection ended before the transaction could.
                let verdict = match report.cause_of_end {
                    Some(_) => report.verdict,
                    None => Verdict::failed(),
                };
                Some(AttemptReport { verdict, ..report })
            }
            .boxed()
        })
    }

    fn report(&self, error: Option<&(dyn Error + 'static)>) -> BoxFuture<'_, AttemptReport> {
        match error.map(is_wrong_row_count) {
            Some(true) => Box::pin(self.session.report(Work::SingleIfWrite)),
            Some(false) => Box::pin(self.session.report(Work::Several)),
            None => Box::pin(self.session.report_now(Work::Several)),
        }
    }

    fn refused_by_role(&self) -> BoxFuture<'static, bool> {
        Box::pin(self.session.refused_by_role())
    }

    fn evict(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.link().mark_for_close("pool_closed");
            // Time for a look at the backend, and for a cancel without one if that fails.
            let limit = self.session.config().check_timeout * 3 / 2;
            self.session.catch_up();
            let _ = timeout(limit, self.watchdog.cancel_work(&self.session)).await;
            self.session.abort("the pool was closed");
        })
    }

    fn ended(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.session.ended())
    }
}
