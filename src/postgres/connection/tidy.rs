//! Setting a connection up, and bringing a returned one back to that state.

use std::panic::AssertUnwindSafe;
use std::sync::Weak;

use deadpool_postgres::Client;
use futures_util::FutureExt;

use super::cleaning::{Cleaning, Uncleanable};
use super::lent::Connection;
use super::phase::{Phase, Step};
use super::state::State;
use super::{EventSink, Session};
use crate::error::{BoxError, describe};
use crate::pool::patiently;
use crate::postgres::protocol::{Pooler, Recording, WireError, query};
use crate::postgres::queries::{
    BEGIN_READ_COMMITTED, READ_ONLY, ROLE, SETTINGS, TEMPORARY_TABLES, USER,
};
use crate::shield::warn;
use crate::verdict::{Action, reason};

impl Session {
    /// Makes a logged-in connection one for borrowers. The caller sets the deadline.
    pub async fn set_up(
        &self,
        event_sink: Weak<dyn EventSink>,
        client: &mut Client,
    ) -> Result<(), BoxError> {
        let _ = self.event_sink.set(event_sink);
        let cleaning = Cleaning::new(self.options.clean_on_return, self.server().shares_backend());
        // A pooler makes the login's settings with `SET`, so `RESET ALL` would undo them.
        let is_set_by_pooler =
            self.options.clean_on_return && self.server().pooler == Pooler::Session;
        self.update(|state| {
            match cleaning {
                Cleaning::Off => {}
                // Until a pool adopts the connection: a backend that wraps ours may set things too.
                Cleaning::Reset(_) => state.machine.recording = Some(Box::default()),
                Cleaning::Restore => state.machine.refuse_session_state(),
            }
            state.machine.ask_if_pgpool();
            state.cleaning = cleaning;
            state.advance(Step::SetUpBegins);
        });
        self.waker().wake_by_ref();
        if is_set_by_pooler {
            self.record_settings(client).await?;
        }
        self.run_hook(client).await?;
        if self.with_recording(|recording| recording.has_left_out()) == Some(true) {
            self.record_settings(client).await?;
        }
        self.update(|state| {
            state.cleaning.keep_recorded(&mut state.machine);
            state.advance(Step::SetUpSucceeds);
        });
        // Only at the login can a read-only session be put down to the hook. After a cleaning it
        // may be the server's doing.
        if self.options.on_connect.is_some() {
            let read_only = self.ask_row(READ_ONLY).await?.flag(0);
            self.update(|state| state.read_only_by_hook = read_only == Some(true));
        }
        if self.is_role_in_doubt() {
            self.ask_role().await?;
        }
        // The pool's own questions are no part of the set-up.
        self.with_recording(Recording::take);
        Ok(())
    }

    pub fn is_tidy(&self) -> bool {
        self.state.lock().is_tidy()
    }

    pub fn is_in_transaction(&self) -> bool {
        self.state.lock().machine.is_in_transaction()
    }

    /// Leaves a connection that is at rest either tidy or marked for close.
    pub async fn tidy(&self, connection: &mut impl Connection) {
        if self.is_in_transaction() {
            self.step("rollback_failed", self.run_own(&query("ROLLBACK")))
                .await;
        }
        if self.state.lock().phase() == Phase::Used {
            self.step("cleaning_failed", self.clean()).await;
        }
        if self.is_role_in_doubt() {
            self.step("probe_failed", self.ask_role()).await;
        }
        if self.update(|state| std::mem::take(&mut state.caches_are_stale)) {
            connection.clear_caches();
            self.state.lock().machine.forget_types();
        }
    }

    pub fn is_role_in_doubt(&self) -> bool {
        self.state.lock().is_role_in_doubt()
    }

    /// Ends the doubt with an answer that came some other way.
    pub fn resolve_role(&self, changed: bool) {
        self.update(|state| state.resolve_role(changed));
    }

    async fn step(&self, failure: &'static str, step: impl Future<Output = Result<(), BoxError>>) {
        if self.link.close_reason().is_some() {
            return;
        }
        match patiently(self.config().check_timeout, step).await {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                let (pool, error) = (&self.config().name, describe(&*error));
                if self.link.close_reason().is_none() {
                    warn!(pool, reason = failure, error, "cannot tidy a connection");
                }
                self.link.mark_for_close(failure);
            }
            None => self.link.report(Action::Close, failure),
        }
    }

    /// Runs the pool's own requests, of which the driver sees nothing. The caller sets the deadline.
    async fn run_own(&self, requests: &[u8]) -> Result<(), BoxError> {
        self.wait_until(|state| state.machine.is_free()).await;
        self.update(|state| state.machine.send_own(requests));
        self.wait_until(State::is_at_rest).await;
        let state = self.state.lock();
        match (&state.end, state.machine.report().error) {
            (Some(end), _) => Err(end.cause.clone().into()),
            (_, Some(WireError::Error { error, .. })) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn clean(&self) -> Result<(), BoxError> {
        let requests = self.update(|state| {
            state.advance(Step::SetUpBegins);
            state.cleaning.requests(&state.machine)
        });
        match requests {
            Ok(requests) => self.run_own(&requests).await?,
            Err(Uncleanable::SqlPrepare) => self.link.mark_for_close("sql_prepare"),
            Err(Uncleanable::NoReplay(cause)) => {
                return Err(format!("the on-connect hook cannot be replayed: {cause}").into());
            }
        }
        self.update(|state| state.advance(Step::SetUpSucceeds));
        Ok(())
    }

    /// Makes the present settings again, so that the recording has them.
    async fn record_settings(&self, client: &Client) -> Result<(), BoxError> {
        self.update(|state| state.cleaning.keep_recorded(&mut state.machine));
        let questions = [SETTINGS, USER, TEMPORARY_TABLES];
        let [settings, user, tables] = self.ask_together(questions).await?;
        self.with_recording(|recording| {
            let _questions = recording.take();
            recording.expect_temporary_tables(tables.parse(0).unwrap_or(0));
        });
        let settings = settings.text(0).unwrap_or_default();
        let user = user.text(0).ok_or("the server does not name its role")?;
        let sql = match self.server().read_only {
            true => format!("{BEGIN_READ_COMMITTED}; {settings}; {user}; END"),
            false => format!("{settings}; {user}"),
        };
        Ok(client.batch_execute(&sql).await?)
    }

    fn with_recording<R>(&self, change: impl FnOnce(&mut Recording) -> R) -> Option<R> {
        self.state
            .lock()
            .machine
            .recording
            .as_deref_mut()
            .map(change)
    }

    async fn run_hook(&self, client: &mut Client) -> Result<(), BoxError> {
        let Some(hook) = &self.options.on_connect else {
            return Ok(());
        };
        let hooked = AssertUnwindSafe(async { hook(client).await }).catch_unwind();
        hooked.await.map_err(|_| "it panicked")??;
        self.wait_until(State::is_at_rest).await;
        match self.is_in_transaction() {
            true => Err("it left a transaction open".into()),
            false => Ok(()),
        }
    }

    async fn ask_role(&self) -> Result<(), BoxError> {
        let row = self.ask_row(ROLE).await?;
        let (server, session) = match row.flag(0) {
            Some(server) => (Some(server), row.flag(1)),
            None => (None, self.ask_row(READ_ONLY).await?.flag(0)),
        };
        let session = session.map(|session| session && !self.state.lock().read_only_by_hook);
        match (server, session) {
            (Some(true), _) => self.link.report(Action::Reset, reason::ROLE_CHANGE),
            (Some(false), Some(true)) => self.link.mark_for_close("read_only_session"),
            (_, Some(false)) => {}
            // It may be the server's doing, so the other connections are probed.
            _ => self.link.report(Action::Close, "read_only_session"),
        }
        // Without an answer the role counts as unchanged, or a refused write would be repeated
        // until its deadline.
        self.resolve_role(session.is_some() && self.link.close_reason().is_some());
        Ok(())
    }
}
