//! What the `ssl*` keys ask for.

use std::path::PathBuf;

use super::params::{BOOLEAN, Params};
use crate::Error;

/// From weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: &[(&str, SslMode)] = &[
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

/// Each with its minor version: 2 for TLS 1.2.
const VERSIONS: &[(&str, u8)] = &[("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];

#[derive(Clone, PartialEq)]
pub(crate) enum RootCert {
    System,
    File(PathBuf),
}

#[derive(Clone)]
pub(crate) struct TlsSettings {
    pub mode: SslMode,
    /// Start the handshake without an SSLRequest.
    pub direct: bool,
    pub root_cert: Option<RootCert>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub send_cert: bool,
    pub sni: bool,
    pub tls12: bool,
    pub tls13: bool,
}

impl TlsSettings {
    pub(super) fn read(params: &Params) -> Result<Self, Error> {
        let root_cert = params.get("sslrootcert").map(|value| match value {
            "system" => RootCert::System,
            path => RootCert::File(path.into()),
        });
        let mode = mode(params, root_cert == Some(RootCert::System))?;
        let direct = params.choice("sslnegotiation", &[("postgres", false), ("direct", true)])?;
        if direct == Some(true) && mode < SslMode::Require {
            return Err(params.invalid(
                "sslnegotiation",
                "set to direct needs sslmode=require or stronger",
            ));
        }
        if mode == SslMode::Disable && params.get("channel_binding") == Some("require") {
            return Err(
                params.invalid("channel_binding", "cannot be required with sslmode=disable")
            );
        }
        let min = params.choice("ssl_min_protocol_version", VERSIONS)?;
        let max = params.choice("ssl_max_protocol_version", VERSIONS)?;
        let versions = min.unwrap_or(0).max(2)..=max.unwrap_or(3);
        if versions.is_empty() {
            return Err(params.invalid(
                "ssl_max_protocol_version",
                "must be at least TLSv1.2, and at least ssl_min_protocol_version",
            ));
        }
        let send_cert = params.choice("sslcertmode", &[("disable", false), ("allow", true)])?;
        Ok(Self {
            mode,
            direct: direct == Some(true),
            root_cert,
            cert: params.get("sslcert").map(PathBuf::from),
            key: params.get("sslkey").map(PathBuf::from),
            send_cert: send_cert != Some(false),
            sni: params.choice("sslsni", BOOLEAN)? != Some(false),
            tls12: versions.contains(&2),
            tls13: versions.contains(&3),
        })
    }

    /// The first setting, if any, that the pool cannot pass on to a connector of the user's.
    pub fn needs_built_in(&self) -> Option<&'static str> {
        let demands = [
            (self.root_cert.is_some(), "sslrootcert"),
            (self.mode == SslMode::VerifyCa, "sslmode=verify-ca"),
            (self.mode == SslMode::VerifyFull, "sslmode=verify-full"),
            (self.cert.is_some(), "sslcert"),
            (self.key.is_some(), "sslkey"),
            (!self.send_cert, "sslcertmode"),
            (!self.sni, "sslsni"),
            (!self.tls12, "ssl_min_protocol_version"),
            (!self.tls13, "ssl_max_protocol_version"),
        ];
        demands
            .into_iter()
            .find_map(|(given, name)| given.then_some(name))
    }
}

fn mode(params: &Params, system_roots: bool) -> Result<SslMode, Error> {
    let required = params.choice("ssl", &[("true", ())])?.is_some()
        || params.choice("requiressl", BOOLEAN)? == Some(true);
    match params.choice("sslmode", MODES)? {
        // Anyone can get a certificate from a public CA, so the host name must be checked too.
        None | Some(SslMode::VerifyFull) if system_roots => Ok(SslMode::VerifyFull),
        Some(_) if system_roots => {
            Err(params.invalid("sslmode", "must be verify-full with sslrootcert=system"))
        }
        Some(mode) if required && mode < SslMode::Require => Err(params.invalid(
            "sslmode",
            "is weaker than ssl=true or requiressl=1 asks for",
        )),
        Some(mode) => Ok(mode),
        None if required => Ok(SslMode::Require),
        None => Ok(SslMode::Prefer),
    }
}
