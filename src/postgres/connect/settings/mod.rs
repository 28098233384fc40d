//! Where and how to connect, read from a libpq connection string, the environment or a driver config.

mod driver;
mod environment;
pub(crate) mod files;
mod hosts;
mod keys;
mod keywords;
mod login;
mod params;
mod password_file;
mod pasted;
mod service;
mod tcp;
#[cfg(test)]
mod tests;
mod tls;
mod url;

use std::fmt;
use std::time::Duration;

use environment::Variables;
pub(crate) use hosts::Host;
use params::Params;
pub(crate) use password_file::{Finding, PasswordFile};
pub(crate) use tcp::TcpSettings;
#[cfg(any(feature = "rustls-no-provider", test))]
pub(crate) use tls::RootCert;
pub(crate) use tls::{SslMode, TlsSettings};

use crate::Error;

#[derive(Clone)]
pub(crate) struct Settings {
    /// Never empty.
    pub hosts: Vec<Host>,
    /// Only user, password, dbname, options, application_name and channel_binding.
    pub login: tokio_postgres::Config,
    /// More for the startup message. The driver could send them only as `options`, which poolers refuse.
    pub server_parameters: Vec<(&'static str, String)>,
    /// Asked at each dial, unless `login` or a credentials provider has a password.
    pub password_file: Option<PasswordFile>,
    /// `None` when `target_session_attrs` was not given.
    pub target: Option<Target>,
    pub shuffle_hosts: bool,
    pub connect_timeout: Option<Duration>,
    pub pooler: bool,
    pub tcp: TcpSettings,
    pub tls: TlsSettings,
}

/// The values of `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Target {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

const TARGETS: &[(&str, Target)] = &[
    ("any", Target::Any),
    ("read-write", Target::ReadWrite),
    ("read-only", Target::ReadOnly),
    ("primary", Target::Primary),
    ("standby", Target::Standby),
    ("prefer-standby", Target::PreferStandby),
];

impl Settings {
    /// Reads a URL or a keyword string, the service that it names, and then the variables that
    /// demand security. The first value wins.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut params = pasted::read(text)?;
        service::fill_gaps(&mut params, &process_variables())?;
        environment::fill_security(&mut params, &process_variables())?;
        Self::from_params(&params)
    }

    /// Reads `DATABASE_URL`, then the service, then the `PG*` variables. The first value wins.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_variables(&process_variables())
    }

    fn from_variables(variables: &impl Variables) -> Result<Self, Error> {
        let mut params = match variables("DATABASE_URL")? {
            Some(text) => pasted::read(&text)?,
            None => Params::default(),
        };
        environment::fill(&mut params, "service", variables)?;
        service::fill_gaps(&mut params, variables)?;
        environment::fill_all(&mut params, variables)?;
        Ok(Self {
            server_parameters: environment::server_parameters(variables)?,
            ..Self::from_params(&params)?
        })
    }

    fn from_params(params: &Params) -> Result<Self, Error> {
        keys::refuse_unsupported(params)?;
        let pooler = params.choice("pgbouncer", params::BOOLEAN)? == Some(true);
        let balance = params.choice(
            "load_balance_hosts",
            &[("disable", false), ("random", true)],
        )?;
        let timeout = params.number("connect_timeout", i32::MAX)?;
        let (hosts, written) = hosts::read(params)?.into_iter().unzip();
        Ok(Self {
            hosts,
            login: login::read(params, pooler)?,
            server_parameters: Vec::new(),
            password_file: PasswordFile::locate(params, written),
            target: params.choice("target_session_attrs", TARGETS)?,
            shuffle_hosts: balance == Some(true),
            connect_timeout: (timeout.filter(|&secs| secs > 0))
                .map(|secs| Duration::from_secs(secs.into())),
            pooler,
            tcp: TcpSettings::read(params)?,
            tls: TlsSettings::read(params)?,
        })
    }
}

fn process_variables() -> impl Variables {
    environment::cleaned(|name| std::env::var_os(name))
}

/// Leaves out the password, and also `options` and file names, where people put tokens and keys.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("hosts", &self.hosts)
            .field("user", &self.login.get_user())
            .field("dbname", &self.login.get_dbname())
            .field("target", &self.target)
            .field("pooler", &self.pooler)
            .field("sslmode", &self.tls.mode)
            .finish_non_exhaustive()
    }
}
