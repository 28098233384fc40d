//! Asking the server about its slots.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::cdc::round::Round;
use crate::error::{Error, ErrorKind};
use crate::pool::Dedicated;
use crate::postgres::{Postgres, TextRow};

/// A simple query, which is safe behind any pooler. `inactive_since` is read through JSON because
/// servers before 17 lack it. A standby runs nothing at SERIALIZABLE, which may be the default.
const SLOTS: &str = "\
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT slot_name, active, wal_status,
  temporary OR slot_name ~ '^pg_[0-9]+_sync_[0-9]+_[0-9]+$' AS transient,
  CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
    - restart_lsn AS retained,
  pg_size_bytes(current_setting('max_slot_wal_keep_size')) AS keep_size,
  extract(epoch FROM now() - (to_jsonb(s) ->> 'inactive_since')::timestamptz) AS inactive_for
FROM pg_replication_slots s;
COMMIT";

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    pub(super) active: bool,
    pub(super) wal: Wal,
    /// Made for a backup or a table's first copy, and meant to vanish.
    pub(super) transient: bool,
    pub(super) retained_bytes: f64,
    /// Of `max_slot_wal_keep_size`; 0 without a limit.
    pub(super) share: f64,
    /// Zero where the server does not say.
    pub(super) inactive_for: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Wal {
    #[default]
    Kept,
    Unreserved,
    Lost,
}

pub(super) async fn read(
    dedicated: &Dedicated<Postgres>,
    timeout: Duration,
) -> Result<BTreeMap<String, Reading>, Error> {
    let mut round = Round::begin(dedicated, timeout).await?;
    let messages = round.ask(|client| client.simple_query(SLOTS)).await?;
    let rows = TextRow::all_of(messages);
    (rows.iter().map(parse).collect::<Option<_>>())
        .ok_or_else(|| Error::new(ErrorKind::Statement, "a slot's row is malformed"))
}

fn parse(row: &TextRow) -> Option<(String, Reading)> {
    let [
        name,
        active,
        wal_status,
        transient,
        retained,
        keep_size,
        inactive_for,
    ] = std::array::from_fn(|column| column);
    let number = |column| {
        row.text(column)
            .map_or(Some(0.0), |_| row.parse::<f64>(column))
    };
    let (retained_bytes, limit) = (number(retained)?.max(0.0), number(keep_size)?);
    let reading = Reading {
        active: row.flag(active)?,
        wal: match row.text(wal_status) {
            Some("lost") => Wal::Lost,
            Some("unreserved") => Wal::Unreserved,
            _ => Wal::Kept,
        },
        transient: row.flag(transient)?,
        retained_bytes,
        share: if limit < 0.0 {
            0.0
        } else {
            retained_bytes / limit.max(1.0)
        },
        inactive_for: Duration::try_from_secs_f64(number(inactive_for)?).unwrap_or_default(),
    };
    Some((row.parse(name)?, reading))
}
