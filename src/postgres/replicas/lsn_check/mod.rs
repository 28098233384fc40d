//! The check between a read's `BEGIN` and its snapshot: has this server come far enough?

mod loan;
mod on_primary;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::position::{Bounds, Position};
use super::progress::{Progress, Reached, Timeline};
use super::wanted::Wanted;
use crate::pool::Pool;
use crate::postgres::backend::PgBackend;
use crate::postgres::call::BeginCheck;
use crate::postgres::connection::{Identity, LoanCheck, Session};
use crate::postgres::protocol::Answer;
use crate::postgres::queries::{PROGRESS, STANDBY};
use loan::Recheck;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LsnStatus {
    Fit,
    /// The primary lacks the position, so no server has it that the pool could find. It reads.
    Missing,
    Behind,
    /// A replica is past the limit that holds where the read sets none.
    FarBehind,
    /// What should be a replica takes writes. If it is the primary, that has a pool of its own.
    Writable,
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
    server: Server<B>,
    wanted: Wanted,
    /// What the latest attempt asks, if anything.
    question: Mutex<Option<&'static str>>,
    /// The read has a limit on lag, and no position to hold a standby to.
    needs_primary: bool,
    /// The server is likely to be behind, so the read waits for the answer before it is sent.
    is_wary: bool,
    /// That of the latest attempt, once its `BEGIN` and its check are answered.
    status: watch::Sender<Option<LsnStatus>>,
}

enum Server<B: PgBackend> {
    Replica(Pool<B>),
    Primary {
        may_search: bool,
        /// Someone wants to know when `BEGIN` is answered.
        is_watched: bool,
    },
}

impl<B: PgBackend> BeginCheck for LsnCheck<B> {
    fn question(&self, session: &Session) -> Option<Option<&'static str>> {
        self.status.send_replace(None);
        let question = match self.server {
            _ if self.must_ask(session) => Some(PROGRESS),
            // It may have been promoted. The reply also shows that it is there.
            Server::Replica(_) => Some(STANDBY),
            Server::Primary {
                is_watched: true, ..
            } => None,
            Server::Primary { .. } => return None,
        };
        let question = question.filter(|question| !session.is_refused(question));
        *self.question.lock() = question;
        Some(question)
    }

    fn goes_first(&self, session: &Session) -> bool {
        (self.is_wary || session.is_refused(PROGRESS)) && self.must_ask(session)
            || self.replicas().is_some() && !self.may_serve(session.server().standby, session)
    }

    fn weigh(&self, session: &Session, answer: Answer) -> Result<(), &'static str> {
        // A loan asks this by itself. And where nothing was asked, the answer is empty.
        let question = self.question.lock().unwrap_or(PROGRESS);
        let status = match answer.as_deref() {
            Ok(answer) if question == STANDBY => match self.may_serve(answer == "t", session) {
                true => LsnStatus::Fit,
                false => {
                    self.seek_better_replica(Duration::MAX, session);
                    LsnStatus::Writable
                }
            },
            Ok(answer) => match Progress::parse(answer) {
                Some(progress) => self.status_of(progress, session),
                None if self.must_ask(session) && self.is_required() => LsnStatus::Withheld,
                None => LsnStatus::Fit,
            },
            Err(error) if error.is_serializable_on_standby() => LsnStatus::Serializable,
            Err(error) if session.note_refusal(question, error) => LsnStatus::Withheld,
            // The read fails with that error.
            Err(_) => return Ok(()),
        };
        self.status.send_replace(Some(status));
        match status {
            LsnStatus::Fit | LsnStatus::Missing | LsnStatus::Serializable => Ok(()),
            LsnStatus::Behind if self.needs_primary => {
                Err("the server lacks the position, or is a standby of unknown lag")
            }
            LsnStatus::Behind | LsnStatus::FarBehind | LsnStatus::Searching => {
                Err("the server lacks the position")
            }
            LsnStatus::Writable => Err("the server is no longer a replica"),
            LsnStatus::Withheld => Err("the server withholds its LSN"),
        }
    }

    fn for_loan(&self, session: &Session) -> Option<Arc<dyn LoanCheck>> {
        // A server only moves on, but a pooler may take each transaction to another.
        let may_move = session.server().shares_backend() && self.bounds.after.is_some();
        let may_fall_behind = self.replicas().is_some() && self.bounds.max_lag.is_some();
        ((may_move || may_fall_behind) && !session.is_refused(PROGRESS)).then(|| {
            Arc::new(Recheck {
                primary: self.primary.clone(),
                bounds: self.bounds,
                replicas: self.replicas().cloned(),
            }) as _
        })
    }
}

impl<B: PgBackend> LsnCheck<B> {
    /// `None` if there is nothing to check.
    pub(super) fn for_primary(
        primary: &Pool<B>,
        bounds: Bounds,
        may_search: bool,
        is_watched: bool,
    ) -> Option<Self> {
        (is_watched || !bounds.is_none()).then(|| Self {
            primary: primary.clone(),
            bounds,
            server: Server::Primary {
                may_search,
                is_watched,
            },
            wanted: Wanted::of_primary(bounds),
            question: Mutex::default(),
            needs_primary: bounds.max_lag.is_some(),
            is_wary: false,
            status: watch::Sender::new(None),
        })
    }

    pub(super) fn for_replicas(
        primary: &Pool<B>,
        replicas: &Pool<B>,
        bounds: Bounds,
        wanted: Wanted,
        is_wary: bool,
    ) -> Self {
        Self {
            primary: primary.clone(),
            bounds,
            server: Server::Replica(replicas.clone()),
            wanted,
            question: Mutex::default(),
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

    fn replicas(&self) -> Option<&Pool<B>> {
        match &self.server {
            Server::Replica(replicas) => Some(replicas),
            Server::Primary { .. } => None,
        }
    }

    fn is_required(&self) -> bool {
        self.needs_primary || self.wanted.is_required()
    }

    fn must_ask(&self, session: &Session) -> bool {
        let known = || *session.extensions.get::<Reached>().0.lock();
        let is_moot = || {
            let is_primary = self.replicas().is_none() && !session.server().standby;
            (is_primary || !self.is_required()) && session.is_refused(PROGRESS)
        };
        self.needs_primary && session.server().standby
            || self.wanted.is_any()
                && known().is_none_or(|known| self.lag_of(known).is_some())
                && !is_moot()
    }

    fn lag_of(&self, reached: Position) -> Option<Duration> {
        (self.wanted).lag_of(reached, Timeline::of(self.primary.backend().postgres()))
    }

    /// A logical replica is writable too, but it is a cluster of its own.
    fn may_serve(&self, is_standby: bool, session: &Session) -> bool {
        let dialer = &self.primary.backend().postgres().watchdog().dialer;
        let clusters = || dialer.cluster().zip(session.server().cluster);
        is_standby || clusters().is_some_and(|(primarys, own)| primarys != own)
    }

    /// Has the replicas' pool look for a server that would have served this read.
    fn seek_better_replica(&self, lag: Duration, session: &Session) {
        let (wanted, timeline) = (self.wanted, Timeline::of(self.primary.backend().postgres()));
        let will_do = move |server: &Identity, answer: Option<&str>| {
            let progress = answer.and_then(Progress::parse);
            let is_fresh = |it: Progress| wanted.lag_of(it.reached, timeline).is_none();
            server.standby && progress.map_or(!wanted.is_required(), is_fresh)
        };
        if let Some(replicas) = self.replicas() {
            let watchdog = replicas.backend().postgres().watchdog();
            watchdog.seek_better_replica(session, lag, will_do);
        }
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
        if let Server::Primary { may_search, .. } = self.server {
            return self.status_of_primary(progress, may_search, session);
        }
        let may_serve = self.may_serve(is_standby, session);
        let (status, lag) = match self.lag_of(reached) {
            None if may_serve => return LsnStatus::Fit,
            None => (LsnStatus::Writable, Duration::MAX),
            Some(lag) if self.wanted.is_past_default(reached) => (LsnStatus::FarBehind, lag),
            Some(lag) if may_serve => (LsnStatus::Behind, lag),
            // It will never catch up.
            Some(_) => (LsnStatus::Behind, Duration::MAX),
        };
        self.seek_better_replica(lag, session);
        status
    }
}
