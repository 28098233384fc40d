//! Which servers a pool accepts.

use std::time::Duration;

use tokio::time::Instant;

use crate::postgres::connect::settings::Target;
use crate::postgres::connection::Identity;

/// The search for a writable server goes on this long after the last refused write.
const SEEK_FOR: Duration = Duration::from_secs(10);

impl Target {
    pub(super) fn is_for_reads(self) -> bool {
        matches!(self, Self::ReadOnly | Self::Standby | Self::PreferStandby)
    }

    /// What is wrong with a server, by libpq's rules.
    pub(super) fn why_unfit(self, server: &Identity) -> Option<&'static str> {
        match self {
            Self::Any => None,
            _ if !server.role_is_known => Some("the server does not say whether it takes writes"),
            Self::ReadWrite if server.read_only => Some("the server is read-only"),
            Self::ReadOnly if !server.read_only => Some("the server is not read-only"),
            Self::Primary if server.standby => Some("the server is a standby"),
            Self::Standby | Self::PreferStandby if !server.standby => {
                Some("the server is not a standby")
            }
            _ => None,
        }
    }
}

/// The role of a pool that was given no `target_session_attrs`, learnt from what it has met.
#[derive(Default)]
pub(super) struct Role {
    history: History,
    last_refusal: Option<Instant>,
}

pub(super) enum Admission {
    Yes,
    NotYet,
    /// The pool has held out for a writable server this long, and now gives in.
    After(Duration),
}

#[derive(Clone, Copy, Default)]
enum History {
    #[default]
    New,
    /// Began on a read-only server, and takes whatever it finds.
    Reader,
    Writer,
    /// A writer that has met only read-only servers since then. Its DNS may be stale.
    HoldingOut(Instant),
    /// A writer that serves read-only connections rather than none.
    Degraded,
}

impl Role {
    pub(super) fn admit(
        &mut self,
        server: &Identity,
        patience: Duration,
        now: Instant,
    ) -> Admission {
        self.history = match (self.history, server.read_only) {
            (History::Reader, _) | (History::New, true) => History::Reader,
            (_, false) => History::Writer,
            (History::Writer, true) => History::HoldingOut(now),
            (unchanged, true) => unchanged,
        };
        let History::HoldingOut(since) = self.history else {
            return Admission::Yes;
        };
        if now - since < patience {
            return Admission::NotYet;
        }
        self.history = History::Degraded;
        Admission::After(now - since)
    }

    pub(super) fn is_degraded(&self) -> bool {
        matches!(self.history, History::Degraded)
    }

    pub(super) fn write_refused(&mut self, now: Instant) {
        self.last_refusal = Some(now);
    }

    pub(super) fn wants_writable(&self, now: Instant) -> bool {
        self.last_refusal.is_some_and(|at| now - at < SEEK_FOR)
    }

    pub(super) fn found_writable(&mut self) {
        self.history = History::Writer;
        self.last_refusal = None;
    }
}
