//! The servers named by `host`, `hostaddr` and `port`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
#[cfg(unix)]
use std::path::{Path, PathBuf};

use super::Params;
use crate::Error;

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Host {
    Tcp {
        /// What TLS verifies, and what is looked up unless there is an `address`.
        name: String,
        address: Option<IpAddr>,
        port: u16,
    },
    /// The path of the socket itself.
    #[cfg(unix)]
    Unix(PathBuf),
}

/// A host as the user gave it, which is what the password file is searched for.
#[derive(Clone)]
pub(super) struct Written {
    pub name: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { name, port, .. } if name.contains(':') => write!(f, "[{name}]:{port}"),
            Self::Tcp { name, port, .. } => write!(f, "{name}:{port}"),
            #[cfg(unix)]
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

pub(super) fn read(params: &Params) -> Result<Vec<(Host, Written)>, Error> {
    let list = |key| -> Vec<&str> {
        let items = params.get(key).into_iter().flat_map(|list| list.split(','));
        items.map(str::trim).collect()
    };
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(params.invalid("hostaddr", "must list one address for each host"));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(params.invalid("port", "must be one port, or one for each host"));
    }
    (0..count)
        .map(|index| {
            let port = ports.get(index).or(ports.first());
            let [name, address, port] = [names.get(index), addresses.get(index), port]
                .map(|item| item.copied().filter(|item| !item.is_empty()));
            let port = match port.map(str::parse) {
                None => DEFAULT_PORT,
                Some(Ok(port @ 1..)) => port,
                Some(_) => return Err(params.invalid("port", "must be a number from 1 to 65535")),
            };
            let host = host(params, name, address, port)?;
            let name = name.or(address).unwrap_or_else(|| default_host()).into();
            Ok((host, Written { name, port }))
        })
        .collect()
}

fn host(
    params: &Params,
    name: Option<&str>,
    address: Option<&str>,
    port: u16,
) -> Result<Host, Error> {
    // As in libpq, `hostaddr` overrides a socket directory.
    let name = name.filter(|name| address.is_none() || !name.starts_with('/'));
    let name = name.or(address).unwrap_or_else(|| default_host());
    let address = (address.map(str::parse).transpose())
        .map_err(|_| params.invalid("hostaddr", "must be a numeric IP address"))?;
    #[cfg(unix)]
    if name.starts_with('/') {
        let path = Path::new(name).join(format!(".s.PGSQL.{port}"));
        return match std::os::unix::net::SocketAddr::from_pathname(&path) {
            Ok(_) => Ok(Host::Unix(path)),
            Err(_) => Err(params.invalid("host", "is too long for the path of a Unix socket")),
        };
    }
    if !is_host_name(name) {
        return Err(params.invalid(
            "host",
            "must be a host name or an IP address, without port or brackets, \
             or on Unix the absolute path of a socket directory",
        ));
    }
    let name = name.to_owned();
    Ok(Host::Tcp {
        name,
        address,
        port,
    })
}

fn is_host_name(name: &str) -> bool {
    let is_plain = |text: &str| {
        text.len() <= 254
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let (address, zone) = name.split_once('%').unwrap_or((name, ""));
    is_plain(name) || (address.parse::<Ipv6Addr>().is_ok() && is_plain(zone))
}

/// libpq's default is fixed when it is built: `/var/run/postgresql` by distributions, `/tmp` upstream.
pub(super) fn default_host() -> &'static str {
    const PACKAGED: &str = "/var/run/postgresql";
    if !cfg!(unix) {
        "localhost"
    } else if std::path::Path::new(PACKAGED).is_dir() {
        PACKAGED
    } else {
        "/tmp"
    }
}
