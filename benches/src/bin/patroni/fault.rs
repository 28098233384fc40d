//! The ways in which the leader is lost.

use std::fmt;
use std::time::Duration;

use testkit::Patroni;
use tokio::time::{Instant, sleep};

/// Long enough to show who finds the new leader while the old one is still silent.
const THAW_AFTER: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Switchover,
    Kill,
    Freeze,
}

#[derive(Clone, Copy)]
pub struct Timeline {
    pub struck: Instant,
    /// When another node was first seen to lead.
    pub taken_over: Instant,
}

impl Timeline {
    /// The seconds since the fault, with a sign.
    pub fn show(self, at: Instant) -> String {
        match at.checked_duration_since(self.struck) {
            Some(since) => format!("+{:.3} s", since.as_secs_f64()),
            None => format!("-{:.3} s", (self.struck - at).as_secs_f64()),
        }
    }
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::Switchover, Self::Kill, Self::Freeze];

    pub fn about(self) -> String {
        match self {
            Self::Switchover => "`patronictl switchover`. The old leader becomes a standby.".into(),
            Self::Kill => {
                "SIGKILL for the leader's Patroni and PostgreSQL, which stay down.".into()
            }
            Self::Freeze => format!(
                "SIGSTOP for the leader's Patroni and PostgreSQL. \
                 {THAW_AFTER:?} after another node has taken over, PostgreSQL is thawed and \
                 Patroni restarted."
            ),
        }
    }

    pub async fn strike(self, patroni: &Patroni) -> Timeline {
        let struck = Instant::now();
        let leader = patroni.first_leader();
        let fault = async {
            match self {
                Self::Switchover => leader.switch_over().await,
                Self::Kill => leader.kill(),
                Self::Freeze => leader.freeze(),
            }
        };
        let takeover = async {
            patroni.successor().await;
            Instant::now()
        };
        let ((), taken_over) = tokio::join!(fault, takeover);
        if self == Self::Freeze {
            sleep(THAW_AFTER).await;
            leader.thaw().await;
        }
        Timeline { struck, taken_over }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switchover => "switchover",
            Self::Kill => "kill",
            Self::Freeze => "freeze",
        })
    }
}
