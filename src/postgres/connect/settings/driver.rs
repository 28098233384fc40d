//! Settings from a `tokio_postgres::Config`, put through the same checks as a string's.

use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::{
    ChannelBinding, Host, LoadBalanceHosts, SslMode, SslNegotiation, TargetSessionAttrs,
};

use super::{Params, Settings, environment, process_variables};
use crate::Error;

impl Settings {
    /// The driver's own defaults count as not given.
    pub fn from_config(config: &Config) -> Result<Self, Error> {
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(Error::config("the tokio_postgres::Config has no host"));
        }
        let mut params = params(config)?;
        environment::fill_security(&mut params, &process_variables())?;
        let mut settings = Self::from_params(&params)?;
        // These two cannot go through text: the password may not be UTF-8, and the timeout may be
        // under a second.
        if let Some(password) = config.get_password() {
            settings.login.password(password);
        }
        settings.connect_timeout = config
            .get_connect_timeout()
            .copied()
            .filter(|t| !t.is_zero());
        Ok(settings)
    }
}

fn params(config: &Config) -> Result<Params, Error> {
    let hosts: Result<Vec<_>, _> = config.get_hosts().iter().map(host).collect();
    let idle = Some(config.get_keepalives_idle())
        .filter(|&idle| idle != Config::new().get_keepalives_idle());
    let seconds = |time: Duration| time.as_millis().div_ceil(1000).to_string();
    let direct = config.get_ssl_negotiation() == SslNegotiation::Direct;
    let random = config.get_load_balance_hosts() == LoadBalanceHosts::Random;
    // A variant that a later driver adds is refused as a bad value.
    let sslmode = match config.get_ssl_mode() {
        SslMode::Disable => Some("disable"),
        SslMode::Prefer => None,
        SslMode::Require => Some("require"),
        _ => Some("unknown"),
    };
    let binding = match config.get_channel_binding() {
        ChannelBinding::Disable => Some("disable"),
        ChannelBinding::Prefer => None,
        ChannelBinding::Require => Some("require"),
        _ => Some("unknown"),
    };
    let target = match config.get_target_session_attrs() {
        TargetSessionAttrs::Any => None,
        TargetSessionAttrs::ReadWrite => Some("read-write"),
        TargetSessionAttrs::ReadOnly => Some("read-only"),
        _ => Some("unknown"),
    };
    let words = [
        ("user", config.get_user()),
        ("dbname", config.get_dbname()),
        ("options", config.get_options()),
        ("application_name", config.get_application_name()),
        ("sslmode", sslmode),
        ("sslnegotiation", direct.then_some("direct")),
        ("channel_binding", binding),
        ("target_session_attrs", target),
        ("load_balance_hosts", random.then_some("random")),
        ("keepalives", (!config.get_keepalives()).then_some("0")),
    ];
    let formatted = [
        ("host", Some(list(&hosts?))),
        ("hostaddr", Some(list(config.get_hostaddrs()))),
        ("port", Some(list(config.get_ports()))),
        ("keepalives_idle", idle.map(seconds)),
        (
            "keepalives_interval",
            config.get_keepalives_interval().map(seconds),
        ),
        (
            "keepalives_count",
            config.get_keepalives_retries().map(|n| n.to_string()),
        ),
        (
            "tcp_user_timeout",
            config
                .get_tcp_user_timeout()
                .map(|t| t.as_millis().to_string()),
        ),
    ];
    let words = words.map(|(key, word)| (key, word.map(str::to_owned)));
    let mut params = Params::default();
    for (key, value) in words.into_iter().chain(formatted) {
        if let Some(value) = value {
            params.set(key, value)?;
        }
    }
    Ok(params)
}

fn host(host: &Host) -> Result<&str, Error> {
    let text = match host {
        Host::Tcp(name) => Some(name.as_str()),
        #[cfg(unix)]
        Host::Unix(path) => path.to_str().filter(|_| path.is_absolute()),
    };
    text.filter(|text| !text.contains(',')).ok_or_else(|| {
        Error::config("each `host` must be one name or one absolute UTF-8 path, with no comma")
    })
}

fn list(items: &[impl ToString]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}
