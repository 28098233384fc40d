//! The terms of a call, and how they open and end its transaction.

use futures_util::future::OptionFuture;
use tokio_postgres::{Client, IsolationLevel};

use super::failure::Setback;
use super::pipeline::queue;
use super::reads::LsnCheck;
use super::settings::LocalSettings;
use crate::pool::{Call, Idempotent, Limits, Trace};
use crate::postgres::backend::{PgPool, Postgres};
use crate::postgres::connection::Session;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallOptions {
    pub limits: Limits,
    pub isolation_level: Option<IsolationLevel>,
    pub read_only: bool,
    pub exactly_once: bool,
    /// As `PgPool::transaction` promises: the closure may commit by itself, and a read-only
    /// transaction commits too.
    pub lenient: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Terms<'a> {
    pub pool: &'a PgPool,
    pub options: CallOptions,
    pub settings: &'a LocalSettings,
    pub screen: Option<&'a LsnCheck>,
    /// For attempts that find their own connection. The retry loop notes the others.
    pub trace: &'a Trace,
}

/// How a transaction ends when its work has succeeded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Commit,
    /// For a read. `COMMIT` would keep a session setting or a `NOTIFY` that it made.
    Rollback,
    /// What a SERIALIZABLE transaction has read holds only once it commits, so its work is undone
    /// through a savepoint.
    UndoAndCommit,
}

impl<'a> Terms<'a> {
    pub fn of(pool: &'a PgPool) -> Self {
        Self {
            pool,
            options: CallOptions::default(),
            settings: LocalSettings::none(),
            screen: None,
            trace: Trace::OFF,
        }
    }

    pub fn of_idempotent(pool: Idempotent<'a, Postgres>) -> Self {
        let mut terms = Self::of(pool.0);
        terms.options.limits = Limits::idempotent();
        terms
    }

    #[track_caller]
    pub fn call(&self, method: &'static str, sql: Option<&'a str>) -> Call<'a> {
        let call = Call::new(method, self.options.limits).on(self.pool.backend(), sql);
        call.unless(self.settings.mistake())
    }

    /// Whether even a single statement needs a transaction around it.
    pub fn need_transaction(&self) -> bool {
        let options = &self.options;
        options.read_only
            || options.exactly_once
            || options.isolation_level.is_some()
            || !self.settings.is_empty()
    }

    pub fn need_mark(&self) -> bool {
        self.options.exactly_once && !self.options.read_only
    }

    pub fn ending(&self) -> Ending {
        match self.options.isolation_level {
            _ if !self.options.read_only || self.options.lenient => Ending::Commit,
            Some(IsolationLevel::Serializable) => Ending::UndoAndCommit,
            _ => Ending::Rollback,
        }
    }

    pub fn begin_sql(&self) -> String {
        let level = match self.options.isolation_level {
            None => "",
            Some(IsolationLevel::ReadUncommitted) => " ISOLATION LEVEL READ UNCOMMITTED",
            Some(IsolationLevel::ReadCommitted) => " ISOLATION LEVEL READ COMMITTED",
            Some(IsolationLevel::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
            Some(_) => " ISOLATION LEVEL SERIALIZABLE",
        };
        let access = match self.options.read_only {
            true => " READ ONLY",
            false => "",
        };
        format!("BEGIN{level}{access}")
    }

    /// Queues at once what must come straight after `BEGIN`.
    pub fn screen(
        self,
        client: &Client,
        session: &Session,
    ) -> impl Future<Output = Result<(), Setback>> {
        let check = (self.screen).map(|screen| Box::pin(screen.check(client, session)));
        async { OptionFuture::from(check).await.unwrap_or(Ok(())) }
    }

    pub fn screens_first(&self, session: &Session) -> bool {
        self.screen.is_some_and(|screen| screen.goes_first(session))
    }

    /// Queues at once what comes between that and the work.
    pub fn furnish(self, client: &Client) -> impl Future<Output = Result<(), Setback>> {
        let settings = self.settings.send(client);
        let savepoint = self
            .ending()
            .queue_if_undoing(client, "SAVEPOINT mendpool_read");
        async {
            settings.await?;
            let made = savepoint.await;
            made.map_err(|error| Setback::new("cannot make a savepoint", error))
        }
    }
}

impl Ending {
    /// Queues at once what comes between the work and the last request.
    pub fn undo(self, client: &Client) -> impl Future<Output = Result<(), tokio_postgres::Error>> {
        self.queue_if_undoing(client, "ROLLBACK TO mendpool_read")
    }

    fn queue_if_undoing(
        self,
        client: &Client,
        sql: &'static str,
    ) -> impl Future<Output = Result<(), tokio_postgres::Error>> {
        let reply = (self == Self::UndoAndCommit).then(|| queue(client.batch_execute(sql)));
        async { OptionFuture::from(reply).await.unwrap_or(Ok(())) }
    }
}
