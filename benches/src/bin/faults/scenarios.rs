//! The faults, as scripts.

use bench::peer::Kind;
use testkit::{Mode, Shutdown};

use crate::outcome::HANG;
use crate::outcome::Promise::{self, *};
use crate::stage::Need::{self, *};
use crate::stage::Step::{self, *};

/// Longer than a call may take before it counts as hung.
const LONG: f64 = HANG.as_secs_f64() + 4.0;
/// How long to watch a pool that fails quickly, and may never stop failing.
const SHORT: f64 = 10.0;

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    pub about: String,
    pub needs: &'static [Need],
    pub steps: Vec<Step>,
    /// What is expected of mendpool.
    pub promises: Vec<Promise>,
}

impl Scenario {
    pub fn needs(&self, need: Need) -> bool {
        self.needs.contains(&need)
    }

    /// Short, under load and timed in fractions of a second, which a neighbour would blur.
    pub fn runs_alone(&self) -> bool {
        self.steps.contains(&Writers) && !self.steps.contains(&Watch(LONG))
    }

    pub fn suits(&self, kind: Kind) -> bool {
        !(self.needs(SilentFirstHost) && matches!(kind, Kind::Sqlx | Kind::SqlxTuned))
    }
}

fn scenario(
    name: &str,
    about: &str,
    needs: &'static [Need],
    steps: &[Step],
    promises: &[Promise],
) -> Scenario {
    Scenario {
        name: name.into(),
        about: about.into(),
        needs,
        steps: steps.into(),
        promises: promises.into(),
    }
}

#[rustfmt::skip]
pub fn all() -> Vec<Scenario> {
    let mut all = vec![
        scenario(
            "restart", "A fast restart of 2 s. Meanwhile connections are refused.", &[],
            &[Writers, Fault, Connects(Mode::Refuse), Stop(Shutdown::Fast), Wait(2.0), Start,
              Connects(Mode::Forward), Mended, Watch(SHORT)],
            &[Errors(8), Resets(1), Recovery(1.0), Attempts(60)],
        ),
        scenario(
            "restart-proxied", "The same behind a proxy, which accepts connections and closes them.", &[],
            &[Writers, Fault, Stop(Shutdown::Fast), Wait(2.0), Start, Mended, Watch(SHORT)],
            &[Errors(8), Resets(1), Recovery(1.0), Attempts(60)],
        ),
        scenario(
            "crash-server", "An immediate shutdown, and a start with crash recovery.", &[],
            &[Writers, Fault, Connects(Mode::Refuse), Stop(Shutdown::Immediate), Start,
              Connects(Mode::Forward), Mended, Watch(SHORT)],
            &[Errors(8), Resets(1), Recovery(1.0)],
        ),
        scenario(
            "crash-backend", "One backend is killed, so the server ends all sessions and recovers.", &[],
            &[Writers, Fault, CrashBackend, Mended, Watch(SHORT)],
            &[Errors(8), Resets(1), Recovery(1.0)],
        ),
        scenario(
            "read-only", "The address leads to a promoted standby. The old primary turns read-only, \
             with its sessions open.", &[Successor],
            &[Writers, Fault, Promote, LeadToSuccessor, ReadOnly, Mended, Watch(SHORT)],
            &[Errors(8), Resets(1), Recovery(1.0)],
        ),
        scenario(
            "stale-dns", "The primary crashes. The address leads to a standby for 3 s, and then to the \
             new primary.", &[Successor, Replica],
            &[Writers, Wait(1.5), Fault, LeadToReplica, Stop(Shutdown::Immediate), Promote, Until(3.0),
              LeadToSuccessor, Mended, Wait(SHORT)],
            &[Errors(8), NoErrorSays("read-only"), Recovery(1.0)],
        ),
        scenario(
            "connection-limit", "The role may have 4 connections. The writers run for 3 s.",
            &[ConnectionLimit],
            &[Fault, Writers, Until(3.0)],
            &[Errors(0), Resets(0), Attempts(60)],
        ),
        scenario(
            "terminated-idle", "All idle backends are terminated. Then 8 callers come.", &[],
            &[Warm, Fault, Terminate, Mended, Callers(8), Watch(LONG)],
            &[Errors(0)],
        ),
        scenario(
            "leaked-transaction", "A borrower sends `BEGIN` as text, writes, and returns the only \
             connection. Then 8 callers come.", &[OneConnection],
            &[Warm, Fault, Leak, Mended, Callers(8), Watch(LONG)],
            &[Errors(0)],
        ),
        scenario(
            "abandoned-statement", "`pg_sleep(20)` is dropped after 100 ms, on the only connection. \
             Then a caller comes.", &[OneConnection],
            &[Warm, Fault, Abandon, Mended, Callers(1), Watch(LONG)],
            &[Errors(0), Recovery(1.0)],
        ),
        scenario(
            "silent-host", "The first of two hosts accepts and stays silent. sqlx takes no list of hosts.",
            &[SilentFirstHost],
            &[Fault, Mended, Callers(1), Watch(LONG)],
            &[Errors(0), Recovery(3.0)],
        ),
        scenario(
            "black-hole-idle", "A proxy swallows all 8 idle connections. Then a caller comes.", &[],
            &[Warm, Wait(2.0), Fault, BlackHole, Mended, Callers(1), Watch(LONG)],
            &[Errors(0), Recovery(5.0)],
        ),
        scenario(
            "black-hole-busy", "A proxy swallows the open connections under load. New ones work.", &[],
            &[Writers, Fault, BlackHole, Mended, Watch(LONG)],
            &[Recovery(10.0)],
        ),
        scenario(
            "black-hole-promoted", "The same, and new connections lead to a promoted standby.", &[Successor],
            &[Writers, Promote, Fault, LeadToSuccessor, BlackHole, Mended, Watch(LONG)],
            &[Recovery(10.0)],
        ),
        scenario(
            "frozen-server", &format!("The server's processes are stopped for {LONG} s."), &[],
            &[Writers, Fault, Freeze, Wait(LONG), Thaw, Mended, Watch(LONG)],
            &[],
        ),
        scenario(
            "packet-loss", &format!("Every packet is dropped for {LONG} s. No proxy is in the way."), &[Cable],
            &[Writers, Fault, DropPackets, Wait(LONG), RestorePackets, Mended, Watch(LONG)],
            &[FirstError(17.0)],
        ),
    ];
    for seconds in [15, 32] {
        all.extend(PAUSES.map(|pause| paused(seconds, pause)));
    }
    all
}

const STARTING: Mode = Mode::Reject {
    code: "57P03",
    message: "the database system is starting up",
};

const PAUSES: [(&str, &str, Mode); 4] = [
    ("held", "held silent", Mode::Hold),
    ("refused", "refused", Mode::Refuse),
    ("closed", "closed mid-handshake", Mode::CloseMidHandshake),
    ("starting", "answered with 57P03", STARTING),
];

#[rustfmt::skip]
fn paused(seconds: u8, (name, how, mode): (&str, &str, Mode)) -> Scenario {
    // A held attempt first runs into `connect_timeout`.
    let recovery = if mode == Mode::Hold { 11.0 } else { 1.0 };
    scenario(
        &format!("paused-{seconds}-{name}"),
        &format!("50 callers come to a cold pool. For {seconds} s connections are {how}."), &[],
        &[Fault, Connects(mode), Callers(50), Wait(seconds.into()), Connects(Mode::Forward), Mended,
          Watch(LONG - f64::from(seconds))],
        &[Errors(0), Recovery(recovery), Attempts(4 * u64::from(seconds))],
    )
}
