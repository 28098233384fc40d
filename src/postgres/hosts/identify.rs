//! The questions that end a login. A server may refuse any of them.

use tokio_postgres::{Client, Error};

use super::Dialer;
use crate::backend::{ConnectError, DialFailure};
use crate::postgres::connect::dial_failure;
use crate::postgres::connection::{Identity, Instance, Session, TextRow, timeline_of};
use crate::postgres::protocol::{Keeper, Pooler};
use crate::postgres::queries::{
    CLUSTER, INSTANCE, IS_KEPT, PID, PLPGSQL, READ_ONLY, STANDBY, STANDBYS_TIMELINE, SYNCHRONOUS,
    WAL_FILE, XID,
};
use crate::shield::warn;

const QUESTIONS: [&str; 8] = [
    INSTANCE,
    PID,
    READ_ONLY,
    STANDBY,
    SYNCHRONOUS,
    CLUSTER,
    WAL_FILE,
    XID,
];

impl Dialer {
    /// Finds out who the server is, and notes that.
    pub(super) async fn identify(
        &self,
        session: &Session,
        client: &Client,
    ) -> Result<(), ConnectError> {
        let failed = |error| ConnectError::new(dial_failure(&error), error);
        let answers = self.ask_questions(session).await.map_err(failed)?;
        let (server, host) = (self.identity(session, answers), session.host());
        if self.memory.lock().timelines.is_demoted(&server, host) {
            let row = session.ask_row(STANDBYS_TIMELINE).await;
            let timeline = row.map_err(failed)?.parse(0);
            self.memory.lock().timelines.follows(&server, timeline);
        }
        self.note_login(&server, session);
        // A passing error must not let a former primary in.
        let is_withheld = session.is_refused(CLUSTER) || session.is_refused(WAL_FILE);
        let has_failed_to_say = !server.standby && server.lineage().is_none() && !is_withheld;
        let may_have_rival = self.has_several_hosts() && server.pooler == Pooler::None
            || self.memory.lock().timelines.has_met_promotion();
        if has_failed_to_say && may_have_rival {
            let message = "the server failed to name its timeline";
            return Err(ConnectError::new(DialFailure::Unreachable, message));
        }
        let keeper = match server.shares_backend() {
            false => Keeper::Backend,
            true if session.has_rows(client, IS_KEPT).await.map_err(failed)? => Keeper::Pooler {
                has_plpgsql: session.has_rows(client, PLPGSQL).await.map_err(failed)?,
            },
            true if self.options.pooler_prepares => Keeper::PoolerIfNamed,
            true => Keeper::Nobody,
        };
        session.identify(server, keeper);
        Ok(())
    }

    /// Takes one round trip, unless a question is refused that was not refused lately.
    async fn ask_questions(&self, session: &Session) -> Result<[TextRow; QUESTIONS.len()], Error> {
        let refused = &self.refused[session.host()];
        let refused_by = refused.by();
        let answers = session.ask_together(QUESTIONS).await?;
        let [instance, ..] = &answers;
        let server = (session.link().era, instance.parse(0));
        refused.move_to(server);
        match refused_by.is_some_and(|other| other != server) {
            // Some were left out because another server had refused them.
            true => session.ask_together(QUESTIONS).await,
            false => Ok(answers),
        }
    }

    fn identity(&self, session: &Session, answers: [TextRow; QUESTIONS.len()]) -> Identity {
        let [
            instance,
            pid,
            read_only,
            standby,
            synchronous,
            cluster,
            wal_file,
            xid,
        ] = answers;
        let (pid, read_only) = (pid.parse(0), read_only.flag(0));
        // Without the recovery functions, a server that is read-only counts as a standby.
        let standby = standby.flag(0).or(read_only);
        let found = Pooler::found(session.announced_pid(), pid);
        Identity {
            pid: pid.unwrap_or_default(),
            standby: standby == Some(true),
            read_only: read_only != Some(false),
            role_is_known: standby.is_some(),
            pooler: self.options.pooler.unwrap_or(found),
            // A server that will not say counts as synchronous, so that no commit is cancelled.
            synchronous: standby != Some(true) && synchronous.text(0) != Some(""),
            tells_xid: xid.flag(0).is_some(),
            instance: pid.and(instance_of(&instance)),
            cluster: cluster.parse(0),
            timeline: wal_file.text(0).and_then(timeline_of),
        }
    }

    fn note_login(&self, server: &Identity, session: &Session) {
        let mut memory = self.memory.lock();
        memory.cluster = server.cluster;
        memory.met_synchronous |= server.synchronous;
        memory.met_writable |= !server.read_only;
        let goes_back = (memory.timelines).met(server, session.host(), session.link().era);
        drop(memory);
        if goes_back {
            warn!(
                pool = session.config().name,
                timeline = server.timeline,
                "the promoted server is now a standby of its predecessor: going back to an earlier timeline"
            );
        }
    }
}

fn instance_of(row: &TextRow) -> Option<Instance> {
    Some(Instance {
        started: row.parse(0)?,
        address: row.parse(1)?,
        asked_at: row.parse(2)?,
    })
}
