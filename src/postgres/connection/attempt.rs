//! One attempt of one of the pool's own calls: from the fates of its requests to a decision.

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::phase::Step;
use super::state::{State, Writability};
use super::{Session, SessionEvent};
use crate::error::Outcome;
use crate::postgres::protocol::{
    CommitRisk, Decision, Facts, HELD_ROWS_TEXT, Outcomes, RequestOutcome, ServerError, WireError,
    Work, decide,
};

/// The check that asks the server's role may first have to cancel, roll back and clean.
const STEPS_TO_AN_ANSWER: u32 = 6;

/// The account of a failed attempt.
pub(crate) struct Account {
    pub decision: Decision,
    pub fates: Outcomes,
    /// The error that decided it.
    pub error: Option<ServerError>,
    pub cause_of_end: Option<String>,
}

impl Session {
    pub fn begin_attempt(&self) {
        self.update(|state| state.advance(Step::AttemptBegins));
    }

    /// The attempt is one statement, and will ask for its `held_rows`.
    pub fn expect_single_statement(&self) {
        self.adapt(|adapter| adapter.hold_changed_rows(true));
    }

    /// Behind a pooler, a statement whose columns have changed since it was prepared returns no
    /// rows. This is then the text of a statement that returns them.
    pub fn held_rows(&self) -> Option<&'static str> {
        self.adapt(|adapter| adapter.holds_rows()).then(|| {
            self.tell(SessionEvent::StatementIsStale);
            HELD_ROWS_TEXT
        })
    }

    pub fn attempt_succeeded(&self) {
        self.update(|state| state.advance(Step::AttemptSucceeds));
    }

    /// Whether the work so far may be committed. It may not if any of it has been undone, even if
    /// its caller took no notice, nor if another reply could pass for that of COMMIT.
    pub async fn may_commit(&self) -> bool {
        // A COPY that was dropped has not failed until the driver has run.
        self.wait_until(|_| true).await;
        let state = self.state.lock();
        let fates = state.attempt.fates;
        !fates.any_rolled_back
            && !fates.any_unknown
            && !state.scanner.is_out_of_step()
            && state.end.is_none()
    }

    /// Says whether the attempt stores nothing of its caller's, whatever its requests' fates.
    pub fn declare_harmless(&self, is_harmless: bool) {
        self.state.lock().attempt.is_harmless = is_harmless;
    }

    /// Those of the requests that have been answered.
    pub fn fates(&self) -> Outcomes {
        self.state.lock().attempt.fates
    }

    /// The same, once the statements that the work has dropped are answered too. The next request
    /// would have to wait as long.
    pub async fn fates_at_rest(&self) -> Outcomes {
        self.wait_until(|state| state.is_at_rest() || state.scanner.is_out_of_step())
            .await;
        self.fates()
    }

    /// Whether the transaction that the attempt began is still the one that is open.
    pub fn is_in_first_transaction(&self) -> bool {
        let state = self.state.lock();
        state.attempt.fates.first_commit_or_rollback.is_none() && !state.scanner.is_out_of_step()
    }

    /// Whether anything has committed, or would be in doubt if the connection ended now.
    pub fn may_have_committed(&self) -> bool {
        let fates = self.state.lock().fates();
        fates.commits > 0 || fates.any_unknown
    }

    pub async fn outcome_so_far(&self) -> Outcome {
        self.wait_until(|_| true).await;
        self.close_account(Work::Several).await.decision.outcome
    }

    pub fn has_committed_all(&self) -> bool {
        self.state.lock().attempt.fates.all_committed()
    }

    /// The account of a closure, of which only the requests are known. It counts as a single
    /// statement if it failed on the number of rows of a write, and committed nothing else.
    pub async fn account_for_closure(&self, wrong_row_count: bool) -> Account {
        self.wait_for_fates().await;
        let is_single = wrong_row_count && !self.state.lock().scanner.last_looked_like_read();
        self.close_account(if is_single {
            Work::Single
        } else {
            Work::Several
        })
        .await
    }

    /// Call it before anything more is sent.
    pub async fn account(&self, work: Work) -> Account {
        self.wait_for_fates().await;
        self.close_account(work).await
    }

    /// The driver gives up on a statement at its first surplus row, though it may yet commit. The
    /// end of a read is worth only a short wait.
    async fn wait_for_fates(&self) {
        let config = self.config();
        let limit = match self.commit_risk() {
            CommitRisk::Read => config.check_timeout,
            _ => config.acquire_timeout,
        };
        self.wait_within(limit, |state| !state.may_yet_commit())
            .await;
        self.wait_within(config.check_timeout, |state| !state.traffic.write_blocked)
            .await;
    }

    async fn close_account(&self, work: Work) -> Account {
        let (trouble, cause_of_end, is_open_ended) = {
            let state = self.state.lock();
            let cause = state.end.as_ref().map(|end| end.cause.clone());
            (
                state.deciding_trouble().cloned(),
                cause,
                state.is_open_ended(),
            )
        };
        if is_open_ended {
            // What has not been sent by now never will be.
            self.link.mark_for_close("abandoned");
            self.abort("its call has failed");
            self.ended().await;
        }
        let (fates, is_harmless) = {
            let state = self.state.lock();
            (state.fates(), state.attempt.is_harmless)
        };
        Account {
            decision: decide(&Facts {
                work: if is_harmless { Work::Harmless } else { work },
                fates: Some(fates),
                ..self.facts(trouble.as_ref())
            }),
            fates,
            error: trouble.as_ref().and_then(WireError::server_error).cloned(),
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

impl State {
    fn fates(&self) -> Outcomes {
        self.scanner
            .fates_if_cut()
            .fold(self.attempt.fates, Outcomes::and)
    }

    fn may_yet_commit(&self) -> bool {
        self.end.is_none()
            && self
                .scanner
                .fates_if_cut()
                .any(|fate| fate == RequestOutcome::Unknown)
    }

    /// Whether the driver may hold back requests that the scanner has not seen.
    fn is_open_ended(&self) -> bool {
        self.end.is_some() || self.traffic.write_blocked || self.scanner.awaits_copy_data()
    }

    fn deciding_trouble(&self) -> Option<&WireError> {
        let survived = self.attempt.trouble.as_ref();
        // The driver or the server may end the connection over a failed COPY, which is no failover.
        let copy_failed = self.scanner.is_out_of_step()
            && survived.is_some_and(|trouble| {
                trouble
                    .server_error()
                    .is_none_or(ServerError::is_from_server)
            });
        match &self.end {
            Some(end) if !copy_failed => Some(&end.trouble),
            _ => survived,
        }
    }
}
