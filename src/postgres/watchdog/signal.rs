//! Looking at a backend and signalling it, in one statement.
//!
//! That spares a commit which waits for a synchronous standby. It narrows the race with one that is
//! about to, without closing it.

use std::time::Duration;

use tokio::time::sleep;
use tokio_postgres::Client;

use crate::postgres::meaning::Identity;
use crate::postgres::rows::rows;
use crate::postgres::session::Signalled;
use crate::postgres::wire::Stake;

/// After `ALTER ROLE … SET role`, a login may not see even its own user's backends.
const AS_THE_LOGIN: &str = "BEGIN; SET LOCAL ROLE NONE; SET LOCAL search_path = pg_catalog";
const SYNCHRONOUS: &str =
    "current_setting('synchronous_standby_names') <> '' AND NOT pg_is_in_recovery()";
/// A commit writes WAL just before it waits, and a bulk write does all along. Looking again tells
/// the two apart.
const LOOKS_AT_A_WRITER: usize = 50;
const BETWEEN_LOOKS: Duration = Duration::from_millis(5);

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
    let sql = statement(backend, stake, signal)?;
    for _ in 0..LOOKS_AT_A_WRITER {
        let (_, rows, _) = tokio::join!(biased;
            client.batch_execute(AS_THE_LOGIN),
            rows(client, &sql),
            client.batch_execute("ROLLBACK"),
        );
        match rows.ok()?.first().map_or(Some("gone"), |row| row.text(0))? {
            "sent" => return Some(Signalled::Sent),
            "gone" => return Some(Signalled::Gone),
            "spared" => break,
            "writing" => sleep(BETWEEN_LOOKS).await,
            _ => return None,
        }
    }
    Some(Signalled::Spared)
}

/// A lone `SELECT` with a literal pid, since pgpool-II takes any other terminate for a server's death.
fn statement(backend: &Identity, stake: Stake, signal: Signal) -> Option<String> {
    let (pid, logged_in) = (backend.pid, backend.instance.as_ref()?.asked_at);
    let is_committing = match stake {
        Stake::Commit => "wait_event IS DISTINCT FROM 'ClientRead'",
        _ => "wait_event = 'SyncRep'",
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
    Some(format!(
        "SELECT CASE WHEN backend_start IS NULL THEN 'hidden' \
         WHEN (EXTRACT(epoch FROM backend_start) * 1000000)::int8 > {logged_in} OR {has_moved_on} THEN 'gone' \
         WHEN {SYNCHRONOUS} AND {is_committing} THEN 'spared' \
         WHEN {SYNCHRONOUS} AND wait_event ILIKE 'wal%' THEN 'writing' \
         WHEN {function}({pid}) THEN 'sent' ELSE 'gone' END \
         FROM pg_stat_activity WHERE pid = {pid}"
    ))
}
