//! Looking at a backend and signalling it, in one statement.
//!
//! That spares a commit which waits for a synchronous standby. It narrows the race with one that is
//! about to, without closing it.

use std::time::Duration;

use tokio_postgres::Client;

use crate::postgres::meaning::Identity;
use crate::postgres::rows::rows;
use crate::postgres::session::Signalled;
use crate::postgres::wire::Stake;

#[derive(Clone, Copy)]
pub(super) enum Signal {
    Cancel,
    /// For a connection that ended this long ago.
    Terminate(Duration),
}

/// `client` must be on the backend's own server. `None` if that does not show the backend's state,
/// or refuses the signal.
pub(super) async fn look_and_signal(
    client: &Client,
    backend: &Identity,
    stake: Stake,
    signal: Signal,
) -> Option<Signalled> {
    let (pid, logged_in) = (backend.pid, backend.instance.as_ref()?.asked_at);
    let may_be_committing = match stake {
        Stake::Commit => "wait_event IS DISTINCT FROM 'ClientRead'",
        // A commit writes its WAL just before it waits.
        _ => "wait_event = 'SyncRep' OR wait_event ILIKE 'wal%'",
    };
    let (function, has_moved_on) = match signal {
        Signal::Cancel => ("pg_cancel_backend", "false".to_owned()),
        // A pooler that passes on real pids may have given the backend to another client since.
        Signal::Terminate(ago) => (
            "pg_terminate_backend",
            format!(
                "coalesce(xact_start, state_change) > now() - interval '{} ms'",
                ago.as_millis()
            ),
        ),
    };
    let sql = format!(
        "SET LOCAL ROLE NONE; SET LOCAL search_path = pg_catalog; SELECT CASE \
         WHEN backend_start IS NULL THEN 'hidden' \
         WHEN (EXTRACT(epoch FROM backend_start) * 1000000)::int8 > {logged_in} OR {has_moved_on} THEN 'gone' \
         WHEN current_setting('synchronous_standby_names') <> '' AND NOT pg_is_in_recovery() \
         AND ({may_be_committing}) THEN 'spared' \
         WHEN {function}(pid) THEN 'sent' ELSE 'gone' END \
         FROM pg_stat_activity WHERE pid = {pid}"
    );
    let rows = rows(client, &sql).await.ok()?;
    match rows.first().map_or(Some("gone"), |row| row.text(0))? {
        "sent" => Some(Signalled::Sent),
        "spared" => Some(Signalled::Spared),
        "gone" => Some(Signalled::Gone),
        _ => None,
    }
}
