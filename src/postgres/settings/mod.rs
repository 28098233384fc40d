//! Where and how to connect, read from a libpq connection string, the environment or a driver config.

mod driver;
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

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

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
    /// Reads a URL or a keyword string, and the service that it names. No variable gives a setting.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut params = pasted::read(text)?;
        service::fill_gaps(&mut params, variables(|name| std::env::var_os(name)))?;
        Self::from_params(&params)
    }

    /// Reads `DATABASE_URL`, then the service, then the `PG*` variables. The first value wins.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_lookup(|name| std::env::var_os(name))
    }

    fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let variable = variables(lookup);
        let mut params = match variable("DATABASE_URL")? {
            Some(text) => pasted::read(&text)?,
            None => Params::default(),
        };
        params.fill_from_variables(&[("service", Some("PGSERVICE"))], &variable)?;
        service::fill_gaps(&mut params, &variable)?;
        params.fill_from_variables(keys::KEYS, &variable)?;
        if params.is_empty() {
            return Err(Error::config(
                "neither DATABASE_URL nor a PG* variable such as PGHOST is set",
            ));
        }
        Self::from_params(&params)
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

/// Reads variables as text. An empty one counts as unset, since deployment templates leave unused
/// ones empty. A line end is dropped, since one that is filled from a file keeps it.
fn variables(
    lookup: impl Fn(&str) -> Option<OsString>,
) -> impl Fn(&str) -> Result<Option<String>, Error> {
    move |name| {
        let Some(value) = lookup(name).filter(|value| !value.is_empty()) else {
            return Ok(None);
        };
        match value.to_str() {
            Some(text) => Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned())),
            None => Err(Error::config(format!("{name} is not valid UTF-8"))),
        }
    }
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
