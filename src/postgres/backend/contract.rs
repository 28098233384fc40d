//! PostgreSQL's side of the engine's contract.

use std::sync::Arc;

use deadpool_postgres::Client;
use tokio::time::timeout_at;

use crate::backend::{Backend, ConnectError, DialFailure};
use crate::pool::Dial;
use crate::postgres::backend::{PgObserver, Postgres};
use crate::postgres::connect::dial_failure;
use crate::postgres::connection::EventSink;
use crate::postgres::error::decide_alone;
use crate::postgres::hosts::Connected;
use crate::postgres::watchdog::Watchdog;
use crate::verdict::Verdict;

impl Backend for Postgres {
    type Connection = Client;
    type Error = tokio_postgres::Error;
    const IS_PROBED_BY_OBSERVER: bool = true;

    /// Opens a connection: for the pool that asks, or else with the default timeouts.
    async fn connect(&self) -> Result<Client, ConnectError> {
        let (client, observer) = self.open().await?;
        Dial::current().observe_with(Arc::new(observer));
        Ok(client)
    }

    /// Also rolls back an open transaction, and cleans the session.
    async fn exercise(&self, client: &mut Client) -> Result<(), Self::Error> {
        let watchdog = self.watchdog().clone();
        match watchdog.session_of(client) {
            Some(session) => PgObserver { session, watchdog }.exercise(client).await,
            None => client.check_connection().await,
        }
    }

    /// An error proves nothing about the requests before it, so nothing counts as not run. Given
    /// this verdict, [`Pool::run`](crate::Pool::run) goes by all that it has seen on the wire. There
    /// is never an action, because the pool has already taken that.
    fn classify(&self, error: &Self::Error) -> Verdict {
        decide_alone(error, None).verdict.unless_observed()
    }

    fn queue_probe(client: &Client) -> bool {
        super::observer::queue_probe(client)
    }

    fn forget_types(client: &Client) {
        client.clear_type_cache();
    }

    fn endpoint(&self) -> String {
        self.hosts()
    }
}

impl Postgres {
    pub(crate) async fn open(&self) -> Result<(Client, PgObserver), ConnectError> {
        let (dial, watchdog) = (Dial::current(), self.watchdog().clone());
        let Connected { client, session } = Dial::hidden_from(set_up(&watchdog, &dial)).await?;
        session.lend(None);
        Ok((client, PgObserver { session, watchdog }))
    }
}

async fn set_up(watchdog: &Arc<Watchdog>, dial: &Dial) -> Result<Connected, ConnectError> {
    let Connected {
        mut client,
        session,
    } = watchdog
        .dialer
        .find_server(&dial.link, dial.deadline)
        .await?;
    watchdog.watch(&session);
    let event_sink = Arc::downgrade(&(watchdog.clone() as Arc<dyn EventSink>));
    let set_up = timeout_at(dial.deadline, session.set_up(event_sink, &mut client)).await;
    set_up
        .unwrap_or_else(|_| Err("it timed out".into()))
        .map_err(|error| {
            let reason = error
                .downcast_ref()
                .map_or(DialFailure::Unreachable, dial_failure);
            ConnectError::new(reason, error).context("the on-connect hook failed")
        })?;
    if let Some(reason) = session.link().close_reason() {
        let message = format!("the connection was lost as it opened ({reason})");
        return Err(ConnectError::new(DialFailure::Unreachable, message));
    }
    Ok(Connected { client, session })
}
