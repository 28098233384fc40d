//! The questions that end a login.

use tokio_postgres::{Client, Error};

use super::Dialer;
use crate::postgres::meaning::{Identity, Instance, Lineage};
use crate::postgres::rows::{TextRow, first_row};
use crate::postgres::session::Session;

const ROLE: &str = "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), \
    pg_catalog.current_setting('transaction_read_only')";
const INSTANCE: &str = "SELECT (EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::int8, \
    pg_catalog.concat(pg_catalog.inet_server_addr(), ':', pg_catalog.inet_server_port()), \
    (EXTRACT(epoch FROM pg_catalog.now()) * 1000000)::int8, \
    pg_catalog.current_setting('synchronous_standby_names', true) <> ''";
/// The control file's timeline lags until the first checkpoint after a promotion; the WAL's does not.
const LINEAGE: &str = "SELECT system_identifier, CASE WHEN NOT pg_catalog.pg_is_in_recovery() \
    THEN pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) END \
    FROM pg_catalog.pg_control_system()";

impl Dialer {
    /// One round trip. Only the role must be answered: hosted servers may withhold the rest.
    pub(super) async fn identify(&self, session: &Session, client: &Client) -> Result<(), Error> {
        let (role, instance, lineage) = tokio::join!(
            first_row(client, ROLE),
            first_row(client, INSTANCE),
            self.ask_lineage(client)
        );
        let (role, instance) = (role?, instance.ok());
        let (pid, standby) = (role.parse(0).unwrap_or_default(), role.is("t", 1));
        session.identify(Identity {
            pid,
            standby,
            read_only: role.is("on", 2),
            behind_pooler: self.options.settings.pooler || session.announced_pid() != Some(pid),
            synchronous: !standby && instance.as_ref().is_some_and(|row| row.is("t", 3)),
            instance: instance.as_ref().and_then(instance_of),
            lineage,
        });
        self.memory.lock().met_synchronous |= session.server().synchronous;
        self.note_reached(session);
        Ok(())
    }

    async fn ask_lineage(&self, client: &Client) -> Option<Lineage> {
        if self.memory.lock().lineage_withheld {
            return None;
        }
        let row = first_row(client, LINEAGE).await;
        // Asking again would put an error in the server's log at every connection.
        let class = row
            .as_ref()
            .err()
            .and_then(|error| error.code()?.code().get(..2));
        self.memory.lock().lineage_withheld = matches!(class, Some("0A" | "42" | "55"));
        let row = row.ok()?;
        Some(Lineage {
            cluster: row.parse(0)?,
            timeline: u32::from_str_radix(row.text(1)?.get(..8)?, 16).ok()?,
        })
    }
}

fn instance_of(row: &TextRow) -> Option<Instance> {
    Some(Instance {
        started: row.parse(0)?,
        address: row.parse(1)?,
        asked_at: row.parse(2)?,
    })
}
