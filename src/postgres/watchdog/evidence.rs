//! What a server's answer proves about a silent connection.

use crate::postgres::connection::Identity;

/// A row of `pg_stat_activity`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Activity {
    pub(crate) pid: i32,
    /// In microseconds, by the server's clock. Hidden for other users' backends.
    pub(crate) started: Option<i64>,
    pub(crate) waits_for_client: bool,
    /// Tells two sightings of the same wait from two waits.
    pub(crate) state_change: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Evidence {
    /// The cluster has another primary now.
    Superseded,
    /// These two count only when they are seen twice.
    BackendGone,
    BackendWaiting {
        since: String,
    },
}

/// `ours` is the silent connection's server, as it was when that opened. `answering` is the one
/// that the address leads to now, and `activity` its sessions, if it would tell.
pub(crate) fn weigh(
    ours: &Identity,
    answering: &Identity,
    activity: Option<&[Activity]>,
) -> Option<Evidence> {
    if ours.shares_backend() || answering.shares_backend() {
        return None;
    }
    if answering.supersedes(ours) {
        return Some(Evidence::Superseded);
    }
    let (then, now) = ours.instance.as_ref().zip(answering.instance.as_ref())?;
    if then.started != now.started {
        let restarted = then.address == now.address && then.started < now.started;
        return is_replaced(ours, answering, restarted).then_some(Evidence::BackendGone);
    }
    // A backend that started after our login is not ours: it has reused the pid.
    let may_be_ours =
        |backend: &&Activity| backend.pid == ours.pid && backend.started <= Some(then.asked_at);
    match activity?.iter().find(may_be_ours) {
        None => Some(Evidence::BackendGone),
        Some(backend) => backend.waits_for_client.then(|| Evidence::BackendWaiting {
            since: backend.state_change.clone(),
        }),
    }
}

/// Whether another run of a server proves that ours is over. Of standbys there may be any number.
fn is_replaced(ours: &Identity, answering: &Identity, restarted: bool) -> bool {
    if ours.standby || answering.standby || ours.cluster != answering.cluster {
        return false;
    }
    match ours.lineage().zip(answering.lineage()) {
        // A cluster has one primary per timeline, so this is our server, restarted.
        Some((then, now)) => then == now && restarted,
        // With the timeline withheld, a cluster's primary is the one that its address leads to.
        None => restarted || ours.cluster.is_some(),
    }
}
