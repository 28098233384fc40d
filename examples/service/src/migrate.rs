//! Migrations at start-up, by refinery.

use mendpool::tokio_postgres::Client;
use mendpool::{ErrorKind, PgPool};

use crate::BoxError;

refinery::embed_migrations!("migrations");

/// Any number that the app uses for no other advisory lock.
const LOCK: i64 = 0x7368_6f70;

/// Waits for the database however long it is down, and applies the missing migrations, all or none.
pub async fn run(pool: &PgPool) -> Result<(), BoxError> {
    let mut connection = loop {
        match pool.get().await {
            // Restarting the process would not help, and the pool has logged the cause.
            Err(error) if error.kind() == ErrorKind::Unreachable => continue,
            connection => break connection?,
        }
    };
    let migrated = lock_and_migrate(&mut connection).await;
    // Closing the session frees its lock, however the migrations ended.
    connection.discard();
    migrated
}

async fn lock_and_migrate(client: &mut Client) -> Result<(), BoxError> {
    // Instances that start together take turns. A pooler in transaction mode cannot keep this lock.
    client
        .execute("SELECT pg_advisory_lock($1)", &[&LOCK])
        .await?;
    migrations::runner()
        .set_grouped(true)
        .run_async(client)
        .await?;
    Ok(())
}
