//! The heartbeat's settings and their limits.

use std::time::Duration;

use super::HeartbeatBackend;
#[cfg(feature = "serde")]
use crate::config::{duration_text, scalar};
use crate::config::{setters, validate_duration};
use crate::error::Error;

const MAX_STREAM_BYTES: usize = 255;

/// The settings of a [`Heartbeat`](super::Heartbeat). They are checked when it starts.
///
/// With the `serde` feature it loads like [`PoolConfig`](crate::PoolConfig).
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[must_use]
pub struct HeartbeatConfig {
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    enabled: bool,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(super) interval: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(super) timeout: Duration,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::optional_name"))]
    pub(super) schema: Option<String>,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::name"))]
    pub(super) table: String,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::optional_name"))]
    pub(super) stream: Option<String>,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(super) prune_after: Duration,
}

impl Default for HeartbeatConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            interval: Duration::from_secs(30),
            timeout: Duration::from_secs(10),
            schema: None,
            table: "mendpool_heartbeat".to_owned(),
            stream: None,
            prune_after: Duration::from_secs(60 * 60),
        }
    }
}

impl HeartbeatConfig {
    setters! {
        /// Whether there is a heartbeat at all. Default: on.
        enabled: bool,
        /// The time from one beat to the next. Zero turns the heartbeat off. Default: 30 s.
        interval: Duration,
        /// The deadline of one round: connecting, writing and pruning. Default: 10 s.
        timeout: Duration,
        /// The table's name, taken literally: case counts, and a dot is part of the name.
        /// On PostgreSQL it has up to 63 bytes. Default: `mendpool_heartbeat`.
        table: impl Into<String>,
        /// The age at which the table's rows are deleted, whichever stream wrote them. Zero keeps
        /// them all. Default: 1 h.
        prune_after: Duration,
    }

    /// The table's schema, which must exist. Default: the connection's own.
    pub fn schema(mut self, schema: impl Into<String>) -> Self {
        self.schema = Some(schema.into());
        self
    }

    /// The text in each row, and the `stream` label; up to 255 bytes. Default: the pool's name.
    pub fn stream(mut self, stream: impl Into<String>) -> Self {
        self.stream = Some(stream.into());
        self
    }

    pub(super) fn is_off(&self) -> bool {
        !self.enabled || self.interval.is_zero()
    }

    pub(super) fn validate<B: HeartbeatBackend>(&self) -> Result<(), Error> {
        validate_duration("the heartbeat's interval", self.interval)?;
        validate_duration("the heartbeat's timeout", self.timeout)?;
        if !self.prune_after.is_zero() {
            validate_duration("the heartbeat's prune_after", self.prune_after)?;
        }
        validate_text("table", Some(&self.table), B::MAX_NAME_BYTES)?;
        validate_text("schema", self.schema.as_deref(), B::MAX_NAME_BYTES)?;
        validate_text("stream", self.stream.as_deref(), MAX_STREAM_BYTES)
    }
}

fn validate_text(setting: &str, text: Option<&str>, limit: usize) -> Result<(), Error> {
    if text.is_some_and(|text| {
        text.trim().is_empty() || text.len() > limit || text.contains(char::is_control)
    }) {
        return Err(Error::config(format_args!(
            "the heartbeat's {setting} must be 1 to {limit} bytes of printable text"
        )));
    }
    Ok(())
}
