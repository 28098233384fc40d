//! What is done with one of the driver's requests.

use super::terms::Ending;

/// If it `begins` a transaction, the terms go in front.
pub(super) enum Admission {
    Send {
        begins: bool,
        then: Option<Ending>,
    },
    /// A borrower's `BEGIN` or `ROLLBACK`, a `COMMIT` with nothing to commit, or a step of two-phase
    /// commit. Only its reply tells what the next request needs.
    Control,
    /// It is a `COMMIT`, and the pool's own end of the transaction goes in its place.
    End {
        begins: bool,
        ending: Ending,
    },
    /// It is offered again after the next reply.
    Wait,
    /// It succeeds without being sent.
    Answer,
    Refuse(Refusal),
}

#[derive(Clone, Copy)]
pub(super) struct Refusal {
    pub(super) code: &'static str,
    pub(super) message: &'static str,
}

pub(super) const PASS: Admission = Admission::Send {
    begins: false,
    then: None,
};
