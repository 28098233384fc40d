//! The rustls connector, and the files that it reads.
//!
//! Errors name the key rather than the path: people paste the private key itself there.

use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connector::{self, Connector};
use super::pem::{self, Entry};
use super::provider::provider;
use super::verifier::{Trust, Verifier};
use crate::Error;
use crate::postgres::connect::settings::{RootCert, SslMode, TlsSettings};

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

struct Sources {
    tls: TlsSettings,
    /// Chosen once, so that a root file that goes missing is an error, and does not turn verification off.
    files: Result<Files, Error>,
}

struct Files {
    roots: Option<Roots>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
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
        Ok(Self {
            roots,
            cert: cert.filter(|_| tls.send_cert),
            key: tls.key.clone().or_else(|| default("postgresql.key")),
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
        // As in libpq, a client certificate that is absent is no error. The server may not need it.
        let mut config = match files.cert.as_ref().filter(|cert| !is_absent(cert)) {
            Some(cert) => {
                let key = (files.key.as_ref())
                    .ok_or_else(|| Error::config(format!("{CERT} needs {KEY}")))?;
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
                    rejected: Vec::new(),
                });
            }
            Self::File(path) => path,
        };
        let (mut own, mut rejected) = (Vec::new(), Vec::new());
        for entry in certificates(ROOT, path)? {
            match entry.is_trusted {
                true => own.push(entry.certificate),
                false => rejected.push(entry.certificate),
            }
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(own.iter().cloned());
        if roots.is_empty() {
            return Err(Error::config(format!("{ROOT} has no usable certificate")));
        }
        Ok(Trust {
            roots: Arc::new(roots),
            own,
            rejected,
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
    let chain = certificates(CERT, cert)?.into_iter();
    let chain = chain.map(|entry| entry.certificate).collect();
    let key = pem::private_key(&read(KEY, key)?)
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

fn is_absent(path: &Path) -> bool {
    (path.metadata()).is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
}

fn certificates(what: &str, path: &Path) -> Result<Vec<Entry>, Error> {
    pem::certificates(&read(what, path)?)
        .ok_or_else(|| Error::config(format!("{what} is not a file of PEM certificates")))
}

fn read(what: &str, path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path)
        .map_err(|error| Error::config(format!("cannot read the file of {what}: {error}")))
}
