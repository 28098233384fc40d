//! The check between a read's `BEGIN` and its snapshot: has this server come far enough?

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::watch;

use super::position::{Bounds, Position};
use super::progress::{Progress, Reached, Timeline};
use super::samples::{self, PATIENCE};
use super::single_flight::SingleFlight;
use crate::pool::Pool;
use crate::postgres::backend::PgBackend;
use crate::postgres::call::BeginCheck;
use crate::postgres::connection::{Lineage, LoanCheck, Session};
use crate::postgres::protocol::Answer;
use crate::postgres::queries::PROGRESS;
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

pub(super) struct LsnCheck<B: PgBackend> {
    primary: Pool<B>,
    bounds: Bounds,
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

impl<B: PgBackend> BeginCheck for LsnCheck<B> {
    fn question(&self, session: &Session) -> Option<Option<&'static str>> {
        self.status.send_replace(None);
        match self.must_ask(session) {
            true => Some((!session.is_refused(PROGRESS)).then_some(PROGRESS)),
            // The reply to `BEGIN` shows that a replica is there.
            false => (self.server == Server::Replica).then_some(None),
        }
    }

    fn goes_first(&self, session: &Session) -> bool {
        (self.is_wary || session.is_refused(PROGRESS)) && self.must_ask(session)
    }

    fn weigh(&self, session: &Session, answer: Answer) -> Result<(), &'static str> {
        let status = match answer.as_deref().map(Progress::parse) {
            Ok(Some(progress)) => self.status_of(progress, session),
            Ok(None) if !self.must_ask(session) => LsnStatus::Fit,
            Ok(None) => LsnStatus::Withheld,
            Err(error) if error.is_serializable_on_standby() => LsnStatus::Serializable,
            Err(error) if session.note_refusal(PROGRESS, error) => LsnStatus::Withheld,
            // The read fails with that error.
            Err(_) => return Ok(()),
        };
        self.status.send_replace(Some(status));
        match status {
            LsnStatus::Fit | LsnStatus::Missing | LsnStatus::Serializable => Ok(()),
            LsnStatus::Behind if self.needs_primary => {
                Err("the server lacks the position, or is a standby of unknown lag")
            }
            LsnStatus::Behind | LsnStatus::Searching => Err("the server lacks the position"),
            LsnStatus::Withheld => Err("the server withholds its LSN"),
        }
    }

    fn for_loan(&self, session: &Session) -> Option<Arc<dyn LoanCheck>> {
        let is_replica = self.server == Server::Replica;
        // A server only moves on, but a pooler may take each transaction to another.
        let may_move = session.server().shares_backend() && self.bounds.after.is_some();
        let may_fall_behind = is_replica && self.bounds.max_lag.is_some();
        ((may_move || may_fall_behind) && !session.is_refused(PROGRESS)).then(|| {
            Arc::new(Recheck {
                primary: self.primary.clone(),
                bounds: self.bounds,
                is_replica,
            }) as _
        })
    }
}

/// Holds each of a borrower's transactions to the bounds, as they are when it begins.
struct Recheck<B: PgBackend> {
    primary: Pool<B>,
    bounds: Bounds,
    is_replica: bool,
}

impl<B: PgBackend> LoanCheck for Recheck<B> {
    fn weigh<'a>(
        &'a self,
        session: &'a Session,
        answer: String,
    ) -> BoxFuture<'a, Result<(), &'static str>> {
        Box::pin(async move {
            let (primary, bounds) = (&self.primary, self.bounds);
            let check = match self.is_replica {
                true => {
                    let wanted = samples::wanted(primary, bounds, PATIENCE).await;
                    let wanted = wanted.ok_or("the replica's lag cannot be measured")?;
                    Some(LsnCheck::for_replicas(primary, bounds, wanted, false))
                }
                false => LsnCheck::for_primary(primary, bounds, false),
            };
            check.map_or(Ok(()), |check| check.weigh(session, Ok(answer)))
        })
    }
}

impl<B: PgBackend> LsnCheck<B> {
    /// `None` if the read has no limits.
    pub(super) fn for_primary(primary: &Pool<B>, bounds: Bounds, may_search: bool) -> Option<Self> {
        (!bounds.is_none()).then(|| Self {
            primary: primary.clone(),
            bounds,
            server: Server::Primary { may_search },
            wanted: [bounds.after, None],
            needs_primary: bounds.max_lag.is_some(),
            is_wary: false,
            status: watch::Sender::new(None),
        })
    }

    pub(super) fn for_replicas(
        primary: &Pool<B>,
        bounds: Bounds,
        wanted: [Option<Position>; 2],
        is_wary: bool,
    ) -> Self {
        Self {
            primary: primary.clone(),
            bounds,
            server: Server::Replica,
            wanted,
            needs_primary: false,
            is_wary,
            status: watch::Sender::new(None),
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
    pub(super) async fn search_ended(primary: &Pool<B>) {
        let search = primary
            .backend()
            .postgres()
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

    fn status_of(&self, progress: Progress, session: &Session) -> LsnStatus {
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
                    .postgres()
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
                .postgres()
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
