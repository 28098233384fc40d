//! Looking at a backend and signalling it, in one statement.
//!
//! That spares a commit which waits for a synchronous standby. It narrows the race with one that is
//! about to, without closing it.

use std::time::Duration;

use tokio::time::sleep;

use crate::postgres::connection::{Identity, Signalled, TO_THE_PRIMARY, TextRow};
use crate::postgres::hosts::Connected;
use crate::postgres::protocol::CommitRisk;
use crate::postgres::queries::AS_THE_LOGIN;

const SYNCHRONOUS: &str = "current_setting('synchronous_standby_names') <> ''";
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

impl Signal {
    fn function(self) -> &'static str {
        match self {
            Self::Cancel => "pg_cancel_backend",
            Self::Terminate(_) => "pg_terminate_backend",
        }
    }
}

/// The connection must be to the backend's own server. `None` if that does not show the backend's
/// work, or refuses the signal.
pub(super) async fn look_and_signal(
    Connected { client, session }: &Connected,
    backend: &Identity,
    risk: CommitRisk,
    signal: Signal,
) -> Option<Signalled> {
    let sql = statement(backend, session.server(), risk, signal)?;
    let sql = format!("{TO_THE_PRIMARY} {sql}");
    for _ in 0..LOOKS_AT_A_WRITER {
        let (_, rows, _) = tokio::join!(biased;
            client.batch_execute(AS_THE_LOGIN),
            session.unless_refused(signal.function(), client.simple_query(&sql)),
            client.batch_execute("ROLLBACK"),
        );
        match TextRow::all_of(rows.ok()??)
            .first()
            .map_or(Some("gone"), |row| row.text(0))?
        {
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
fn statement(
    backend: &Identity,
    server: &Identity,
    risk: CommitRisk,
    signal: Signal,
) -> Option<String> {
    let (pid, logged_in) = (backend.pid, backend.instance.as_ref()?.asked_at);
    let is_committing = match risk {
        CommitRisk::Commit => "wait_event IS DISTINCT FROM 'ClientRead'",
        _ => "wait_event = 'SyncRep'",
    };
    let synchronous = if server.standby { "false" } else { SYNCHRONOUS };
    let function = signal.function();
    let (is_elsewhere, has_moved_on) = match signal {
        // pgpool-II may have sent a read to a standby.
        Signal::Cancel if risk == CommitRisk::Read => {
            ("wait_event = 'ClientRead'", "false".to_owned())
        }
        Signal::Cancel => ("false", "false".to_owned()),
        // A pooler that passes on real pids may have given the backend to another client since.
        Signal::Terminate(ago) => (
            "false",
            format!(
                "coalesce(xact_start, state_change) > now() - interval '{} ms'",
                ago.as_millis()
            ),
        ),
    };
    Some(format!(
        "SELECT CASE WHEN backend_start IS NULL OR {is_elsewhere} THEN 'hidden' \
         WHEN (EXTRACT(epoch FROM backend_start) * 1000000)::int8 > {logged_in} OR {has_moved_on} THEN 'gone' \
         WHEN {synchronous} AND {is_committing} THEN 'spared' \
         WHEN {synchronous} AND wait_event ILIKE 'wal%' THEN 'writing' \
         WHEN {function}({pid}) THEN 'sent' ELSE 'gone' END \
         FROM pg_stat_activity WHERE pid = {pid}"
    ))
}
