//! The kit's own sessions. They use the Unix socket, which no rule or fault of a test affects.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::SystemTime;

use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, Config, Error, NoTls, Row};

use super::{Cluster, quote};
use crate::eventually;

/// Leaves out backends that are still logging in: they have no name yet, and might be the kit's.
const OTHERS: &str = "FROM pg_stat_activity WHERE backend_type = 'client backend' \
                      AND usename IS NOT NULL AND application_name <> 'testkit'";

tokio::task_local! {
    /// By the port of their server.
    static KEPT: RefCell<BTreeMap<u16, Client>>;
}

/// Lets [`Cluster::value`] use its session again until `wait` ends. A new backend for each look
/// would take a fifth of a core.
pub(crate) async fn keeping_sessions(wait: impl Future<Output = ()>) {
    KEPT.scope(RefCell::default(), wait).await;
}

impl Cluster {
    /// A new superuser session, which [`backends`](Self::backends) does not count.
    pub async fn client(&self) -> Client {
        self.connect()
            .await
            .unwrap_or_else(|error| panic!("connect: {error:?}\n{}", self.log()))
    }

    /// Runs statements in a session of their own.
    pub async fn sql(&self, sql: &str) {
        let result = self.client().await.batch_execute(sql).await;
        result.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    }

    /// The first column of a query's only row.
    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        let row = self.row(sql).await;
        row.and_then(|row| row.try_get(0))
            .unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    async fn row(&self, sql: &str) -> Result<Row, Error> {
        let keep = |client| _ = KEPT.try_with(|kept| kept.borrow_mut().insert(self.port(), client));
        // A fault may have ended the session that was kept.
        if let Ok(Some(client)) = KEPT.try_with(|kept| kept.borrow_mut().remove(&self.port()))
            && let Ok(row) = client.query_one(sql, &[]).await
        {
            keep(client);
            return Ok(row);
        }
        let client = self.client().await;
        let row = client.query_one(sql, &[]).await;
        keep(client);
        row
    }

    /// How many client sessions there are, besides the kit's.
    pub async fn backends(&self) -> usize {
        self.backend_pids().await.len()
    }

    /// Waits until [`backends`](Self::backends) is `count`.
    pub async fn wait_for_backends(&self, count: usize) {
        let what = format!("the server has {count} backends");
        eventually(&what, || async { self.backends().await == count }).await;
    }

    /// The process ids of the sessions that [`backends`](Self::backends) counts.
    pub async fn backend_pids(&self) -> Vec<i32> {
        self.value(&format!("SELECT ARRAY(SELECT pid {OTHERS})"))
            .await
    }

    /// Terminates those sessions, and waits until they are gone.
    pub async fn terminate_backends(&self) {
        let pids = self.backend_pids().await;
        self.sql(&format!(
            "SELECT pg_terminate_backend(unnest(ARRAY{pids:?}::int[]))"
        ))
        .await;
        eventually("the terminated backends are gone", || async {
            !self
                .backend_pids()
                .await
                .iter()
                .any(|pid| pids.contains(pid))
        })
        .await;
    }

    /// Changes a setting, given without quotes, and waits until the server has reloaded.
    /// Open sessions see it from their next statement. Some settings also need a restart.
    pub async fn set(&self, name: &str, value: impl ToString) {
        let loaded_at = async |client: &Client| -> SystemTime {
            let row = client.query_one("SELECT pg_conf_load_time()", &[]).await;
            row.expect("ask for the time of the last reload").get(0)
        };
        let client = self.client().await;
        let before = loaded_at(&client).await;
        let change = format!("ALTER SYSTEM SET {name} = {}", quote(&value.to_string()));
        for sql in [&change, "SELECT pg_reload_conf()"] {
            let result = client.batch_execute(sql).await;
            result.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        }
        // Only a new session shows that the server has told all the open ones.
        eventually("the server reloads", || async {
            loaded_at(&self.client().await).await != before
        })
        .await;
    }

    pub(super) async fn connect(&self) -> Result<Client, Error> {
        let (client, connection) = Config::new()
            .host_path(self.socket_dir())
            .port(self.port())
            .user("postgres")
            .dbname("postgres")
            .application_name("testkit")
            .connect(NoTls)
            .await?;
        tokio::spawn(connection);
        Ok(client)
    }
}
