//! Lending a connection, taking it back, and waiting for what its borrower left outstanding.

use std::time::Duration;

use tokio::time::Instant;

use super::Session;
use super::driver::Turn;
use super::phase::{Phase, Step};
use super::state::State;
use crate::pool::{Caller, Condition};

/// A stream that outlived its handle may still have a reader, so it gets longer than a statement.
const STALLED_STREAM: Duration = Duration::from_secs(5);

/// What a returned connection is busy with.
#[derive(Clone, Copy, PartialEq)]
enum Outstanding {
    Nothing,
    /// Rows wait to be read, or a COPY waits for data: whoever has that stream is still a borrower.
    Borrower,
    /// A result that has begun to arrive.
    Stream,
    Statement,
}

impl Session {
    pub fn adopt(&self) {
        self.update(|state| state.advance(Step::Adopted));
    }

    pub fn lend(&self, borrower: Option<Caller>) {
        self.use_names(None);
        self.update(|state| {
            state.borrower = borrower;
            state.advance(Step::Lend);
        });
    }

    /// Whether it has never been taken back, as by a pool that does not observe it.
    pub fn is_lent(&self) -> bool {
        self.state.lock().phase() == Phase::Lent
    }

    /// Takes it back from its borrower, without blocking. If it has nothing to clean, it may get a
    /// `probe` whose reply nobody waits for.
    pub fn release(&self, probe: bool) -> Condition {
        // What the borrower queued in the driver must be on the wire before the wire is believed.
        let turn = self.take_turn();
        self.update(|state| {
            state.advance(Step::Return);
            if turn != Turn::Had || !state.is_at_rest() {
                return Condition::Untidy;
            }
            state.end_work();
            // One that is not quiet has a request coming, which serves as the probe.
            let condition = state.condition();
            if condition == Condition::Quiet && probe {
                state.machine.probe_soon(Instant::now());
            }
            self.set_alarm(state.machine.deadline());
            condition
        })
    }

    pub fn condition(&self) -> Condition {
        self.state.lock().condition()
    }

    pub fn is_working(&self) -> bool {
        let state = self.state.lock();
        state.end.is_none() && (state.machine.is_working() || state.traffic.write_blocked)
    }

    pub async fn wait_for_rest(&self, limit: Duration) {
        self.wait_within(limit, State::is_at_rest).await;
    }

    /// Waits until a returned connection is at rest. False if it is busy with abandoned work.
    ///
    /// `probed` says that a probe has been queued. During a COPY IN the driver sends it only once the
    /// COPY's writer is gone, so if the COPY is still open, the app is still writing to it.
    pub async fn outwait_borrower(&self, probed: bool) -> bool {
        loop {
            self.drain_driver().await;
            let (outstanding, reads) = {
                let state = self.state.lock();
                (state.outstanding(probed), state.traffic.reads)
            };
            let changed = |state: &State| state.outstanding(probed) != outstanding;
            let grace = self.config().cancel_abandoned_after;
            let moved_on = match outstanding {
                Outstanding::Nothing => break,
                // No deadline here, as for any borrower.
                Outstanding::Borrower => {
                    self.wait_until(changed).await;
                    true
                }
                Outstanding::Stream => {
                    let stirred = |state: &State| changed(state) || state.traffic.reads != reads;
                    self.wait_within(grace.max(STALLED_STREAM), stirred).await
                }
                Outstanding::Statement => self.wait_within(grace, changed).await,
            };
            if !moved_on {
                return false;
            }
            if self.has_ended() {
                break;
            }
        }
        self.update(|state| {
            state.end_work();
            self.set_alarm(state.machine.deadline());
        });
        true
    }
}

impl State {
    fn condition(&self) -> Condition {
        match self.phase() {
            _ if !self.is_sound() || self.machine.is_working() => Condition::Untidy,
            Phase::Fresh if self.machine.is_probing() => Condition::Probing,
            Phase::Fresh => Condition::Quiet,
            Phase::Used => Condition::Uncleaned,
            _ => Condition::Untidy,
        }
    }

    fn outstanding(&self, probed: bool) -> Outstanding {
        let copying_in = self.machine.is_copying_in();
        if self.is_at_rest() {
            Outstanding::Nothing
        } else if self.phase() == Phase::Abandoned {
            Outstanding::Statement
        } else if !self.traffic.reading || copying_in && probed {
            Outstanding::Borrower
        } else if self.machine.has_rows() || copying_in {
            Outstanding::Stream
        } else {
            Outstanding::Statement
        }
    }
}
