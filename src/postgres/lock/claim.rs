//! One session's claim on a lock: trying for it, keeping it, and letting go.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::time::{Instant, sleep, timeout};

use super::lease::{GIVEN_UP, Lease, ON_THE_SERVER, POOL_CLOSED};
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::Dedicated;
use crate::postgres::backend::{DedicatedSession, PROBE_INTERVAL, Postgres};
use crate::postgres::connection::TextRow;
use crate::shield::warn;

const FIRST_WITH_IDLE_SESSION_TIMEOUT: u32 = 140_000;

pub(super) struct Claim {
    held: DedicatedSession,
    /// Only an open transaction can time out on this server. Each request then begins a new one,
    /// which is empty, and so holds no snapshot.
    rests_in_transaction: bool,
    pub(super) key: i64,
    pub(super) lease: Arc<Lease>,
    pub(super) is_won: bool,
}

impl Claim {
    /// Tries for the lock once. The timeout comes first, since the link may go silent at any moment.
    pub(super) async fn make(
        held: DedicatedSession,
        key: i64,
        dedicated: &Dedicated<Postgres>,
    ) -> Result<Self, Error> {
        let version = held.ask("SHOW server_version_num;").await?.parse(0);
        let rests_in_transaction = version < Some(FIRST_WITH_IDLE_SESSION_TIMEOUT);
        let millis = ON_THE_SERVER.as_millis();
        // The server's TCP settings must not end the session sooner than its idle timeout does.
        let tcp =
            format!("SET tcp_keepalives_idle = '{millis}ms'; SET tcp_user_timeout = {millis};");
        let start = match rests_in_transaction {
            true => format!(
                "BEGIN; {tcp} SET idle_in_transaction_session_timeout = {millis}; END; BEGIN;"
            ),
            false => format!("{tcp} SET idle_session_timeout = {millis};"),
        };
        held.ask(&start).await?;
        let claim = Self {
            lease: Arc::new(Lease::new(held.session().link().clone())),
            held,
            rests_in_transaction,
            key,
            is_won: false,
        };
        claim.try_for(key, dedicated).await
    }

    /// Tries for the lock `key` on a session that holds none. After `Unreachable` another may do.
    pub(super) async fn try_for(
        mut self,
        key: i64,
        dedicated: &Dedicated<Postgres>,
    ) -> Result<Self, Error> {
        self.key = key;
        let link = self.held.session().link();
        let lost = |reason| {
            Error::new(
                ErrorKind::Unreachable,
                format!("the connection was lost ({reason})"),
            )
        };
        self.is_won = tokio::select! {
            biased;
            reason = link.until_marked_for_close() => Err(lost(reason)),
            // A waiter starts again after any reset, or it could win on a server that the pool has left.
            _ = dedicated.generation_after(link.generation) => Err(lost("reset")),
            is_won = self.try_lock() => is_won,
        }?;
        Ok(self)
    }

    /// Renews the lease until it is over, and then unlocks.
    pub(super) async fn keep(self, dedicated: Dedicated<Postgres>) -> Result<(), Error> {
        let kept = async {
            tokio::select! {
                biased;
                reason = self.lease.ended() => reason,
                reason = self.held.until_outdated(&dedicated) => reason,
                never = self.keep_renewing() => match never {},
            }
        };
        let (config, key) = (dedicated.config(), self.key);
        match dedicated.until_closed(kept).await {
            None | Some(POOL_CLOSED) => self.outlast_borrowers(&dedicated).await,
            Some(GIVEN_UP) => {}
            Some(reason) => warn!(pool = config.name, key, reason, "lost an advisory lock"),
        }
        // Closing the connection would free the lock too, but the server would not confirm it.
        let unlock = self.ask("SELECT pg_catalog.pg_advisory_unlock_all();");
        match timeout(config.check_timeout, unlock).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => Err(unconfirmed().adding(Some(error.to_string()))),
            Err(_) => Err(unconfirmed()),
        }
    }

    /// Tells the holder that the pool has closed, but keeps the lock on the server while a borrower
    /// could still commit the holder's work.
    async fn outlast_borrowers(&self, dedicated: &Dedicated<Postgres>) {
        // It may have been dropped first, which closes a pool that has no other clone.
        if !self.lease.end_with_pool() {
            return;
        }
        tokio::select! {
            biased;
            () = dedicated.until_borrowers_end() => {}
            () = self.lease.released.cancelled() => {}
            () = self.held.session().ended() => {}
            never = self.keep_renewing() => match never {},
        }
    }

    async fn keep_renewing(&self) -> Infallible {
        loop {
            sleep(PROBE_INTERVAL).await;
            // A failure that matters closes the connection, or lets the lease run out.
            let _ = self.ask("").await;
        }
    }

    async fn try_lock(&self) -> Result<bool, Error> {
        let key = self.key;
        let sql = format!("SELECT pg_catalog.pg_try_advisory_lock('{key}'::pg_catalog.int8);");
        Ok(self.ask(&sql).await?.flag(0) == Some(true))
    }

    /// Each request that succeeds renews the lease.
    async fn ask(&self, sql: &str) -> Result<TextRow, Error> {
        let asked_at = Instant::now();
        let restart = if self.rests_in_transaction {
            "END; BEGIN;"
        } else {
            ""
        };
        let row = self.held.ask(&format!("{sql}{restart}")).await?;
        self.lease.renew(asked_at);
        Ok(row)
    }
}

pub(super) fn unconfirmed() -> Error {
    let message = "the server has not confirmed the release of the lock";
    Error::new(ErrorKind::Unreachable, message).with_outcome(Outcome::Unknown)
}
