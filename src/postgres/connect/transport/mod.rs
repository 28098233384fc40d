//! From a host to a stream that is ready for the startup message: sockets and TLS.

#[cfg(feature = "rustls-no-provider")]
mod built_in;
mod connector;
#[cfg(feature = "rustls-no-provider")]
mod pem;
#[cfg(feature = "rustls-no-provider")]
mod provider;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "rustls-no-provider")]
mod verifier;

use std::any::TypeId;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::NoTls;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};

use connector::Connector;
pub use socket::Socket;
pub(crate) use socket::SocketControl;
pub(crate) use stream::Stream;

use crate::error::{BoxError, Error, ErrorKind};
use crate::postgres::connect::settings::{Host, Settings, SslMode, TcpSettings, TlsSettings};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    #[cfg(unix)]
    Unix(std::path::PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encryption {
    Off,
    IfOffered,
    Required,
}

#[derive(Debug)]
pub(crate) enum OpenError {
    /// Transient: the server or the network went away, or is not ready.
    Io(io::Error),
    /// Permanent: verification failed, or one side has no TLS.
    Tls(BoxError),
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Looks the host up afresh. The list is never empty.
pub(crate) async fn resolve(host: &Host) -> io::Result<Vec<Address>> {
    let addresses: Vec<_> = match host {
        Host::Tcp {
            address: Some(ip),
            port,
            ..
        } => vec![Address::Tcp((*ip, *port).into())],
        Host::Tcp { name, port, .. } => {
            let found = tokio::net::lookup_host((name.as_str(), *port)).await?;
            found.map(Address::Tcp).collect()
        }
        #[cfg(unix)]
        Host::Unix(path) => vec![Address::Unix(path.clone())],
    };
    if addresses.is_empty() {
        return Err(io::Error::other("the host name has no address"));
    }
    Ok(addresses)
}

#[derive(Clone)]
pub(crate) struct Transport {
    tcp: TcpSettings,
    tls: TlsSettings,
    connector: Option<Connector>,
    /// A setting that the user's connector would ignore. Every connection over TCP then fails.
    conflict: Option<&'static str>,
}

impl Transport {
    /// Fails if the built-in connector cannot do what the settings ask of it.
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        #[cfg(feature = "rustls-no-provider")]
        let connector = {
            // A Unix socket never has TLS, so its certificate files need not exist.
            let any_tcp = settings
                .hosts
                .iter()
                .any(|host| matches!(host, Host::Tcp { .. }));
            (any_tcp && settings.tls.mode != SslMode::Disable)
                .then(|| built_in::connector(&settings.tls, super::settings::files::home()))
                .transpose()?
        };
        #[cfg(not(feature = "rustls-no-provider"))]
        let connector = None;
        Ok(Self {
            tcp: settings.tcp,
            tls: settings.tls.clone(),
            connector,
            conflict: None,
        })
    }

    /// Hands TLS to the user's connector. What that verifies cannot be seen from here, so if the
    /// settings ask for verification, every `open` over TCP fails and says so.
    pub fn set_connector<T>(&mut self, tls: T)
    where
        T: MakeTlsConnect<Socket> + Clone + Send + Sync + 'static,
        T::Stream: Send,
        T::TlsConnect: Send,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        let has_tls = TypeId::of::<T>() != TypeId::of::<NoTls>();
        self.connector = has_tls.then(|| connector::erase(tls));
        self.conflict = self
            .tls
            .needs_built_in()
            .filter(|_| self.tls.mode != SslMode::Disable);
    }

    /// What to try, in order.
    pub fn plans(&self, address: &Address) -> &'static [Encryption] {
        use Encryption::{IfOffered, Off, Required};
        match self.tls.mode {
            _ if !matches!(address, Address::Tcp(_)) => &[Off],
            SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => &[Required],
            SslMode::Allow if self.connector.is_some() => &[Off, Required],
            SslMode::Prefer if self.connector.is_some() => &[IfOffered, Off],
            SslMode::Disable | SslMode::Allow | SslMode::Prefer => &[Off],
        }
    }

    /// Connects and negotiates TLS. The caller sets the deadline; cancelling closes the socket.
    pub async fn open(
        &self,
        host: &Host,
        address: &Address,
        encryption: Encryption,
        control: Arc<SocketControl>,
    ) -> Result<Stream, OpenError> {
        let tls = self.handshake_with(host, encryption)?;
        let mut socket = Socket::connect(address, &self.tcp, control.clone()).await?;
        let Some((connector, name)) = tls else {
            return Ok(Stream::Plain(socket));
        };
        if !self.tls.direct && !offers_tls(&mut socket).await? {
            return match encryption {
                Encryption::Required => Err(OpenError::Tls("the server does not offer TLS".into())),
                _ => Ok(Stream::Plain(socket)),
            };
        }
        match connector(name.to_owned(), socket).await {
            Ok(stream) => Ok(Stream::Encrypted(stream)),
            // Each TLS library wraps I/O errors in its own way, so the socket says if it was one.
            Err(error) if control.is_cut() => {
                let hint = match self.tls.direct {
                    true => " (sslnegotiation=direct needs PostgreSQL 17 or later)",
                    false => "",
                };
                let message = format!("connection lost in the TLS handshake{hint}: {error}");
                Err(io::Error::new(io::ErrorKind::ConnectionAborted, message).into())
            }
            // Plain text would go round what the settings ask of TLS. `prefer` does not fall back
            // to it after an error of this type.
            Err(error)
                if self.tls.mode == SslMode::Prefer && self.tls.needs_built_in().is_some() =>
            {
                let error = Error::caused(ErrorKind::Config, "the TLS handshake failed", error);
                Err(OpenError::Tls(error.into()))
            }
            Err(error) => Err(OpenError::Tls(error)),
        }
    }

    /// The connector and the server's name, or `None` for plain text.
    fn handshake_with<'a>(
        &'a self,
        host: &'a Host,
        encryption: Encryption,
    ) -> Result<Option<(&'a Connector, &'a str)>, OpenError> {
        let name = match host {
            // An IPv6 zone is no part of the name on a certificate.
            Host::Tcp { name, .. } => name.split('%').next().unwrap_or(name),
            #[cfg(unix)]
            Host::Unix(_) => return Ok(None),
        };
        if let Some(setting) = self.conflict {
            let message = format!(
                "`{setting}` cannot be applied to a custom TLS connector; configure the \
                 connector to that effect, and leave only sslmode=require in the settings and \
                 the PGSSL* variables"
            );
            return Err(OpenError::Tls(message.into()));
        }
        match (encryption, &self.connector) {
            (Encryption::Off, _) | (Encryption::IfOffered, None) => Ok(None),
            (_, Some(connector)) => Ok(Some((connector, name))),
            (Encryption::Required, None) => Err(OpenError::Tls(
                "sslmode requires TLS, but there is no TLS connector: use the one of the \
                 `rustls` feature, or pass one to Postgres::tls"
                    .into(),
            )),
        }
    }
}

async fn offers_tls(socket: &mut Socket) -> io::Result<bool> {
    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    // One byte only: nothing sent before the handshake may pass for encrypted data.
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        // Its text is not shown: before the handshake, anyone could have sent it.
        b'E' => Err(io::Error::other(
            "the server answered the TLS request with an error",
        )),
        _ => Err(io::Error::other(
            "the reply to the TLS request is not PostgreSQL's",
        )),
    }
}
