//! The pool's own calls under load, through real faults.

use mendpool::tokio_postgres::IsolationLevel;
use mendpool::{Error, ErrorKind, PgPool};
use testkit::{Cluster, Proxy, Shutdown};

use crate::support::{BoxError, INSERT, Outcomes, Writers, cluster, config, pool, scrape};

const FAULTS: usize = 4;

/// Returns the server that is the primary in the end.
async fn write_through_faults<F>(
    name: &str,
    schema: &str,
    write: impl Fn(PgPool, i64) -> F + Clone + Send + 'static,
) -> (Cluster, Outcomes)
where
    F: Future<Output = Result<(), BoxError>> + Send,
{
    let primary = cluster().await;
    primary.sql(schema).await;
    primary.set("wal_retrieve_retry_interval", "100ms").await;
    let standby = primary.sync_standby().await;
    let address = Proxy::start(primary.addr()).await;
    let pool = pool(&address.url(), config(name));
    let writers = Writers::start_with(&pool, write).await;

    for mode in [Shutdown::Fast, Shutdown::Immediate] {
        primary.restart(mode).await;
        writers.progress().await;
    }
    primary.crash_and_recover().await;
    writers.progress().await;

    primary.stop(Shutdown::Immediate).await;
    address.point_to(standby.addr());
    standby.promote().await;
    writers.progress().await;
    (standby, writers.finish().await)
}

fn assert_only_unknown(errors: &[BoxError]) {
    let kind = |error: &BoxError| error.downcast_ref().map(Error::kind);
    let unknown = |error| kind(error) == Some(ErrorKind::OutcomeUnknown);
    assert!(errors.iter().all(unknown), "{errors:#?}");
    assert!(errors.len() <= 8 * FAULTS, "{errors:#?}");
}

#[tokio::test]
async fn no_write_is_lost_or_doubled() {
    let (server, outcomes) = write_through_faults("once", "", async |pool, n| {
        if n % 2 == 0 {
            pool.execute(INSERT, &[&n]).await?;
        } else {
            pool.transaction(async |tx| Ok::<_, Error>(tx.execute(INSERT, &[&n]).await?))
                .await?;
        }
        Ok(())
    })
    .await;
    outcomes.ledger.assert_agrees_with(&server).await;
    assert_only_unknown(&outcomes.errors);
}

#[tokio::test]
async fn idempotent_work_sees_no_error() {
    const UPSERT: &str = "INSERT INTO numbers VALUES ($1) ON CONFLICT (n) DO UPDATE SET n = $1";
    let key = "ALTER TABLE numbers ADD PRIMARY KEY (n)";
    let (server, outcomes) = write_through_faults("idempotent", key, async |pool, n| {
        let calls = pool.idempotent();
        if n % 2 == 0 {
            calls.execute(UPSERT, &[&n]).await?;
        } else {
            calls
                .transaction(async |tx| Ok::<_, Error>(tx.execute(UPSERT, &[&n]).await?))
                .await?;
        }
        Ok(())
    })
    .await;
    outcomes.ledger.assert_agrees_with(&server).await;
    assert!(outcomes.errors.is_empty(), "{:#?}", outcomes.errors);
}

#[tokio::test]
async fn serializable_transfers_keep_their_total() {
    const READ: &str = "SELECT balance FROM accounts WHERE id = $1";
    const WRITE: &str = "UPDATE accounts SET balance = $2 WHERE id = $1";
    let accounts = "CREATE TABLE accounts (id int8 PRIMARY KEY, balance int8); \
        INSERT INTO accounts SELECT generate_series(0, 39), 100; \
        ALTER DATABASE postgres SET deadlock_timeout = '20ms'; \
        ALTER DATABASE postgres SET enable_seqscan = off";
    let (server, outcomes) = write_through_faults("transfers", accounts, async |pool, n| {
        let serializable = pool.scope().isolation_level(IsolationLevel::Serializable);
        let transfer = serializable.transaction(async |tx| {
            for (id, change) in [(n % 40, -1), (n * 7 % 37, 1)] {
                let balance: i64 = tx.query_one(READ, &[&id]).await?.get(0);
                tx.execute(WRITE, &[&id, &(balance + change)]).await?;
            }
            tx.execute(INSERT, &[&n]).await?;
            Ok::<_, Error>(())
        });
        Ok(transfer.await?)
    })
    .await;
    let total: i64 = server
        .value("SELECT sum(balance)::int8 FROM accounts")
        .await;
    assert_eq!(total, 4000);
    outcomes.ledger.assert_agrees_with(&server).await;
    assert_only_unknown(&outcomes.errors);
    let conflicts = [("pool", "transfers"), ("reason", "serialization_failure")];
    assert!(scrape("transfers").sum("mendpool_retries_total", &conflicts) > 0.0);
}
