//! What the answer means on the primary's pool, which may have missed a promotion.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;

use super::{LsnCheck, LsnStatus};
use crate::pool::{Pool, SingleFlight};
use crate::postgres::backend::PgBackend;
use crate::postgres::connection::{Lineage, Session};
use crate::postgres::replicas::progress::{Progress, Timeline};
use crate::verdict::{Action, reason};

/// Anyone can make up a position from a later timeline, and each sets off a dial.
const PAUSE_BETWEEN_SEARCHES: Duration = Duration::from_secs(1);

#[derive(Default)]
struct SuccessorSearch(SingleFlight);

impl<B: PgBackend> LsnCheck<B> {
    /// The search has a deadline.
    pub async fn search_ended(primary: &Pool<B>) {
        let search = primary
            .backend()
            .postgres()
            .extensions
            .get::<SuccessorSearch>()
            .0
            .latest();
        OptionFuture::from(search).await;
    }

    pub(super) fn status_of_primary(
        &self,
        progress: Progress,
        may_search: bool,
        session: &Session,
    ) -> LsnStatus {
        let Progress {
            reached,
            is_standby,
        } = progress;
        let (backend, own) = (self.primary.backend().postgres(), reached.lineage);
        let dialer = &backend.watchdog().dialer;
        if !is_standby {
            Timeline::note(backend, reached);
        } else if self.needs_primary {
            // As after a refused write, the pool looks for a primary.
            dialer.note_refused_write();
            return LsnStatus::Behind;
        }
        let lacking = self.lag_of(reached).and(self.wanted.after);
        match lacking.map(|position| position.lineage) {
            None => LsnStatus::Fit,
            // A failover is under way, and this one may yet catch up.
            Some(wanted) if is_standby && wanted.cluster == own.cluster => LsnStatus::Behind,
            Some(wanted) if !wanted.is_later_than(own) => LsnStatus::Missing,
            Some(_) if dialer.has_met_later_than(own) => {
                session.link().report(Action::Reset, reason::ROLE_CHANGE);
                LsnStatus::Behind
            }
            Some(_) if may_search && self.search(own, session) => LsnStatus::Searching,
            Some(_) => LsnStatus::Missing,
        }
    }

    /// False if a search has only just ended, in vain.
    fn search(&self, own: Lineage, session: &Session) -> bool {
        let backend = self.primary.backend().postgres();
        let run = backend.extensions.get::<SuccessorSearch>().0.start(|| {
            let (watchdog, link) = (backend.watchdog().clone(), session.link().renewed());
            async move {
                watchdog.dialer.look_for_successor(own, &link).await;
                PAUSE_BETWEEN_SEARCHES
            }
        });
        run.now_or_never().is_none() || backend.watchdog().dialer.has_met_later_than(own)
    }
}
