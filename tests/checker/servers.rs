//! A primary and its standby, and what another process can do and see there.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::time::Duration;

use mendpool::{PgPool, PoolConfig};
use testkit::{Cluster, PgBouncer};
use tokio::sync::mpsc;
use tokio_postgres::{AsyncMessage, Client, NoTls, Notification};

use crate::program::{Fault, Round, Route};

/// The rows and notifications that writes have left, by the writes' numbers.
pub type Stored = BTreeMap<i64, Vec<String>>;

pub const NOTIFICATION: &str = "notification";

const APP_SESSIONS: &str = "FROM pg_stat_activity WHERE usename = 'app'";

pub fn url(address: SocketAddr) -> String {
    format!("postgres://app@{address}/postgres")
}

pub struct Servers {
    pub primary: Cluster,
    pub standby: Cluster,
    admin: Client,
    standby_admin: Client,
    notifications: mpsc::UnboundedReceiver<Notification>,
    is_migrated: bool,
}

impl Servers {
    pub async fn start() -> Self {
        let primary = Cluster::builder()
            .setting("search_path", "shop, public")
            .setting("timezone", "America/New_York")
            // Only so can a commit be delayed. Other commits wait for no disk.
            .setting("fsync", "on")
            .setting("synchronous_commit", "off")
            .setting("commit_siblings", 0)
            // Logging a statement is one more place where the server notices a cancel.
            .setting("log_min_duration_statement", "1ms")
            .start()
            .await;
        let (admin, notifications) = listen(&primary).await;
        let pool = PgPool::new(&primary.url(), PoolConfig::default()).expect("a valid URL");
        pool.create_commit_table()
            .await
            .expect("create the commit table");
        pool.close().await;
        let setup = "CREATE ROLE tenant; CREATE ROLE app LOGIN IN ROLE tenant; CREATE EXTENSION citext; \
            GRANT ALL ON mendpool_commits TO PUBLIC";
        primary
            .sql(&[setup, include_str!("schema.sql")].join("; "))
            .await;
        let standby = primary.standby().await;
        Self {
            standby_admin: standby.client().await,
            primary,
            standby,
            admin,
            notifications,
            is_migrated: false,
        }
    }

    /// A new one for each program, since its server connections keep what clients leave there.
    pub async fn pooler(&self, route: Route) -> Option<PgBouncer> {
        let ini = "server_round_robin = 1";
        match route {
            Route::Direct => None,
            Route::PgBouncer => Some(PgBouncer::start(&self.primary, ini).await),
            Route::PgBouncerWithStatements => Some(PgBouncer::start_1_24(&self.primary, ini).await),
        }
    }

    pub async fn migrate(&mut self, ddl: &str) {
        self.is_migrated = true;
        self.run_ddl(ddl).await;
        // A statement that races DDL can get an old answer on any connection.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    pub async fn end_sessions(&self) {
        let end = format!("SELECT count(pg_terminate_backend(pid)) = 0 {APP_SESSIONS}");
        for admin in [&self.admin, &self.standby_admin] {
            testkit::eventually("the sessions end", || holds(admin, &end)).await;
        }
    }

    /// Puts everything back for the next program.
    pub async fn reset(&mut self) {
        self.run("DELETE FROM mendpool_commits").await;
        if std::mem::take(&mut self.is_migrated) {
            self.run_ddl(include_str!("schema.sql")).await;
        }
    }

    pub async fn take_stored(&mut self) -> Stored {
        let rows = self
            .admin
            .query_typed("SELECT * FROM take_writes()", &[])
            .await;
        let mut stored = Stored::new();
        for row in rows.expect("read the writes") {
            stored.entry(row.get(0)).or_default().push(row.get(1));
        }
        while let Ok(notification) = self.notifications.try_recv() {
            let n = notification.payload().parse().expect("a write's number");
            stored.entry(n).or_default().push(NOTIFICATION.into());
        }
        stored
    }

    pub async fn cancel_statements(&self) {
        self.run(&format!(
            "SELECT pg_cancel_backend(pid) {APP_SESSIONS} AND state = 'active'"
        ))
        .await;
    }

    pub async fn alter_in_vain(&self) {
        self.run("ALTER TABLE plain ALTER who SET DEFAULT who()")
            .await;
    }

    /// Sets up what the server does to the writes of this round.
    pub async fn plan_faults(&self, round: &Round) {
        let conflict = match round.fault {
            Some((Fault::Conflict, skip)) => -(skip as i64),
            _ => 1,
        };
        let micros = if round.slow_commits { 10_000 } else { 0 };
        let plan = format!(
            "SELECT setval('conflicts', {conflict}, false), setval('commit_time', {micros})"
        );
        self.run(&plan).await;
    }

    pub async fn has_had_conflict(&self) -> bool {
        holds(
            &self.admin,
            "SELECT last_value >= 0 AND is_called FROM conflicts",
        )
        .await
    }

    /// The statements, transactions and advisory locks that the app has on either server.
    pub async fn activity(&self) -> Vec<String> {
        let sql = format!(
            "SELECT state || ': ' || right(query, 80) {APP_SESSIONS} AND state <> 'idle' \
             UNION ALL SELECT 'an advisory lock' FROM pg_locks WHERE locktype = 'advisory'"
        );
        let mut found = Vec::new();
        for admin in [&self.admin, &self.standby_admin] {
            let rows = admin
                .query_typed(&sql, &[])
                .await
                .expect("read the activity");
            found.extend(rows.iter().map(|row| row.get::<_, String>(0)));
        }
        found
    }

    async fn run_ddl(&self, ddl: &str) {
        self.run(&format!("SET synchronous_commit = on; {ddl}"))
            .await;
        let position = self
            .admin
            .query_typed_one("SELECT pg_current_wal_flush_lsn()::text", &[])
            .await;
        let position: String = position.expect("read the position").get(0);
        self.run("RESET synchronous_commit").await;
        let has_replayed = format!("SELECT pg_last_wal_replay_lsn() >= '{position}'");
        testkit::eventually("the standby catches up", || {
            holds(&self.standby_admin, &has_replayed)
        })
        .await;
    }

    async fn run(&self, sql: &str) {
        let result = self.admin.batch_execute(sql).await;
        result.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    }
}

async fn holds(client: &Client, condition: &str) -> bool {
    let row = client.query_typed_one(condition, &[]).await;
    row.unwrap_or_else(|error| panic!("{condition}: {error:?}"))
        .get(0)
}

async fn listen(cluster: &Cluster) -> (Client, mpsc::UnboundedReceiver<Notification>) {
    let (client, mut connection) =
        (tokio_postgres::connect(&cluster.url(), NoTls).await).expect("connect");
    let (sender, receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
            if let AsyncMessage::Notification(notification) = message {
                let _ = sender.send(notification);
            }
        }
    });
    client.batch_execute("LISTEN writes").await.expect("listen");
    (client, receiver)
}
