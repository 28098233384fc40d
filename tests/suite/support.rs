//! What the tests on real servers share.

use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use mendpool::tokio_postgres::Client;
use mendpool::{Error, ErrorKind, Outcome, PgConnection, PgPool, PoolConfig, Postgres};
pub use testkit::{CREATE_TABLE, within_polls};
use testkit::{Cluster, Ledger, Pace, Told, eventually, told_by};

pub use crate::recorder::scrape;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub const INSERT: &str = "INSERT INTO numbers VALUES ($1)";
/// A function that changes the session where the pool cannot see it.
pub const CREATE_LEAK: &str = "CREATE FUNCTION leak() RETURNS text LANGUAGE sql \
    AS $$ SELECT set_config('app.leak', 'leaked', false) $$";
/// Eight bytes that the proxy can pick out of the stream.
pub const NEEDLE: i64 = i64::from_be_bytes(*b"a needle");

/// Default settings, but for 8 connections. `name` tells this pool's logs and metrics apart.
pub fn config(name: &str) -> PoolConfig {
    crate::recorder::install();
    PoolConfig::default().name(name).max_size(8)
}

pub fn pool(url: &str, config: PoolConfig) -> PgPool {
    PgPool::new(url, config).unwrap()
}

/// For a test that leaves something in a session, or counts what is sent.
pub fn pool_without_cleaning(url: &str, config: PoolConfig) -> PgPool {
    let postgres = Postgres::new(url).unwrap().clean_on_return(false);
    PgPool::with_backend(postgres, config).unwrap()
}

/// The same URL, for the user `app`.
pub fn as_app(url: String) -> String {
    url.replace("postgres@", "app@")
}

/// A server with the table `numbers`.
pub async fn cluster() -> Cluster {
    let cluster = Cluster::start().await;
    cluster.sql(CREATE_TABLE).await;
    cluster
}

pub async fn backend_pid(client: &Client) -> i32 {
    client
        .query_one("SELECT pg_backend_pid()", &[])
        .await
        .unwrap()
        .get(0)
}

pub async fn on_standby(pool: &PgPool) -> bool {
    let row = pool.query_one("SELECT pg_is_in_recovery()", &[]).await;
    row.unwrap().get(0)
}

/// Whether the server has exactly `count` advisory locks.
pub async fn has_locks(cluster: &Cluster, count: usize) -> bool {
    let sql = format!("SELECT count(*) = {count} FROM pg_locks WHERE locktype = 'advisory'");
    cluster.value(&sql).await
}

/// Asks for `count` connections at once.
pub async fn borrow(pool: &PgPool, count: usize) -> Vec<PgConnection> {
    try_join_all((0..count).map(|_| pool.get())).await.unwrap()
}

/// Leaves the pool with `count` idle connections.
pub async fn warm(pool: &mendpool::Pool<impl mendpool::Backend>, count: usize) {
    let mut held = Vec::new();
    for _ in 0..count {
        held.push(pool.get().await.unwrap());
    }
    drop(held);
    eventually("the connections are idle", || async {
        pool.status().available >= count
    })
    .await;
}

/// Sixteen tasks that write distinct numbers until they are stopped.
pub struct Writers(testkit::Writers, Ledger<BoxError>);

pub struct Outcomes {
    pub acknowledged: Vec<i64>,
    pub errors: Vec<BoxError>,
    pub ledger: Ledger<BoxError>,
}

impl Writers {
    /// Each write is one cached statement on a borrowed connection.
    pub async fn start(pool: &PgPool) -> Self {
        Self::start_with(pool, |pool, n| async move {
            let client = pool.get().await?;
            client
                .execute(&client.prepare_cached(INSERT).await?, &[&n])
                .await?;
            Ok(())
        })
        .await
    }

    /// Returns once the writers are under way.
    pub async fn start_with<F>(
        pool: &PgPool,
        write: impl Fn(PgPool, i64) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        let (mut writers, pool) = (Self(Default::default(), Ledger::default()), pool.clone());
        // The pause leaves some of the machine to the other tests.
        let pace = Pace::Pause(Duration::from_millis(5));
        writers.0.start(&writers.1, 16, pace, move |_, n| {
            write(pool, n).map_err(|error| (told_by_any(&error), error))
        });
        writers.progress().await;
        writers
    }

    /// Waits for 200 more acknowledged writes.
    pub async fn progress(&self) {
        self.1.progress(200).await;
    }

    /// Waits for every writer's call to end.
    pub async fn finish(self) -> Outcomes {
        let Self(writers, ledger) = self;
        ends(writers.stop()).await;
        let (mut acknowledged, mut errors) = (Vec::new(), Vec::new());
        for call in ledger.take_calls() {
            match call.failure {
                None => acknowledged.push(call.number),
                Some((_, error)) => errors.push(error),
            }
        }
        Outcomes {
            acknowledged,
            errors,
            ledger,
        }
    }
}

fn told_by_any(error: &BoxError) -> Told {
    match error.downcast_ref::<Error>() {
        Some(error) => told_by!(error),
        None => error.downcast_ref().map_or(Told::Unknown, Told::by_driver),
    }
}

pub async fn count_numbers(cluster: &Cluster) -> i64 {
    cluster.value("SELECT count(*) FROM numbers").await
}

pub async fn version(cluster: &Cluster) -> i32 {
    cluster
        .value("SELECT current_setting('server_version_num')::int / 10000")
        .await
}

/// Waits until exactly `count` backends are in the wait `event`.
pub async fn waiting_in(cluster: &Cluster, event: &str, count: usize) {
    let sql =
        format!("SELECT count(*) = {count} FROM pg_stat_activity WHERE wait_event = '{event}'");
    eventually(&format!("{count} backends are in {event}"), || {
        cluster.value(&sql)
    })
    .await;
}

/// Runs `call` until `moment` has come, and drops it there.
pub async fn drop_at<T: std::fmt::Debug>(
    call: impl Future<Output = T>,
    moment: impl Future<Output = ()>,
) {
    tokio::select! {
        ended = call => panic!("the call ended: {ended:?}"),
        () = moment => {}
    }
}

/// What a call that failed has told its caller.
pub fn told<T: std::fmt::Debug>(result: Result<T, Error>) -> (ErrorKind, Outcome) {
    let error = result.unwrap_err();
    (error.kind(), error.outcome())
}

/// Fails the test if `call` hangs.
pub async fn ends<T>(call: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(60), call).await;
    outcome.expect("a call hangs")
}
