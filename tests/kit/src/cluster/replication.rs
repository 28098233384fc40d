use super::{Cluster, quote};
use crate::eventually;
use crate::process::{run, unprivileged};

impl Cluster {
    /// Starts a copy of this server, and waits until it streams from it.
    pub async fn standby(&self) -> Cluster {
        // Keeps WAL for the standby. A slot would do that too, but would show up in tests of slots.
        self.set("wal_keep_size", "256MB").await;
        let standby = Cluster::empty(None);
        let source = format!(
            "host={} port={} user=postgres",
            self.socket_dir().display(),
            self.port()
        );
        let mut backup = unprivileged(self.program("pg_basebackup"));
        backup.args([
            "--checkpoint=fast",
            "--no-sync",
            "--no-manifest",
            "--dbname",
            &source,
        ]);
        backup.arg("--pgdata").arg(standby.dir());
        run(backup).await;

        // The last line for a setting wins. Once promoted, the copy must wait for no standby.
        let inherited = std::fs::read_to_string(standby.dir().join("postgresql.auto.conf"));
        let settings = format!(
            "{}primary_conninfo = {}\nsynchronous_standby_names = ''\n",
            inherited.expect("read the copied settings"),
            quote(&format!("{source} application_name={}", standby.name())),
        );
        standby.server.write("data/postgresql.auto.conf", settings);
        standby.server.write("data/standby.signal", "");
        standby.start_again().await;
        self.wait_for_sender(&standby, "state = 'streaming'").await;
        standby
    }

    /// Starts a standby that has every commit which this server acknowledges from now on.
    /// While it is down or promoted, commits here wait.
    pub async fn sync_standby(&self) -> Cluster {
        let standby = self.standby().await;
        self.set("synchronous_standby_names", standby.name()).await;
        self.wait_for_sender(&standby, "sync_state = 'sync'").await;
        // Commits wait only once the checkpointer has reloaded too.
        self.sql("CHECKPOINT").await;
        standby
    }

    /// Waits until this standby shows all that `primary` has committed so far.
    pub async fn wait_for_replay(&self, primary: &Cluster) {
        let position: String = primary
            .value("SELECT pg_current_wal_flush_lsn()::text")
            .await;
        let caught_up = format!("SELECT pg_last_wal_replay_lsn() >= '{position}'");
        eventually("the standby catches up", || self.value(&caught_up)).await;
    }

    /// Makes this standby a primary, and waits until it is one.
    pub async fn promote(&self) {
        self.sql("SELECT pg_promote(wait => false)").await;
        eventually("the promotion ends", || {
            self.value("SELECT NOT pg_is_in_recovery()")
        })
        .await;
    }

    fn name(&self) -> String {
        format!("standby_{}", self.port())
    }

    async fn wait_for_sender(&self, standby: &Cluster, condition: &str) {
        let name = standby.name();
        let holds = format!(
            "SELECT count(*) > 0 FROM pg_stat_replication \
             WHERE application_name = '{name}' AND {condition}"
        );
        eventually(&format!("{name} has {condition}"), || self.value(&holds)).await;
    }
}
