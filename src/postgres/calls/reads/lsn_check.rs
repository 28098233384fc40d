//! The check between a read's `BEGIN` and its snapshot: has this server come far enough?

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::sync::watch;
use tokio_postgres::Client;

use super::Reads;
use super::position::Position;
use super::progress::{PROGRESS, Progress, Reached, Timeline};
use super::single_flight::SingleFlight;
use crate::postgres::backend::PgPool;
use crate::postgres::calls::failure::Setback;
use crate::postgres::calls::pipeline::queue;
use crate::postgres::connection::{Lineage, Session};
use crate::postgres::protocol::is_serializable_on_standby;
use crate::verdict::{Action, reason};

/// Anyone can make up a position from a later timeline, and each sets off a dial.
const PAUSE_BETWEEN_SEARCHES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LsnStatus {
    Fit,
    /// The primary lacks the position, so no server has it that the pool could find. It reads.
    Missing,
    Behind,
    /// The position is from a later timeline than the primary's, and the pool is looking for that.
    Searching,
    /// The server will not say how far it has come.
    Withheld,
    /// It is a standby, and the default isolation level is one that it cannot run.
    Serializable,
}

#[derive(Debug)]
pub(in crate::postgres::calls) struct LsnCheck {
    primary: PgPool,
    server: Server,
    wanted: [Option<Position>; 2],
    /// The read has a limit on lag, and no position to hold a standby to.
    needs_primary: bool,
    /// The server is likely to be behind, so the read waits for the answer before it is sent.
    is_wary: bool,
    /// That of the latest attempt, once its `BEGIN` and its check are answered.
    status: watch::Sender<Option<LsnStatus>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Server {
    Replica,
    Primary { may_search: bool },
}

#[derive(Default)]
struct SuccessorSearch(SingleFlight);

impl LsnCheck {
    /// `None` if the read has no limits.
    pub(super) fn for_primary(primary: &PgPool, reads: &Reads, may_search: bool) -> Option<Self> {
        (reads.after.is_some() || reads.max_lag.is_some()).then(|| Self {
            primary: primary.clone(),
            server: Server::Primary { may_search },
            wanted: [reads.after, None],
            needs_primary: reads.max_lag.is_some(),
            is_wary: false,
            status: watch::Sender::new(None),
        })
    }

    pub(super) fn for_replicas(
        primary: &PgPool,
        wanted: [Option<Position>; 2],
        is_wary: bool,
    ) -> Self {
        Self {
            primary: primary.clone(),
            server: Server::Replica,
            wanted,
            needs_primary: false,
            is_wary,
            status: watch::Sender::new(None),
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
        self.status.send_replace(None);
        let asked = (self.must_ask(session)).then(|| queue(Progress::ask(client, session)));
        async {
            let status = match OptionFuture::from(asked).await {
                None => LsnStatus::Fit,
                Some(Ok(Some(progress))) => self.weigh(progress, session),
                Some(Ok(None)) => LsnStatus::Withheld,
                Some(Err(error)) if error.as_db_error().is_some_and(is_serializable_on_standby) => {
                    self.status.send_replace(Some(LsnStatus::Serializable));
                    return Err(Setback::new("cannot check the position", error));
                }
                Some(Err(error)) => return Err(Setback::new("cannot check the position", error)),
            };
            self.status.send_replace(Some(status));
            match status {
                LsnStatus::Fit | LsnStatus::Missing => Ok(()),
                LsnStatus::Behind if self.needs_primary => Err(Setback::new(
                    "the server lacks the position, or is a standby of unknown lag",
                    None,
                )),
                LsnStatus::Behind | LsnStatus::Searching => {
                    Err(Setback::new("the server lacks the position", None))
                }
                LsnStatus::Withheld | LsnStatus::Serializable => {
                    Err(Setback::new("the server withholds its LSN", None))
                }
            }
        }
    }

    pub(super) fn status(&self) -> Option<LsnStatus> {
        *self.status.borrow()
    }

    /// Waits for a status that is `wanted`. The caller sets the deadline.
    pub(super) async fn until(&self, wanted: impl Fn(LsnStatus) -> bool) {
        let mut statuses = self.status.subscribe();
        let _ = (statuses.wait_for(|status| status.is_some_and(&wanted))).await;
    }

    /// The search has a deadline.
    pub(super) async fn search_ended(primary: &PgPool) {
        let search = primary
            .backend()
            .extensions
            .get::<SuccessorSearch>()
            .0
            .latest();
        OptionFuture::from(search).await;
    }

    fn must_ask(&self, session: &Session) -> bool {
        let known = || *session.extensions.get::<Reached>().0.lock();
        let is_moot = || {
            let is_primary = self.server != Server::Replica && !session.server().standby;
            is_primary && session.is_refused(PROGRESS)
        };
        self.needs_primary && session.server().standby
            || self.wanted != [None; 2]
                && !known().is_some_and(|known| self.is_met_by(known))
                && !is_moot()
    }

    fn is_met_by(&self, reached: Position) -> bool {
        let timeline = Timeline::of(&self.primary);
        (self.wanted.iter().flatten()).all(|&wanted| reached.covers(wanted, timeline))
    }

    fn weigh(&self, progress: Progress, session: &Session) -> LsnStatus {
        let Progress {
            reached,
            is_standby,
        } = progress;
        // Behind a pooler each transaction may go to another server.
        if !session.server().shares_backend() {
            *session.extensions.get::<Reached>().0.lock() = Some(reached);
        }
        if self.server != Server::Replica && !is_standby {
            Timeline::note(&self.primary, reached);
        }
        let own = reached.lineage;
        let mut wanted = self.wanted.iter().flatten().map(|wanted| wanted.lineage);
        match self.server {
            _ if self.needs_primary && is_standby => {
                // As after a refused write, the pool looks for a primary.
                self.primary
                    .backend()
                    .watchdog()
                    .dialer
                    .note_refused_write();
                LsnStatus::Behind
            }
            _ if self.is_met_by(reached) => LsnStatus::Fit,
            Server::Replica => LsnStatus::Behind,
            // A failover is under way, and this one may yet catch up.
            _ if is_standby && wanted.any(|wanted| wanted.cluster == own.cluster) => {
                LsnStatus::Behind
            }
            _ if !wanted.any(|wanted| wanted.is_later_than(own)) => LsnStatus::Missing,
            _ if self
                .primary
                .backend()
                .watchdog()
                .dialer
                .has_met_later_than(own) =>
            {
                session.link().report(Action::Reset, reason::ROLE_CHANGE);
                LsnStatus::Behind
            }
            Server::Primary { may_search: true } if self.search(own, session) => {
                LsnStatus::Searching
            }
            Server::Primary { .. } => LsnStatus::Missing,
        }
    }

    /// False if a search has only just ended, in vain.
    fn search(&self, own: Lineage, session: &Session) -> bool {
        let backend = self.primary.backend();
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
