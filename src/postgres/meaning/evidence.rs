//! What a server's answer proves about a silent connection.

use super::identity::Identity;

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
    // A pooler may have moved our statement to any backend, on any server.
    if ours.behind_pooler || answering.behind_pooler {
        return None;
    }
    if answering.supersedes(ours) {
        return Some(Evidence::Superseded);
    }
    let (then, now) = ours.instance.as_ref().zip(answering.instance.as_ref())?;
    if then.started != now.started {
        // A cluster has one primary per timeline, so this is ours again, after a restart.
        let same_primary = ours.lineage.is_some()
            && ours.lineage == answering.lineage
            && then.address == now.address;
        return (same_primary && then.started < now.started).then_some(Evidence::BackendGone);
    }
    // One that started after our login has only inherited the pid.
    let may_be_ours =
        |backend: &&Activity| backend.pid == ours.pid && backend.started <= Some(then.asked_at);
    match activity?.iter().find(may_be_ours) {
        None => Some(Evidence::BackendGone),
        Some(backend) => backend.waits_for_client.then(|| Evidence::BackendWaiting {
            since: backend.state_change.clone(),
        }),
    }
}
