//! The listener's task: it keeps one session listening on the channels.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::inbox::Inbox;
use crate::error::{Error, ErrorKind};
use crate::pool::Dedicated;
use crate::postgres::backend::{DedicatedSession, PROBE_INTERVAL, Postgres, until_restored};
use crate::shield::{info, warn};

/// Quoted names.
pub(super) type Channels = BTreeSet<String>;

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Listen,
    Unlisten,
}

pub(super) struct Change {
    pub(super) verb: Verb,
    pub(super) channels: Channels,
    pub(super) done: oneshot::Sender<Result<(), Error>>,
}

pub(super) struct Subscriber {
    pub(super) inbox: Arc<Inbox>,
    /// Only those that the server has accepted, so that one bad name cannot stop the others.
    pub(super) channels: Channels,
    pub(super) changes: mpsc::Receiver<Change>,
}

impl Subscriber {
    pub(super) async fn run(mut self, dedicated: Dedicated<Postgres>, mut held: DedicatedSession) {
        let pool = &dedicated.config().name;
        loop {
            let reason = tokio::select! {
                biased;
                reason = held.until_outdated(&dedicated) => reason,
                never = self.serve(&held) => match never {},
            };
            drop(held);
            warn!(
                pool,
                reason, "a listener lost its connection; a gap will follow"
            );
            let (config, subscribe) = (dedicated.config(), |held| subscribe(held, &self.channels));
            held =
                until_restored(config, || dedicated.hold(config.acquire_timeout, subscribe)).await;
            self.inbox.attach_after_gap(held.session());
            info!(pool, "listening again");
        }
    }

    async fn serve(&mut self, held: &DedicatedSession) -> Infallible {
        loop {
            tokio::select! {
                Some(change) = self.changes.recv() => self.make(change, held).await,
                // A failure that matters closes the connection.
                () = sleep(PROBE_INTERVAL) => drop(held.ask("").await),
            }
        }
    }

    async fn make(&mut self, change: Change, held: &DedicatedSession) {
        if change.done.is_closed() {
            return;
        }
        let made = held.ask(&change.verb.sql(&change.channels)).await;
        match (&made, change.verb) {
            (Ok(_), Verb::Listen) => self.channels.extend(change.channels),
            (Ok(_), Verb::Unlisten) => self.channels.retain(|name| !change.channels.contains(name)),
            (Err(error), _) if error.kind() == ErrorKind::Unreachable => return,
            (Err(_), _) => {}
        }
        let _ = change.done.send(made.map(drop));
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.inbox.end();
    }
}

impl Verb {
    /// One request is one transaction, so it takes effect for all of the channels or none.
    fn sql(self, channels: &Channels) -> String {
        let verb = match self {
            Self::Listen => "LISTEN",
            Self::Unlisten => "UNLISTEN",
        };
        let statements = channels.iter().map(|name| format!("{verb} {name};"));
        statements.collect()
    }
}

pub(super) async fn subscribe(
    held: DedicatedSession,
    channels: &Channels,
) -> Result<DedicatedSession, Error> {
    held.ask(&Verb::Listen.sql(channels)).await?;
    Ok(held)
}
