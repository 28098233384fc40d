//! libpq's rules for a server's certificate, which admit more than the web's: a self-signed one
//! may be its own root, and the name may be in the Common Name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5280::ID_CE_SUBJECT_ALT_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::{Certificate, TbsCertificate, Version};

#[derive(Debug)]
pub(super) struct Trust {
    pub roots: Arc<RootCertStore>,
    /// The certificates in the user's own file; none for the system's roots.
    pub own: Vec<CertificateDer<'static>>,
    /// Those that the file marks as not for servers. No chain may use them.
    pub rejected: Vec<CertificateDer<'static>>,
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any certificate. Signatures are still checked, which channel binding needs.
    pub trust: Option<Trust>,
    pub check_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        cert: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else {
            return Ok(ServerCertVerified::assertion());
        };
        if trust.rejected.contains(cert) {
            return Err(Error::General(
                "the `sslrootcert` file marks the server's certificate as not trusted".into(),
            ));
        } else if trust.own.iter().any(|own| own == cert) {
            check_dates(&fields(cert)?, now)?;
        } else if is_unknown_and_self_signed(cert, trust) {
            // rustls would say only "CaUsedAsEndEntity".
            return Err(Error::General(
                "the server's certificate is self-signed, and not in the `sslrootcert` file".into(),
            ));
        } else if is_version_1(cert) {
            return Err(Error::General(
                "the server's certificate is X.509 version 1, whose issuer cannot be verified; \
                 reissue it with a subjectAltName, or add it to the `sslrootcert` file"
                    .into(),
            ));
        } else {
            let mut intermediates = intermediates.to_vec();
            intermediates.retain(|it| !trust.rejected.contains(it));
            let (cert, all) = (cert.try_into()?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(
                &cert,
                &trust.roots,
                &intermediates,
                now,
                all,
            )?;
        }
        // Public CAs vouch only for the subjectAltName, so the Common Name needs a root file.
        if self.check_name && (trust.own.is_empty() || !named_by_common_name(cert, name)) {
            verify_server_name(&ParsedCertificate::try_from(cert)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if !is_version_1(cert) {
            return crypto::verify_tls12_signature(message, cert, signed, &self.algorithms);
        }
        let key = fields(cert)?.subject_public_key_info.subject_public_key;
        (self.algorithms.mapping.iter())
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| *algorithms)
            .find(|it| {
                it.verify_signature(key.raw_bytes(), message, signed.signature())
                    .is_ok()
            })
            .map(|_| HandshakeSignatureValid::assertion())
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if !is_version_1(cert) {
            return crypto::verify_tls13_signature(message, cert, signed, &self.algorithms);
        }
        let key = fields(cert)?.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn fields(cert: &CertificateDer<'_>) -> Result<TbsCertificate, CertificateError> {
    let cert = Certificate::from_der(cert).map_err(|_| CertificateError::BadEncoding)?;
    Ok(cert.tbs_certificate)
}

/// Its issuer and subject are the same, and are not the name of a root that could have issued it.
fn is_unknown_and_self_signed(cert: &CertificateDer<'_>, trust: &Trust) -> bool {
    fields(cert).is_ok_and(|cert| {
        let mut roots = trust.own.iter().filter_map(|root| fields(root).ok());
        cert.issuer == cert.subject && !roots.any(|root| root.subject == cert.issuer)
    })
}

/// rustls does not parse these, and `openssl x509 -req` made them until OpenSSL 3.2.
fn is_version_1(cert: &CertificateDer<'_>) -> bool {
    fields(cert).is_ok_and(|fields| fields.version == Version::V1)
}

fn check_dates(fields: &TbsCertificate, now: UnixTime) -> Result<(), CertificateError> {
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// The Common Name counts only on a certificate with no subjectAltName.
fn named_by_common_name(cert: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let Ok(fields) = fields(cert) else {
        return false;
    };
    let mut extensions = fields.extensions.iter().flatten();
    if extensions.any(|extension| extension.extn_id == ID_CE_SUBJECT_ALT_NAME) {
        return false;
    }
    let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
    let Some(common) = attributes.find(|attribute| attribute.oid == COMMON_NAME) else {
        return false;
    };
    let (common, host) = (common.value.value(), name.to_str());
    match (common.strip_prefix(b"*."), name, host.split_once('.')) {
        (Some(domain), ServerName::DnsName(_), Some((_, parent))) => {
            domain.eq_ignore_ascii_case(parent.as_bytes())
        }
        _ => common.eq_ignore_ascii_case(host.as_bytes()),
    }
}
