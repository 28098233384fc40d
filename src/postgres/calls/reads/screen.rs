//! The check between a read's `BEGIN` and its snapshot: has this server come far enough?

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::watch;
use tokio_postgres::Client;

use super::chore::Chore;
use super::position::Position;
use super::progress::{PROGRESS, Progress, Seen};
use crate::pool::Failure;
use crate::postgres::calls::failure::Setback;
use crate::postgres::calls::pipeline::queue;
use crate::postgres::calls::terms::Terms;
use crate::postgres::meaning::Lineage;
use crate::postgres::pool::PgPool;
use crate::postgres::session::Session;
use crate::verdict::{Action, Verdict, reason};

/// Anyone can make up a position from a later timeline, and each sets off a dial.
const PAUSE_BETWEEN_SEARCHES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Finding {
    Fit,
    /// The primary lacks the position, so no server has it that the pool could find. It reads.
    Missing,
    Behind,
    /// The server will not say how far it has come.
    Withheld,
}

#[derive(Debug)]
pub(in crate::postgres::calls) struct Screen {
    primary: PgPool,
    replicas: Option<PgPool>,
    wanted: [Option<Position>; 2],
    /// The server is likely to be behind, so the read waits for the answer before it is sent.
    is_wary: bool,
    /// That of the latest attempt, once its `BEGIN` and its check are answered.
    finding: watch::Sender<Option<Finding>>,
}

#[derive(Default)]
struct SuccessorSearch(Chore);

impl Screen {
    pub(super) fn for_primary(primary: &PgPool, wanted: Position) -> Self {
        Self {
            primary: primary.clone(),
            replicas: None,
            wanted: [Some(wanted), None],
            is_wary: false,
            finding: watch::Sender::new(None),
        }
    }

    pub(super) fn for_replicas(
        primary: &PgPool,
        replicas: &PgPool,
        wanted: [Option<Position>; 2],
        is_wary: bool,
    ) -> Self {
        Self {
            primary: primary.clone(),
            replicas: Some(replicas.clone()),
            wanted,
            is_wary,
            finding: watch::Sender::new(None),
        }
    }

    pub fn goes_first(&self, session: &Session) -> bool {
        self.is_wary && self.must_ask(session)
    }

    /// Queues the check at once, unless the answer is known. Await it after the reply to `BEGIN`.
    pub fn check(
        &self,
        client: &Client,
        session: &Session,
    ) -> impl Future<Output = Result<(), Setback>> {
        self.finding.send_replace(None);
        let asked = (self.must_ask(session)).then(|| queue(Progress::ask(client, session)));
        async {
            let finding = match OptionFuture::from(asked).await {
                None => Finding::Fit,
                Some(Ok(Some(progress))) => Box::pin(self.weigh(progress, session)).await,
                Some(Ok(None)) => Finding::Withheld,
                Some(Err(error)) => return Err(Setback::new("cannot check the position", error)),
            };
            self.finding.send_replace(Some(finding));
            match finding {
                Finding::Fit | Finding::Missing => Ok(()),
                Finding::Behind => Err(Setback::new("the server lacks the position", None)),
                Finding::Withheld => Err(Setback::new("the server withholds its LSN", None)),
            }
        }
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        *self.finding.borrow()
    }

    /// Waits for a finding that is `wanted`. The caller sets the deadline.
    pub(super) async fn until(&self, wanted: impl Fn(Finding) -> bool) {
        let mut findings = self.finding.subscribe();
        let _ = (findings.wait_for(|finding| finding.is_some_and(&wanted))).await;
    }

    fn must_ask(&self, session: &Session) -> bool {
        let is_moot = self.replicas.is_none() && session.is_refused(PROGRESS);
        let known = || self.seen().of(session.server());
        self.wanted != [None; 2] && !is_moot && !known().is_some_and(|known| self.is_met_by(known))
    }

    fn is_met_by(&self, reached: Position) -> bool {
        let timeline = self.primary.backend().room::<Seen>().primarys_timeline();
        (self.wanted.iter().flatten()).all(|&wanted| reached.covers(wanted, timeline))
    }

    fn seen(&self) -> Arc<Seen> {
        let pool = self.replicas.as_ref().unwrap_or(&self.primary);
        pool.backend().room()
    }

    async fn weigh(&self, progress: Progress, session: &Session) -> Finding {
        self.seen().note(session.server(), progress);
        let own = progress.reached.lineage;
        let mut lineages = self.wanted.iter().flatten().map(|wanted| wanted.lineage);
        if self.is_met_by(progress.reached) {
            Finding::Fit
        } else if self.replicas.is_some() {
            Finding::Behind
        } else if progress.is_standby {
            // A failover is under way, and this one may yet catch up.
            match lineages.any(|wanted| wanted.cluster == own.cluster) {
                true => Finding::Behind,
                false => Finding::Missing,
            }
        } else if lineages.any(|wanted| wanted.is_later_than(own))
            && self.has_successor(own, session).await
        {
            session.link().report(Action::Reset, reason::ROLE_CHANGE);
            Finding::Behind
        } else {
            Finding::Missing
        }
    }

    async fn has_successor(&self, own: Lineage, session: &Session) -> bool {
        let backend = self.primary.backend();
        let search = || {
            let (watchdog, link) = (backend.watchdog().clone(), session.link().renewed());
            async move {
                watchdog.dialer.look_for_successor(own, &link).await;
                PAUSE_BETWEEN_SEARCHES
            }
        };
        let is_known = || backend.watchdog().dialer.has_met_later_than(own);
        if !is_known() {
            backend.room::<SuccessorSearch>().0.start(search).await;
        }
        is_known()
    }
}

/// For an attempt on the primary's pool, whose next connection may do better.
pub(super) fn repeat_if_turned_away<T, E>(
    terms: &Terms<'_>,
    failure: Failure<T, E>,
) -> Failure<T, E> {
    let verdict = match terms.screen.and_then(Screen::finding) {
        Some(Finding::Behind) => Verdict::not_run("behind"),
        // If the refusal lasts, the next attempt does not ask.
        Some(Finding::Withheld) => Verdict::not_run("lag_unknown").at_most(3),
        _ => failure.verdict,
    };
    Failure { verdict, ..failure }
}
