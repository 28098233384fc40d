//! The questions that end a login. A server may refuse any of them.

use tokio_postgres::{Client, Error};

use super::Dialer;
use crate::postgres::meaning::{Identity, Instance, Pooler, timeline_of};
use crate::postgres::session::{READ_ONLY, Session};
use crate::postgres::text_row::TextRow;

const PID: &str = "SELECT pg_catalog.pg_backend_pid()";
const STANDBY: &str = "SELECT pg_catalog.pg_is_in_recovery()";
const SYNCHRONOUS: &str = "SHOW synchronous_standby_names";
const INSTANCE: &str = "SELECT (EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::int8, \
    pg_catalog.concat(pg_catalog.inet_server_addr(), ':', pg_catalog.inet_server_port()), \
    (EXTRACT(epoch FROM pg_catalog.now()) * 1000000)::int8";
const CLUSTER: &str = "SELECT system_identifier FROM pg_catalog.pg_control_system()";
/// The control file's timeline lags until the first checkpoint after a promotion; the WAL's does not.
const WAL_FILE: &str = "SELECT CASE WHEN NOT pg_catalog.pg_is_in_recovery() \
    THEN pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) END";

impl Dialer {
    /// Takes one round trip. Only the first login at which a question is refused takes more.
    pub(super) async fn identify(&self, session: &Session, client: &Client) -> Result<(), Error> {
        let questions = [
            PID,
            READ_ONLY,
            STANDBY,
            SYNCHRONOUS,
            INSTANCE,
            CLUSTER,
            WAL_FILE,
        ];
        let [
            pid,
            read_only,
            standby,
            synchronous,
            instance,
            cluster,
            wal_file,
        ] = session.ask_together(client, questions).await?;
        let pid = pid.parse(0);
        // If the server refuses one of these two questions, the answer to the other is used for it.
        let (read_only, standby) = (read_only.flag(0), standby.flag(0));
        let is_standby = standby.or(read_only).unwrap_or(false);
        let found = Pooler::found(session.announced_pid(), pid);
        session.identify(Identity {
            pid: pid.unwrap_or_default(),
            standby: is_standby,
            read_only: read_only.unwrap_or(is_standby),
            pooler: self.options.pooler.unwrap_or(found),
            // A server that will not say counts as synchronous, so that no commit is cancelled.
            synchronous: !is_standby && synchronous.text(0) != Some(""),
            instance: pid.and(instance_of(&instance)),
            cluster: cluster.parse(0),
            timeline: wal_file.text(0).and_then(timeline_of),
        });
        let mut memory = self.memory.lock();
        memory.met_synchronous |= session.server().synchronous;
        memory.met_writable |= !session.server().read_only;
        drop(memory);
        self.note_reached(session);
        Ok(())
    }
}

fn instance_of(row: &TextRow) -> Option<Instance> {
    Some(Instance {
        started: row.parse(0)?,
        address: row.parse(1)?,
        asked_at: row.parse(2)?,
    })
}
