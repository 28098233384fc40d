//! One attempt of one of the pool's own calls: its terms, and the report of what became of it.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use tokio_postgres::Client;

use super::Session;
use super::phase::Step;
use super::state::{State, Writability};
use crate::pool::AttemptReport;
use crate::postgres::protocol::{
    Answer, Check, CommitRisk, Facts, HELD_ROWS_TEXT, MARKER_TEXT, Marker, Report, Span, Terms,
    WireError, Work, decide,
};

/// The check that asks the server's role may first have to cancel, roll back and clean.
const STEPS_TO_AN_ANSWER: u32 = 6;

/// The answer for the latest transaction, once that has begun.
pub(crate) type Answers = watch::Receiver<Option<Answer>>;

impl Session {
    /// With nothing cached if it `is_afresh`.
    pub fn begin_attempt(&self, is_afresh: bool) {
        self.update(|state| state.advance(Step::AttemptBegins { is_afresh }));
        if is_afresh {
            self.clear_statements();
        }
    }

    /// Puts whatever the client sends from now on under `terms`. With a `question`, which may be
    /// none, it tells as each transaction begins. Without the `client`, that must be at rest.
    pub fn apply_terms(
        &self,
        client: Option<&Client>,
        terms: &Terms,
        span: Span,
        question: Option<Option<&'static str>>,
    ) -> Option<Answers> {
        let checked = self.update(|state| {
            state.is_harmless = terms.read_only;
            question.map(|question| {
                let (id, (tell, answers)) = (state.checks.len() as u64, watch::channel(None));
                state.checks.push(tell);
                (Check { id, question }, answers)
            })
        });
        let (check, answers) = checked.unzip();
        match client {
            Some(client) => self.announce(client, Marker::Terms(terms.clone(), span, check)),
            None => (self.state.lock().machine).set_terms(terms.clone(), span, check),
        }
        answers
    }

    /// Has `marker` take effect between what the client has sent and what it sends next.
    pub fn announce(&self, client: &Client, marker: Marker) {
        self.state.lock().machine.announce(marker);
        // The driver queues a request at its first poll.
        client.batch_execute(MARKER_TEXT).now_or_never();
    }

    /// Resolves when all that the client has sent by now is answered, or the connection has ended.
    pub fn replies_so_far<'c>(&self, client: &'c Client) -> impl Future<Output = ()> + use<'c> {
        self.state.lock().machine.announce(Marker::Nothing);
        let mut reply = Box::pin(client.batch_execute(MARKER_TEXT));
        let is_pending = reply.as_mut().now_or_never().is_none();
        OptionFuture::from(is_pending.then_some(reply)).map(drop)
    }

    pub fn unanswered_markers(&self) -> usize {
        self.state.lock().machine.unanswered_markers()
    }

    /// The attempt is one statement, and will ask for its `held_rows`.
    pub fn expect_single_statement(&self) {
        self.state.lock().machine.hold_changed_rows();
    }

    /// A statement whose columns or their types have changed may return no rows.
    /// This is then the text of a statement that returns them.
    pub fn held_rows(&self) -> Option<&'static str> {
        self.state
            .lock()
            .machine
            .holds_rows()
            .then_some(HELD_ROWS_TEXT)
    }

    /// Lets the pool's own transaction commit, or says why it must not. It first waits for the
    /// statements that the work has dropped, as `COMMIT` would have to.
    pub async fn allow_commit(&self, client: &Client) -> Result<(), &'static str> {
        if self.is_working() {
            // Like any request, this also ends a COPY that is to get no data.
            self.announce(client, Marker::CommitIsDue);
        }
        self.wait_until(State::is_at_rest).await;
        self.state.lock().machine.allow_commit()
    }

    /// False if the work has left a transaction open. Ask again after `drain_driver`, where a
    /// `ROLLBACK` may be waiting.
    pub fn end_attempt(&self) -> bool {
        let mut state = self.state.lock();
        let is_complete = !state.machine.will_be_in_transaction() && !state.machine.awaits_status();
        if is_complete {
            state.advance(Step::AttemptSucceeds);
        }
        is_complete
    }

    /// Waits until `end_attempt` can tell whether a transaction is open.
    pub async fn await_status(&self) {
        self.drain_driver().await;
        let is_known = |state: &State| !state.machine.awaits_status();
        self.wait_within(self.config().check_timeout, is_known)
            .await;
    }

    /// Waits until the driver has passed on what was queued in it, as far as the socket takes that.
    pub async fn drain_driver(&self) {
        self.wait_until(|_| true).await;
    }

    /// As it would be if the connection ended now.
    pub fn wire_report(&self) -> Report {
        self.state.lock().machine.report()
    }

    /// For a failed attempt. Call it before anything more is sent.
    pub async fn report(&self, work: Work) -> AttemptReport {
        // The driver gives up on a statement at its first surplus row, though it may yet commit.
        // The end of a read is worth only a short wait.
        let config = self.config();
        let limit = match self.commit_risk() {
            CommitRisk::Read => config.check_timeout,
            _ => config.acquire_timeout,
        };
        self.wait_within(limit, |state| !state.machine.may_yet_commit())
            .await;
        self.wait_within(config.check_timeout, |state| !state.traffic.write_blocked)
            .await;
        self.report_now(work).await
    }

    /// The same, but it waits for no reply.
    pub async fn report_now(&self, work: Work) -> AttemptReport {
        self.drain_driver().await;
        let (end, is_open_ended) = {
            let state = self.state.lock();
            (state.end.clone(), state.is_open_ended())
        };
        let survived = self.wire_report().error;
        if is_open_ended {
            // What has not been sent by now never will be.
            self.link.mark_for_close("abandoned");
            self.abort("its call has failed");
            self.ended().await;
        }
        let (report, is_harmless) = (self.wire_report(), self.state.lock().is_harmless);
        let work = match work {
            _ if is_harmless => Work::Harmless,
            Work::SingleIfWrite if report.last_looked_like_read => Work::Several,
            work => work,
        };
        let (error, cause_of_end) = end.map(|end| (end.error, end.cause)).unzip();
        let error = error.or(survived);
        let decision = decide(&Facts {
            work,
            outcomes: Some(report.outcomes),
            ..self.facts(error.as_ref())
        });
        AttemptReport {
            outcome: decision.outcome,
            verdict: decision.verdict,
            is_transient: decision.is_transient,
            needs_idempotence: report.has_copied,
            cause: (error.as_ref().and_then(WireError::server_error))
                .map(|it| Arc::new(it.clone()) as _),
            cause_of_end,
        }
    }

    /// Whether a write was refused through the connection's fault, and not through the caller's own
    /// `READ ONLY`. Without an answer it says yes, which at worst costs a retry.
    pub fn refused_by_role(&self) -> impl Future<Output = bool> + use<> {
        let (tell, answer) = oneshot::channel();
        self.update(|state| match &mut state.role {
            Writability::InDoubt(call) => *call = Some(tell),
            role => _ = tell.send(matches!(role, Writability::Changed)),
        });
        let limit = self.config().check_timeout * STEPS_TO_AN_ANSWER;
        async move { !matches!(timeout(limit, answer).await, Ok(Ok(false))) }
    }
}
