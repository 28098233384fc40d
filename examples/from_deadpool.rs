//! Query code written for deadpool-postgres, called with a mendpool connection.
//!
//! It starts a throwaway database: `cargo run --example from_deadpool`.

use mendpool::{PgPool, PoolConfig};
use testkit::Cluster;

/// The app's existing code. Nothing in it names mendpool.
mod accounts {
    use deadpool_postgres::{Client, GenericClient, Transaction};
    use tokio_postgres::Error;

    pub async fn create_table(client: &tokio_postgres::Client) -> Result<(), Error> {
        let sql = "CREATE TABLE accounts (name text PRIMARY KEY, balance int8 NOT NULL)";
        client.batch_execute(sql).await
    }

    pub async fn open(client: &Client, name: &str, balance: i64) -> Result<u64, Error> {
        let sql = "INSERT INTO accounts VALUES ($1, $2)";
        let statement = client.prepare_cached(sql).await?;
        client.execute(&statement, &[&name, &balance]).await
    }

    pub async fn add(tx: &Transaction<'_>, name: &str, amount: i64) -> Result<u64, Error> {
        let sql = "UPDATE accounts SET balance = balance + $2 WHERE name = $1";
        let statement = tx.prepare_cached(sql).await?;
        tx.execute(&statement, &[&name, &amount]).await
    }

    pub async fn pay(client: &mut Client, from: &str, to: &str, amount: i64) -> Result<(), Error> {
        let tx = client.transaction().await?;
        add(&tx, from, -amount).await?;
        add(&tx, to, amount).await?;
        tx.commit().await
    }

    pub async fn balance(client: &impl GenericClient, name: &str) -> Result<i64, Error> {
        let sql = "SELECT balance FROM accounts WHERE name = $1";
        let statement = client.prepare_cached(sql).await?;
        client.query_one(&statement, &[&name]).await?.try_get(0)
    }
}

#[tokio::main]
async fn main() -> Result<(), mendpool::Error> {
    let database = Cluster::start().await;
    let pool = PgPool::new(&database.url(), PoolConfig::default())?;

    let mut client = pool.get().await?;
    accounts::create_table(&client).await?;
    accounts::open(&client, "ada", 100).await?;
    accounts::open(&client, "bob", 0).await?;
    accounts::pay(&mut client, "ada", "bob", 30).await?;
    // `GenericClient` is sealed, so a generic parameter needs the `*`.
    let ada = accounts::balance(&*client, "ada").await?;
    drop(client);

    // The pool's own transactions deref to the same `Transaction`, and are run again when that is safe.
    let bob = pool
        .transaction(async |tx| {
            accounts::add(tx, "bob", 5).await?;
            Ok::<_, mendpool::Error>(accounts::balance(&**tx, "bob").await?)
        })
        .await?;

    println!("ada has {ada}, and bob has {bob}");
    assert_eq!((ada, bob), (70, 35));
    pool.close().await;
    Ok(())
}

#[test]
fn code_from_deadpool_runs_unchanged() {
    main().unwrap();
}
