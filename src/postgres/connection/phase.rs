//! Who is using a connection. A future that is dropped midway leaves a phase that says so.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    /// It is the dial's, which reports its errors. The watchdog's own connection stays here.
    LoggingIn,
    /// The hook or a cleaning has begun and not succeeded.
    SettingUp,
    /// Set up, and clean by the time that its next request runs.
    Fresh,
    Lent,
    /// Lent to an attempt of one of the pool's own calls, which has not succeeded.
    Calling,
    /// Returned in that phase. Nobody will read the replies that are outstanding.
    Abandoned,
    /// Returned. Once its work has ended, cleaning is due.
    Used,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    SetUpBegins,
    SetUpSucceeds,
    /// The dial has handed it to a pool, which is not yet a use.
    Adopted,
    Lend,
    AttemptBegins {
        is_afresh: bool,
    },
    AttemptSucceeds,
    Return,
    WorkEnds {
        needs_cleaning: bool,
    },
}

impl Phase {
    pub(super) fn after(self, step: Step) -> Self {
        match (self, step) {
            (_, Step::SetUpBegins) => Self::SettingUp,
            (Self::SettingUp, Step::SetUpSucceeds) | (Self::Lent, Step::Adopted) => Self::Fresh,
            (Self::Fresh, Step::Lend) | (Self::Calling, Step::AttemptSucceeds) => Self::Lent,
            (Self::Lent, Step::AttemptBegins { .. }) => Self::Calling,
            (Self::Calling, Step::Return) => Self::Abandoned,
            (Self::Lent, Step::Return) => Self::Used,
            (Self::Abandoned | Self::Used, Step::WorkEnds { needs_cleaning }) => {
                if needs_cleaning {
                    Self::Used
                } else {
                    Self::Fresh
                }
            }
            (unchanged, _) => unchanged,
        }
    }
}
