//! The pool's settings and their limits.

#[cfg(feature = "serde")]
pub(crate) mod duration_text;
#[cfg(feature = "serde")]
pub(crate) mod list;
#[cfg(feature = "serde")]
pub(crate) mod scalar;

use std::time::Duration;

use crate::error::Error;

pub(crate) const MAX_SIZE: usize = 10_000;
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);
const MIN_DURATION: Duration = Duration::from_millis(1);
const MAX_NAME_BYTES: usize = 128;
const MAX_BACKOFF_STEPS: usize = 1_000;

/// The settings of a pool. They are checked when the pool is built. Times run from 1 ms to 365
/// days, and `check_after_idle`, `close_timeout` and `writable_timeout` may also be 0.
///
/// ```
/// use std::time::Duration;
///
/// let config = mendpool::PoolConfig::default()
///     .name("orders")
///     .max_size(16)
///     .acquire_timeout(Duration::from_secs(5));
/// ```
///
/// With the `serde` feature it loads from TOML, YAML, JSON and the like. The keys are the setters'
/// names, times are written like `30m` or `250ms`, and an unknown key is an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[must_use]
pub struct PoolConfig {
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::name"))]
    pub(crate) name: String,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    pub(crate) max_size: usize,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    pub(crate) min_idle: usize,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) idle_timeout: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) max_age: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) reap_interval: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) acquire_timeout: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) connect_timeout: Duration,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    pub(crate) exercise_on_return: bool,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) check_after_idle: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) check_timeout: Duration,
    #[cfg_attr(
        feature = "serde",
        serde(with = "list::delays", skip_serializing_if = "Option::is_none")
    )]
    pub(crate) backoff: Option<Vec<Duration>>,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) close_timeout: Duration,
    #[cfg_attr(
        feature = "serde",
        serde(with = "duration_text", skip_serializing_if = "Option::is_none")
    )]
    pub(crate) warn_held_after: Option<Duration>,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) cancel_abandoned_after: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) writable_timeout: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) check_after_silence: Duration,
    #[cfg_attr(feature = "serde", serde(with = "duration_text"))]
    pub(crate) silence_timeout: Duration,
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    pub(crate) statement_cache_size: usize,
    // An earlier release refuses a key that it does not know, so these are written only when set.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    pub(crate) max_waiters: Option<usize>,
    #[cfg_attr(
        feature = "serde",
        serde(with = "duration_text", skip_serializing_if = "Option::is_none")
    )]
    pub(crate) warn_slow_after: Option<Duration>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    #[cfg_attr(feature = "serde", serde(deserialize_with = "scalar::deserialize"))]
    pub(crate) max_traced_sql: Option<usize>,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self {
            name: "default".to_owned(),
            max_size: 10,
            min_idle: 0,
            idle_timeout: Duration::from_secs(60),
            max_age: Duration::from_secs(30 * 60),
            reap_interval: Duration::from_secs(1),
            acquire_timeout: Duration::from_secs(75),
            connect_timeout: Duration::from_secs(10),
            exercise_on_return: true,
            check_after_idle: Duration::from_secs(1),
            check_timeout: Duration::from_secs(2),
            backoff: None,
            close_timeout: Duration::from_secs(10),
            warn_held_after: None,
            cancel_abandoned_after: Duration::from_millis(250),
            writable_timeout: Duration::from_secs(40),
            check_after_silence: Duration::from_secs(3),
            silence_timeout: Duration::from_secs(30),
            statement_cache_size: 512,
            max_waiters: None,
            warn_slow_after: None,
            max_traced_sql: None,
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )*};
}
pub(crate) use setters;

impl PoolConfig {
    setters! {
        /// The `pool` label of metrics and logs. Default: `default`.
        name: impl Into<String>,
        /// The most connections that the pool holds, from 1 to 10,000. Default: 10.
        max_size: usize,
        /// How many spare connections are kept open. Default: 0, so that a serverless database
        /// can pause.
        min_idle: usize,
        /// How many callers may wait, beyond the `max_size` who have a connection or a free slot.
        /// Any more get [`Busy`](crate::ErrorKind::Busy) at once. Default: no limit.
        ///
        /// With 0, a caller waits for a connection that is being opened or checked, and never for a
        /// borrower. The queue also fills in a failover, so allow for the calls that arrive during
        /// one. A call that has had a connection is never turned away from its retries, and a read
        /// that a pool of replicas turns away goes to the primary.
        max_waiters: usize,
        /// How long after its return an unused connection is closed. Default: 60 s.
        idle_timeout: Duration,
        /// The age at which a connection is replaced, less up to 10% so that they do not all go
        /// at once. A borrower is never interrupted. Default: 30 min.
        max_age: Duration,
        /// How often idle and old connections are closed, and gauges published. Default: 1 s.
        reap_interval: Duration,
        /// The deadline of [`get`](crate::Pool::get), and how long retries go on after the first
        /// failure. Default: 75 s, enough for a failover behind PgBouncer.
        acquire_timeout: Duration,
        /// The deadline of one attempt to connect, from DNS to the end of the on-connect hook.
        /// Default: 10 s.
        connect_timeout: Duration,
        /// Whether a returned connection that needs no cleaning is probed with an empty round trip,
        /// unless a request follows at once. A leaked transaction is rolled back either way.
        /// Default: on.
        exercise_on_return: bool,
        /// How long a connection may be quiet before it is checked with an empty round trip at
        /// checkout. Default: 1 s.
        check_after_idle: Duration,
        /// The deadline of such a round trip, and of each step of tidying a returned connection.
        /// Default: 2 s.
        check_timeout: Duration,
        /// How long [`close`](crate::Pool::close) waits for borrowers. Default: 10 s.
        close_timeout: Duration,
        /// Logs a warning, naming the call site, when a connection is held this long.
        /// Default: off.
        warn_held_after: Duration,
        /// Logs a warning, naming the call site, when one of the pool's own calls has taken this
        /// long, with its waiting and retries. It comes as the call ends or is cancelled. Default:
        /// off.
        warn_slow_after: Duration,
        /// How many bytes of a call's SQL go into its span and its slow-call warning. With 0,
        /// none do. Default: 2,048.
        max_traced_sql: usize,
        /// PostgreSQL: a statement that has delivered nothing this long after its connection was
        /// returned is cancelled. Default: 250 ms.
        cancel_abandoned_after: Duration,
        /// PostgreSQL: how long a pool that lost its writable server refuses read-only ones.
        /// Default: 40 s.
        writable_timeout: Duration,
        /// PostgreSQL: how long a request goes unanswered before the pool asks the server about
        /// it. This is no statement timeout. Default: 3 s.
        check_after_silence: Duration,
        /// PostgreSQL: how long a server may answer nothing at all, not even new connections,
        /// before the calls that wait on it are ended. Default: 30 s.
        silence_timeout: Duration,
        /// PostgreSQL: how many statements a connection caches before its cache starts afresh,
        /// which also closes them on the server. Default: 512.
        ///
        /// It also starts afresh past 1 KiB of SQL for each of them, or 256 KiB if that is more,
        /// because a prepared statement can take 100 times its text in the server's memory. A
        /// statement with parameters is dropped when it has not run for 30 to 60 s. The pool's own
        /// calls cache a statement of 4 kB or more only when it comes again.
        statement_cache_size: usize,
    }

    /// The delays between failed attempts, followed exactly; the last one repeats.
    /// Default: doubling from 50 ms to about 0.5 s, with jitter.
    pub fn backoff(mut self, delays: impl IntoIterator<Item = Duration>) -> Self {
        // One past the limit, so that an endless iterator is refused instead of collected.
        self.backoff = Some(delays.into_iter().take(MAX_BACKOFF_STEPS + 1).collect());
        self
    }

    /// A probe that takes longer than this is overdue, and the pool finds its waiter another connection.
    pub(crate) fn overdue_after(&self) -> Duration {
        self.check_timeout / 8
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.name.trim().is_empty()
            || self.name.len() > MAX_NAME_BYTES
            || self.name.contains(char::is_control)
        {
            return Err(Error::config(format_args!(
                "name must be 1 to {MAX_NAME_BYTES} bytes of printable text"
            )));
        }
        self.validate_size(self.max_size)?;
        let backoff = self.backoff.as_deref();
        if backoff.is_some_and(|delays| !(1..=MAX_BACKOFF_STEPS).contains(&delays.len())) {
            return Err(Error::config(format_args!(
                "backoff must list 1 to {MAX_BACKOFF_STEPS} delays"
            )));
        }
        validate_duration("idle_timeout", self.idle_timeout)?;
        validate_duration("max_age", self.max_age)?;
        validate_duration("reap_interval", self.reap_interval)?;
        validate_duration("acquire_timeout", self.acquire_timeout)?;
        validate_duration("connect_timeout", self.connect_timeout)?;
        validate_duration("check_timeout", self.check_timeout)?;
        validate_duration("cancel_abandoned_after", self.cancel_abandoned_after)?;
        validate_duration("check_after_silence", self.check_after_silence)?;
        validate_duration("silence_timeout", self.silence_timeout)?;
        // Zero means "at once" for these three.
        validate_duration("check_after_idle", self.check_after_idle.max(MIN_DURATION))?;
        validate_duration("close_timeout", self.close_timeout.max(MIN_DURATION))?;
        validate_duration("writable_timeout", self.writable_timeout.max(MIN_DURATION))?;
        if let Some(limit) = self.warn_held_after {
            validate_duration("warn_held_after", limit)?;
        }
        if let Some(limit) = self.warn_slow_after {
            validate_duration("warn_slow_after", limit)?;
        }
        let mut delays = backoff.into_iter().flatten();
        delays.try_for_each(|&delay| validate_duration("each backoff delay", delay))
    }

    pub(crate) fn validate_size(&self, max_size: usize) -> Result<(), Error> {
        if !(1..=MAX_SIZE).contains(&max_size) {
            return Err(Error::config(format_args!(
                "max_size must be from 1 to {MAX_SIZE}, not {max_size}"
            )));
        }
        if self.min_idle > max_size {
            return Err(Error::config(format_args!(
                "min_idle ({}) is above max_size ({max_size})",
                self.min_idle
            )));
        }
        Ok(())
    }
}

pub(crate) fn validate_duration(name: &str, value: Duration) -> Result<(), Error> {
    let problem = if value < MIN_DURATION {
        "at least 1 ms"
    } else if value > MAX_DURATION {
        "at most 365 days"
    } else {
        return Ok(());
    };
    Err(Error::config(format_args!(
        "{name} must be {problem}, not {value:?}"
    )))
}
