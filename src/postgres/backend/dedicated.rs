//! A dedicated connection that is held for its session's sake, by a listener or a lock.

use std::ops::Range;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::config::PoolConfig;
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Dedicated, Needs, backoff};
use crate::postgres::backend::{PgConnection, PgObserver, PgPool, Postgres};
use crate::postgres::connection::{Identity, Session, TO_THE_PRIMARY, TextRow};
use crate::postgres::protocol::Pooler;
use crate::postgres::queries::{FILLER, READ_ONLY, UNDO_READ_ONLY_HOOK};
use crate::shield::{debug, warn};
use crate::verdict::{Action, reason};

/// Only a request shows that a link has gone silent, or that a server has turned read-only.
pub(crate) const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// For a silence about which the watchdog finds no evidence.
const SILENT_SECONDS: u32 = 10;
/// Between two checks of where the address leads. It varies, so that the logins are spread out.
const ADDRESS_CHECK_MILLIS: Range<u64> = 20_000..30_000;
/// Such a check takes the answer of another session's, if it is no older than this.
const ADDRESS_CHECK_SHARED_FOR: Duration = Duration::from_secs(10);

/// It is closed when it is dropped, since its session state is of use to nobody else.
pub(crate) struct DedicatedSession(PgConnection);

impl Dedicated<Postgres> {
    pub(crate) fn for_session(pool: &PgPool, job: &str, needs: Needs) -> Result<Self, Error> {
        refuse_transaction_mode(pool.backend().options().pooler)?;
        Self::new(pool, job, needs)
    }

    /// Gets a connection, and has `prepare` set it up. If it is lost meanwhile, this starts again,
    /// until `limit` is up. The caller must stop when the pool closes.
    pub(crate) async fn hold<T, F>(
        &self,
        mut limit: Duration,
        prepare: impl Fn(DedicatedSession) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let deadline = Instant::now() + limit;
        let mut failures = 0;
        loop {
            let held = DedicatedSession(self.get(limit).await?);
            let prepared = async {
                refuse_transaction_mode(Some(held.session().server().pooler))?;
                held.ask(UNDO_READ_ONLY_HOOK).await?;
                prepare(held).await
            };
            let error = match prepared.await {
                Err(error) if error.kind() == ErrorKind::Unreachable => error,
                other => return other,
            };
            let retry_at = Instant::now() + backoff::delay(self.config(), failures);
            if retry_at >= deadline {
                return Err(error);
            }
            sleep_until(retry_at).await;
            (limit, failures) = (deadline - retry_at, failures + 1);
        }
    }
}

/// Repeats `restore` for as long as it takes. The caller must stop when the pool closes.
pub(crate) async fn until_restored<T, F>(config: &PoolConfig, restore: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, Error>>,
{
    let (pool, mut failures) = (&config.name, 0);
    loop {
        match restore().await {
            Ok(restored) => return restored,
            Err(error) if failures == 0 => {
                warn!(pool, %error, "cannot restore a session; still trying")
            }
            Err(error) => debug!(pool, %error, "cannot restore a session; still trying"),
        }
        sleep(backoff::delay(config, failures)).await;
        failures += 1;
    }
}

impl DedicatedSession {
    pub(crate) fn session(&self) -> &Session {
        &self.0.pg().session
    }

    /// Runs `sql`, which is empty or ends in a semicolon, and returns its first row. The same
    /// request checks the server's role.
    ///
    /// An error is `Unreachable` if the connection is now marked for close, and else the server's refusal.
    pub(crate) async fn ask(&self, sql: &str) -> Result<TextRow, Error> {
        let (PgObserver { session, watchdog }, link) = (self.0.pg(), self.0.link());
        let sql = if sql.is_empty() { FILLER } else { sql };
        let sql = format!("{TO_THE_PRIMARY} {sql} {READ_ONLY}");
        let messages = tokio::select! {
            biased;
            reply = self.0.simple_query(&sql) => reply,
            () = self.falls_silent() => {
                link.report(Action::Reset, reason::SILENT);
                return Err(Error::new(ErrorKind::Unreachable, "the server does not answer"));
            }
        };
        let mut rows = TextRow::all_of(messages.map_err(|error| {
            match link.close_reason() {
                Some(_) => Error::caused(ErrorKind::Unreachable, "the connection was lost", error),
                None => Error::caused(ErrorKind::Statement, "statement failed", error)
                    .with_outcome(Outcome::NotApplied),
            }
        })?);
        let read_only = session.server().read_only && watchdog.dialer.may_be_read_only();
        if rows.pop().and_then(|row| row.flag(0)) != Some(read_only) {
            link.report(Action::Reset, reason::ROLE_CHANGE);
            let message = "the server has changed its role";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        Ok(rows.into_iter().next().unwrap_or_default())
    }

    /// Resolves, with the reason, when the connection is marked for close. It marks it if the pool has moved
    /// to another server, after a reset or because the address now leads there.
    pub(crate) async fn until_outdated(&self, dedicated: &Dedicated<Postgres>) -> &'static str {
        let link = self.0.link();
        let mut generation = link.generation;
        loop {
            let look_after_reset = async {
                generation = dedicated.generation_after(generation).await;
                let reset = dedicated.last_reset().unwrap_or_else(Instant::now);
                if self.is_left_behind(reset).await {
                    link.mark_for_close("reset");
                }
            };
            tokio::select! {
                biased;
                reason = link.until_marked_for_close() => return reason,
                () = look_after_reset => {}
                () = self.until_address_moves() => link.mark_for_close("address_moved"),
            }
        }
    }

    /// Whether a new connection goes to another server. This one is kept until that is known: a
    /// server that is full or overloaded is no reason to give up a working session.
    async fn is_left_behind(&self, mut since: Instant) -> bool {
        loop {
            if let Some((_, server)) = self.look(since).await {
                return server.differs_from(self.session().server());
            }
            since = Instant::now();
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Resolves when this connection's host leads to another server. No fault shows that, if the
    /// old server stays writable and the new one is not its standby.
    async fn until_address_moves(&self) {
        let own = self.session();
        loop {
            sleep(Duration::from_millis(fastrand::u64(ADDRESS_CHECK_MILLIS))).await;
            if let Some((host, server)) = self.look(Instant::now() - ADDRESS_CHECK_SHARED_FOR).await
                && host == own.host()
                && server.differs_from(own.server())
            {
                return;
            }
        }
    }

    async fn look(&self, since: Instant) -> Option<(usize, Identity)> {
        self.0.pg().watchdog.dialer.look(self.0.link(), since).await
    }

    /// A reply can be far behind in a flood of notifications, so any byte is a sign of life.
    /// Counting seconds one by one keeps a stall of this process from counting as many.
    async fn falls_silent(&self) {
        let (mut reads, mut silent_seconds) = (self.session().pulse().reads, 0);
        while silent_seconds < SILENT_SECONDS {
            sleep(Duration::from_secs(1)).await;
            let before = std::mem::replace(&mut reads, self.session().pulse().reads);
            silent_seconds += 1;
            if reads != before {
                silent_seconds = 0;
            }
        }
    }
}

impl Drop for DedicatedSession {
    fn drop(&mut self) {
        let session = self.session();
        session.link().mark_for_close("discarded");
        session.catch_up();
        // Otherwise the slot stays taken until the reply comes, which on a silent link is never.
        if session.is_working() {
            session.abort("its holder has gone");
        }
    }
}

fn refuse_transaction_mode(pooler: Option<Pooler>) -> Result<(), Error> {
    if pooler != Some(Pooler::Transaction) {
        return Ok(());
    }
    Err(Error::config(
        "LISTEN and advisory locks need a session, which a pooler in transaction mode does not \
         keep: use a direct pool, or declare Pooler::Session if each connection keeps its backend",
    ))
}
