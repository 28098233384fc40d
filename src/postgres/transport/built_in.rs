//! The rustls connector, and the files that it reads.
//!
//! Errors name the key rather than the path: people paste the private key itself there.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connector::{self, Connector};
use super::verifier::{Trust, Verifier};
use crate::Error;
use crate::postgres::settings::{RootCert, SslMode, TlsSettings, files};

const ROOT: &str = "`sslrootcert` (by default ~/.postgresql/root.crt)";
const CERT: &str = "`sslcert` (by default ~/.postgresql/postgresql.crt)";
const KEY: &str = "`sslkey` (by default ~/.postgresql/postgresql.key)";

/// Reads the files for each handshake, so that they can be rotated.
///
/// It reads none now, unless the settings rule out a connector of the user's: `Postgres::tls` may
/// still replace this one, and then a broken `~/.postgresql` must not matter.
pub(super) fn connector(tls: &TlsSettings, home: Option<PathBuf>) -> Result<Connector, Error> {
    let sources = Arc::new(Sources {
        tls: tls.clone(),
        files: Files::locate(tls, home.as_deref()),
    });
    if tls.needs_built_in().is_some() {
        sources.load()?;
    } else if tls.mode >= SslMode::Require {
        provider()?;
    }
    Ok(Arc::new(move |name, socket| {
        let sources = sources.clone();
        Box::pin(async move {
            let config = tokio::task::spawn_blocking(move || sources.load()).await??;
            connector::erase(MakeRustlsConnect::new(config))(name, socket).await
        })
    }))
}

/// The process's provider, or else `ring` if the `rustls` feature has brought it in.
///
/// `ClientConfig::builder()` would find one too, but it panics if rustls has none, or two.
fn provider() -> Result<Arc<CryptoProvider>, Error> {
    let provider = CryptoProvider::get_default().cloned();
    #[cfg(feature = "rustls")]
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds anywhere"
    )]
    let provider = provider.or_else(|| Some(rustls::crypto::ring::default_provider().into()));
    provider.ok_or_else(|| {
        Error::config(
            "TLS needs a rustls CryptoProvider: call its install_default() before making the \
             pool, or turn on mendpool's `rustls` feature",
        )
    })
}

struct Sources {
    tls: TlsSettings,
    /// Chosen once, so that a file that goes missing is an error, and does not turn verification off.
    files: Result<Files, Error>,
}

struct Files {
    roots: Option<Roots>,
    cert_and_key: Option<(PathBuf, PathBuf)>,
}

enum Roots {
    System(Arc<RootCertStore>),
    File(PathBuf),
}

impl Files {
    fn locate(tls: &TlsSettings, home: Option<&Path>) -> Result<Self, Error> {
        let directory = home.map(|home| match cfg!(windows) {
            true => home.to_owned(),
            false => home.join(".postgresql"),
        });
        let default = |name| Some(directory.as_ref()?.join(name)).filter(|path| path.exists());

        let root_cert = tls
            .root_cert
            .clone()
            .or_else(|| default("root.crt").map(RootCert::File));
        let roots = match (root_cert, tls.mode) {
            (Some(RootCert::File(_)), _) if default("root.crl").is_some() => {
                return Err(Error::config(
                    "~/.postgresql/root.crl exists, but revocation lists are not supported",
                ));
            }
            (Some(RootCert::File(path)), _) => Some(Roots::File(path)),
            (Some(RootCert::System), _) | (None, SslMode::VerifyFull) => Some(system_roots()?),
            (None, SslMode::VerifyCa) => {
                return Err(Error::config(format!("sslmode=verify-ca needs {ROOT}")));
            }
            (None, _) => None,
        };

        let cert = tls.cert.clone().or_else(|| default("postgresql.crt"));
        let key = tls.key.clone().or_else(|| default("postgresql.key"));
        let cert_and_key = match (cert, key) {
            _ if !tls.send_cert => None,
            (Some(cert), Some(key)) => Some((cert, key)),
            (Some(_), None) => return Err(Error::config(format!("{CERT} needs {KEY}"))),
            (None, _) if tls.key.is_some() => {
                return Err(Error::config(format!("{KEY} needs {CERT}")));
            }
            (None, _) => None,
        };
        Ok(Self {
            roots,
            cert_and_key,
        })
    }
}

impl Sources {
    fn load(&self) -> Result<ClientConfig, Error> {
        let files = self.files.as_ref().map_err(Error::clone)?;
        let provider = provider()?;
        let verifier = Verifier {
            trust: files.roots.as_ref().map(Roots::load).transpose()?,
            check_name: self.tls.mode == SslMode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let versions = [
            self.tls.tls13.then_some(&TLS13),
            self.tls.tls12.then_some(&TLS12),
        ];
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&Vec::from_iter(versions.into_iter().flatten()))
            .map_err(Error::config)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &files.cert_and_key {
            Some((cert, key)) => {
                builder.with_client_cert_resolver(Arc::new(identity(cert, key, &provider)?))
            }
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.tls.sni;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }
}

impl Roots {
    fn load(&self) -> Result<Trust, Error> {
        let path = match self {
            Self::System(roots) => {
                return Ok(Trust {
                    roots: roots.clone(),
                    own: Vec::new(),
                });
            }
            Self::File(path) => path,
        };
        let own = certificates(ROOT, path)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(own.iter().cloned());
        if roots.is_empty() {
            return Err(Error::config(format!("{ROOT} has no usable certificate")));
        }
        Ok(Trust {
            roots: Arc::new(roots),
            own,
        })
    }
}

fn system_roots() -> Result<Roots, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(Error::config(
            "the system has no root certificates; install them, or name a file in `sslrootcert`",
        ));
    }
    Ok(Roots::System(Arc::new(roots)))
}

fn identity(cert: &Path, key: &Path, provider: &CryptoProvider) -> Result<SingleCertAndKey, Error> {
    let chain = certificates(CERT, cert)?;
    let key = PrivateKeyDer::from_pem_slice(&read(KEY, key)?)
        .ok()
        .and_then(|key| provider.key_provider.load_private_key(key).ok())
        .ok_or_else(|| {
            Error::config(format!(
                "{KEY} is not an unencrypted RSA, ECDSA or Ed25519 key in PEM"
            ))
        })?;
    let identity = CertifiedKey::new(chain, key);
    // Other errors mean that rustls cannot parse the certificate. The server may still accept it.
    if identity.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(Error::config("`sslkey` is not the key of `sslcert`"));
    }
    Ok(identity.into())
}

fn certificates(what: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    CertificateDer::pem_slice_iter(&read(what, path)?)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| Error::config(format!("{what} is not a file of PEM certificates")))
}

fn read(what: &str, path: &Path) -> Result<Vec<u8>, Error> {
    files::read(path)
        .map_err(|error| Error::config(format!("cannot read the file of {what}: {error}")))
}
