//! A loan's terms, and who answers what the machine needs in the course of it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Session;
use super::state::State;
use crate::error::Error;
use crate::postgres::protocol::{Check, Need, Span, Terms};
use crate::postgres::queries::PROGRESS;
use crate::postgres::queries::commit_table::Writer;

/// The pool's side of an exactly-once loan. Both methods have a deadline.
pub(crate) trait Settler: Send + Sync {
    /// Makes the connection a new row. In mid-loan that takes the place of a `spent` one.
    fn register<'a>(
        &'a self,
        session: &'a Session,
        spent: Option<&'a Writer>,
    ) -> BoxFuture<'a, Result<(), Error>>;

    /// Whether the writer's last attempt was committed. If not, it never will be.
    fn settle(&self, writer: Writer) -> BoxFuture<'_, Result<bool, Error>>;
}

/// Decides, as each of a borrower's transactions begins, whether its server is still fresh enough.
pub(crate) trait LoanCheck: Send + Sync {
    /// From the answer to [`PROGRESS`], and within a deadline. The error says why it is not.
    fn weigh<'a>(
        &'a self,
        session: &'a Session,
        answer: String,
    ) -> BoxFuture<'a, Result<(), &'static str>>;
}

/// What a session keeps until its borrower returns it. It can hold the pool's last clone, so it is
/// dropped under no lock.
#[derive(Default)]
pub(super) struct Services {
    settler: Option<Arc<dyn Settler>>,
    check: Option<Arc<dyn LoanCheck>>,
    /// The writer whose commit is in doubt, until the driver lingers.
    pub(super) unsettled: Option<Box<Writer>>,
    /// Dropping it ends the lingering.
    lingering: Option<oneshot::Sender<()>>,
}

impl Services {
    pub(super) fn is_empty(&self) -> bool {
        self.settler.is_none() && self.check.is_none()
    }
}

impl Session {
    /// Has the loan's commits marked and settled. Call it before the terms are set.
    pub fn make_exactly_once(&self, settler: Arc<dyn Settler>) {
        let mut state = self.state.lock();
        state.machine.make_exactly_once();
        state.services.settler = Some(settler);
    }

    pub fn is_exactly_once(&self) -> bool {
        self.state.lock().services.settler.is_some()
    }

    pub fn needs_writer(&self) -> bool {
        (self.state.lock().machine.writer()).is_none_or(Writer::is_spent)
    }

    pub fn has_writer(&self) -> bool {
        self.state.lock().machine.writer().is_some()
    }

    pub fn set_writer(&self, writer: Writer) {
        self.answer(|state| state.machine.set_writer(writer, Instant::now()));
    }

    /// Puts a borrower under `terms`. The client must be at rest.
    pub fn lend_under(&self, terms: &Terms, may_repeat: bool, check: Option<Arc<dyn LoanCheck>>) {
        let question = check.as_ref().map(|_| Check {
            id: 0,
            question: Some(PROGRESS),
        });
        let mut state = self.state.lock();
        (state.is_harmless, state.services.check) = (terms.read_only, check);
        (state.machine).set_terms(terms.clone(), Span::Loan { may_repeat }, question);
    }

    pub(super) fn provide(&self, need: Need) {
        let Some(session) = self.me.upgrade() else {
            return;
        };
        let (settler, check) = {
            let services = &self.state.lock().services;
            (services.settler.clone(), services.check.clone())
        };
        self.runtime.spawn(async move {
            match (need, settler, check) {
                (Need::Writer(spent), Some(settler), _) => {
                    if let Err(error) = settler.register(&session, Some(&spent)).await {
                        session.abort(&error.to_string());
                    }
                }
                (Need::Verdict(answer), _, Some(check)) => {
                    let verdict = check.weigh(&session, answer).await;
                    session.answer(|state| state.machine.judge(verdict, Instant::now()));
                }
                _ => session.abort("its borrower is gone"),
            }
        });
    }

    /// Runs `driver` past the end of its connection, until it has the true answers or the loan ends.
    pub(super) fn linger<F>(&self, driver: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future + Send + 'static,
    {
        let (lingering, returned) = oneshot::channel();
        let mut state = self.state.lock();
        let (Some(session), Some(settler)) = (self.me.upgrade(), state.services.settler.clone())
        else {
            drop(state);
            return;
        };
        state.services.lingering = Some(lingering);
        let unsettled = state.services.unsettled.take();
        drop(state);
        let driver = driver(session.clone());
        let settle = async move {
            if let Some(writer) = unsettled {
                let result = settler.settle(*writer).await;
                let result = result.map_err(|error| error.to_string());
                session.update(|state| state.machine.settled(result));
            }
            std::future::pending().await
        };
        self.runtime.spawn(async {
            tokio::select! {
                biased;
                _ = returned => {}
                () = settle => {}
                _ = driver => {}
            }
        });
    }

    fn answer(&self, change: impl FnOnce(&mut State)) {
        self.update(change);
        self.waker().wake_by_ref();
    }
}
