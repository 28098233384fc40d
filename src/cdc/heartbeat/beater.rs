//! The heartbeat's loop.

use std::mem::{replace, take};

use metrics::Label;
use tokio::time::sleep;

use super::meter::Meter;
use super::{HeartbeatBackend, HeartbeatConfig, HeartbeatFault, HeartbeatTable};
use crate::cdc::round::Round;
use crate::cdc::series::pool_labels;
use crate::error::Error;
use crate::pool::Dedicated;
use crate::shield::{debug, info, warn};

/// Publications seldom change, and listing their tables is not cheap.
const BEATS_PER_PUBLICATION_CHECK: u64 = 20;

pub(super) struct Beater<B: HeartbeatBackend> {
    dedicated: Dedicated<B>,
    config: HeartbeatConfig,
    table: HeartbeatTable,
    stream: String,
    meter: Meter,
    beats: u64,
    warned: Warned,
}

/// Each warning is given once, and again only after its cause has gone away.
#[derive(Default)]
struct Warned {
    denied: bool,
    failing: bool,
    unpruned: bool,
    left_out: bool,
}

impl<B: HeartbeatBackend> Beater<B> {
    pub(super) fn new(dedicated: Dedicated<B>, config: HeartbeatConfig) -> Self {
        let stream = config
            .stream
            .as_ref()
            .unwrap_or(&dedicated.config().name)
            .clone();
        let mut labels = pool_labels(&dedicated);
        labels.push(Label::new("stream", stream.clone()));
        Self {
            table: HeartbeatTable {
                schema: config.schema.clone(),
                name: config.table.clone(),
            },
            meter: Meter::new(labels),
            beats: 0,
            warned: Warned::default(),
            dedicated,
            config,
            stream,
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            // Not an interval: missed beats are not worth catching up on.
            let next = sleep(self.config.interval);
            match self.beat().await {
                Ok(mut round) => {
                    self.succeeded();
                    self.prune(&mut round).await;
                    self.check_publications(&mut round).await;
                }
                Err(error) => self.failed(&error),
            }
            next.await;
        }
    }

    async fn beat(&self) -> Result<Round<B>, Error> {
        let (table, stream) = (&self.table, &self.stream);
        let is_missing = |error: &Error| self.fault(error) == Some(HeartbeatFault::MissingTable);
        let mut round = Round::begin(&self.dedicated, self.config.timeout).await?;
        // Writing comes first, because a role may be refused even `CREATE TABLE IF NOT EXISTS`.
        match round
            .ask(|c| self.dedicated.backend().beat(c, table, stream))
            .await
        {
            Err(error) if is_missing(&error) => {}
            written => return written.map(|()| round),
        }
        // This fails if another instance creates it at the same time, so the beat is tried anyway.
        let created = round
            .ask(|c| self.dedicated.backend().create_table(c, table))
            .await;
        match round
            .ask(|c| self.dedicated.backend().beat(c, table, stream))
            .await
        {
            Err(error) if is_missing(&error) => created.and(Err(error)),
            written => written.map(|()| round),
        }
    }

    fn succeeded(&mut self) {
        if take(&mut self.warned.denied) | take(&mut self.warned.failing) {
            info!(
                pool = self.dedicated.config().name,
                "the heartbeat is writing again"
            );
        }
        self.beats += 1;
        self.meter.success();
    }

    fn failed(&mut self, error: &Error) {
        let (pool, table) = (&self.dedicated.config().name, self.table_for_logs());
        let denied = self.fault(error) == Some(HeartbeatFault::Denied);
        if denied && !replace(&mut self.warned.denied, true) {
            warn!(
                pool, table, %error,
                "the heartbeat was denied permission: grant this role CREATE and INSERT, \
                 pre-create the table and grant INSERT on it, or turn off the heartbeat"
            );
        } else if !denied && !replace(&mut self.warned.failing, true) {
            warn!(pool, table, %error, "a heartbeat failed; trying again at each interval");
        } else {
            debug!(pool, table, %error, "the heartbeat still fails");
        }
        self.meter.failure();
    }

    async fn prune(&mut self, round: &mut Round<B>) {
        let age = self.config.prune_after;
        if age.is_zero() || round.is_over() {
            return;
        }
        let pruned = round
            .ask(|c| self.dedicated.backend().prune(c, &self.table, age))
            .await;
        if let (false, Err(error)) = (replace(&mut self.warned.unpruned, pruned.is_err()), pruned) {
            let (pool, table) = (&self.dedicated.config().name, self.table_for_logs());
            let remedy = (self.fault(&error) == Some(HeartbeatFault::Denied))
                .then_some("grant SELECT and DELETE, or set prune_after to zero");
            warn!(pool, table, %error, remedy, "cannot prune old heartbeats; still writing");
        }
    }

    async fn check_publications(&mut self, round: &mut Round<B>) {
        if self.beats % BEATS_PER_PUBLICATION_CHECK != 1 || round.is_over() {
            return;
        }
        let (pool, table) = (&self.dedicated.config().name, self.table_for_logs());
        match round
            .ask(|c| self.dedicated.backend().is_left_out(c, &self.table))
            .await
        {
            Ok(left_out) => {
                if !replace(&mut self.warned.left_out, left_out) && left_out {
                    warn!(
                        pool,
                        table,
                        "no publication covers the heartbeat's inserts, so consumers do not see \
                         them: add the table to their publication"
                    );
                }
            }
            Err(error) => debug!(pool, %error, "cannot read the publications"),
        }
    }

    fn table_for_logs(&self) -> String {
        self.table.quoted(str::to_owned)
    }

    fn fault(&self, error: &Error) -> Option<HeartbeatFault> {
        self.dedicated
            .backend()
            .fault(error.get_ref()?.downcast_ref()?)
    }
}
