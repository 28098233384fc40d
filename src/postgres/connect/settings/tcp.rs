//! How soon lost packets end a connection.

use std::time::Duration;

use super::Params;
use crate::Error;

// Linux refuses more, which would fail every dial.
const MAX_SECONDS: i32 = 32767;
const MAX_PROBES: i32 = 127;

/// `None` leaves the system's default, which libpq writes as 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TcpSettings {
    pub keepalive: bool,
    pub idle: Option<Duration>,
    pub interval: Option<Duration>,
    pub probes: Option<u32>,
    pub user_timeout: Option<Duration>,
}

impl TcpSettings {
    pub(super) fn read(params: &Params) -> Result<Self, Error> {
        let positive = |key, max, default| -> Result<Option<u32>, Error> {
            Ok(Some(params.number(key, max)?.unwrap_or(default)).filter(|&number| number > 0))
        };
        let seconds = |number: u32| Duration::from_secs(number.into());
        let idle = positive("keepalives_idle", MAX_SECONDS, 6)?.map(seconds);
        let interval = positive("keepalives_interval", MAX_SECONDS, 3)?.map(seconds);
        // The driver's name for libpq's `keepalives_count`.
        let retries = params.number("keepalives_retries", MAX_PROBES)?;
        let count = params.number("keepalives_count", MAX_PROBES)?;
        if retries
            .zip(count)
            .is_some_and(|(retries, count)| retries != count)
        {
            return Err(params.invalid("keepalives_retries", "contradicts `keepalives_count`"));
        }
        let probes = Some(count.or(retries).unwrap_or(3)).filter(|&probes| probes > 0);
        let user_timeout = match params.number("tcp_user_timeout", i32::MAX)? {
            Some(0) => None,
            Some(millis) => Some(Duration::from_millis(millis.into())),
            // Linux uses this timeout instead of the count of probes, so the default is the time
            // that the probes would take.
            None => (idle.zip(interval).zip(probes))
                .map(|((idle, interval), probes)| idle + interval * probes),
        };
        Ok(Self {
            keepalive: params.number("keepalives", i32::MAX)? != Some(0),
            idle,
            interval,
            probes,
            user_timeout,
        })
    }
}
