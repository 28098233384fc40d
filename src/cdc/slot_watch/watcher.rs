//! The slot watch's loop.

use std::collections::BTreeMap;
use std::mem::{replace, take};

use tokio::time::{Instant, sleep};

use super::SlotWatchConfig;
use super::gauges::Gauges;
use super::health::{Health, Level};
use super::reading::{Reading, read};
use crate::cdc::series::pool_labels;
use crate::error::Error;
use crate::pool::Dedicated;
use crate::postgres::Postgres;
use crate::shield::{debug, info, warn};

pub(super) struct Watcher {
    dedicated: Dedicated<Postgres>,
    config: SlotWatchConfig,
    gauges: Gauges,
    /// Every slot that was named or seen.
    slots: BTreeMap<String, Slot>,
    failing: bool,
}

#[derive(Default)]
struct Slot {
    health: Health,
    /// By our own clock, for servers that do not say.
    inactive_since: Option<Instant>,
}

impl Watcher {
    pub(super) fn new(dedicated: Dedicated<Postgres>, config: SlotWatchConfig) -> Self {
        let named = config.slots.iter();
        Self {
            slots: named.map(|name| (name.clone(), Slot::default())).collect(),
            gauges: Gauges(pool_labels(&dedicated)),
            failing: false,
            dedicated,
            config,
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let next = sleep(self.config.interval);
            match read(&self.dedicated, self.config.timeout).await {
                Ok(readings) => self.judge(readings),
                Err(error) => self.failed(&error),
            }
            next.await;
        }
    }

    fn judge(&mut self, mut readings: BTreeMap<String, Reading>) {
        let (pool, now) = (&self.dedicated.config().name, Instant::now());
        if take(&mut self.failing) {
            info!(pool, "reading the replication slots again");
        }
        if self.config.slots.is_empty() {
            for (name, _) in readings.iter().filter(|(_, reading)| !reading.transient) {
                self.slots.entry(name.clone()).or_default();
            }
        }
        for (name, slot) in &mut self.slots {
            let mut reading = readings.remove(name);
            match &mut reading {
                Some(reading) if !reading.active => {
                    let since = *slot.inactive_since.get_or_insert(now);
                    reading.inactive_for = reading.inactive_for.max(now - since);
                }
                _ => slot.inactive_since = None,
            }
            let before = slot.health;
            slot.health = before.next(reading.as_ref(), self.config.warn_inactive_after);
            let retained_bytes = reading
                .filter(|_| slot.health.level < Level::Lost)
                .map(|reading| reading.retained_bytes as u64);
            for warning in slot.health.warnings(before) {
                warn!(pool, slot = name, retained_bytes, "{warning}");
            }
            if slot.health.is_good() && !before.is_good() {
                info!(pool, slot = name, "a replication slot is healthy again");
            }
            self.gauges.slot(name, reading.as_ref(), slot.health);
        }
        self.gauges.up(true);
    }

    fn failed(&mut self, error: &Error) {
        let pool = &self.dedicated.config().name;
        if replace(&mut self.failing, true) {
            debug!(pool, %error, "still cannot read the replication slots");
        } else {
            warn!(pool, %error, "cannot read the replication slots");
        }
        self.publish_unread();
    }

    fn publish_unread(&self) {
        for (name, slot) in &self.slots {
            self.gauges.slot(name, None, slot.health);
        }
        self.gauges.up(false);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.publish_unread();
    }
}
