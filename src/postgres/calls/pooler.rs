//! Prepared statements behind a pooler in transaction mode.
//!
//! There each transaction may run on another backend, and every tokio-postgres process names its
//! statements s0, s1, and so on. Binding a name outside the transaction that prepared it could
//! run some other client's statement.

use tokio_postgres::{Client, Error};

use crate::postgres::member::Member;

/// Forgets what earlier transactions prepared. Returns whether names may be left over all the
/// same: the driver's own, for looking up types, or those of other clients.
pub(super) async fn forget_names(Member { session, watchdog }: &Member) -> bool {
    session.clear_statements();
    session.has_statements().await || watchdog.dialer.expects_foreign_names()
}

/// Inside a transaction, makes sure that a name means what this client prepared, or nothing.
pub(super) async fn clear_names(client: &Client, left_over: bool) -> Result<(), Error> {
    if left_over {
        client.batch_execute("DEALLOCATE ALL").await?;
    }
    Ok(())
}
