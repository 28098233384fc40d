//! The slot watch's settings and their limits.

use std::time::Duration;

#[cfg(feature = "serde")]
use crate::config::{duration_text, list, scalar};
use crate::config::{setters, validate_duration};
use crate::error::Error;

const MAX_SLOTS: usize = 1_000;
const MAX_NAME_BYTES: usize = 63;

/// The settings of a [`SlotWatch`](super::SlotWatch). They are checked when it starts.
///
/// With the `serde` feature it loads like [`PoolConfig`](crate::PoolConfig).
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[must_use]
pub struct SlotWatchConfig {
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    enabled: bool,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(super) interval: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(super) timeout: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(super) warn_inactive_after: Duration,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "list::names"))]
    pub(super) slots: Vec<String>,
}

impl Default for SlotWatchConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            interval: Duration::from_secs(30),
            timeout: Duration::from_secs(10),
            warn_inactive_after: Duration::from_secs(30 * 60),
            slots: Vec::new(),
        }
    }
}

impl SlotWatchConfig {
    setters! {
        /// Whether there is a watch at all. Default: on.
        enabled: bool,
        /// The time from one reading to the next. Zero turns the watch off. Default: 30 s.
        interval: Duration,
        /// The deadline of one reading, with connecting. Default: 10 s.
        timeout: Duration,
        /// How long a slot may be without a consumer. Before PostgreSQL 17 that counts from when the
        /// watch first saw it inactive. Default: 30 min.
        warn_inactive_after: Duration,
    }

    /// Watches only these slots, up to 1,000, and reports them as gone even if it never saw them.
    ///
    /// By default it watches all but temporary and table-synchronisation slots. It then misses one
    /// that vanished before it started, and one that you drop counts as gone until the app
    /// restarts.
    pub fn slots(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        // One past the limit, so that an endless iterator is refused instead of collected.
        let names = names.into_iter().take(MAX_SLOTS + 1);
        self.slots = names.map(Into::into).collect();
        self
    }

    pub(super) fn is_off(&self) -> bool {
        !self.enabled || self.interval.is_zero()
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        validate_duration("the slot watch's interval", self.interval)?;
        validate_duration("the slot watch's timeout", self.timeout)?;
        validate_duration("warn_inactive_after", self.warn_inactive_after)?;
        if self.slots.len() > MAX_SLOTS {
            return Err(Error::config(format_args!(
                "slots must list at most {MAX_SLOTS} names"
            )));
        }
        match self.slots.iter().find(|name| !is_slot_name(name)) {
            Some(name) => Err(Error::config(format_args!(
                "a slot's name is 1 to {MAX_NAME_BYTES} lower-case letters, digits and \
                 underscores, not {:?}",
                format!("{name:.80}")
            ))),
            None => Ok(()),
        }
    }
}

fn is_slot_name(name: &str) -> bool {
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(allowed)
}
