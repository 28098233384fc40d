//! Certificates and keys in PEM, in the forms that libpq reads.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH};
use x509_cert::der::{self, Reader, SliceReader, TagMode, TagNumber};

pub(super) struct Entry {
    pub certificate: CertificateDer<'static>,
    /// False if OpenSSL's trust settings in the file rule it out for servers.
    pub is_trusted: bool,
}

/// `None` if the file is broken, or has no certificate.
pub(super) fn certificates(file: &[u8]) -> Option<Vec<Entry>> {
    // rustls would pass over these labels.
    let text = text(file)
        .replace(" TRUSTED CERTIFICATE-", " CERTIFICATE-")
        .replace(" X509 CERTIFICATE-", " CERTIFICATE-");
    let sections = CertificateDer::pem_slice_iter(text.as_bytes());
    let entries: Option<Vec<_>> = sections.map(|der| entry(&der.ok()?).ok()).collect();
    entries.filter(|entries| !entries.is_empty())
}

pub(super) fn private_key(file: &[u8]) -> Option<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(text(file).as_bytes()).ok()
}

/// A byte order mark may be anywhere, since files that have one may have been joined.
fn text(file: &[u8]) -> String {
    String::from_utf8_lossy(file).replace('\u{feff}', "\n")
}

/// In a `TRUSTED CERTIFICATE`, the trust settings follow the certificate.
fn entry(section: &[u8]) -> der::Result<Entry> {
    let mut reader = SliceReader::new(section)?;
    Ok(Entry {
        certificate: reader.tlv_bytes()?.to_vec().into(),
        is_trusted: reader.is_finished() || reader.sequence(trusts_servers)?,
    })
}

/// Reads OpenSSL's `X509_CERT_AUX`: the trusted uses, the rejected uses, and then names.
fn trusts_servers<'a>(settings: &mut impl Reader<'a>) -> der::Result<bool> {
    type Uses = Option<Vec<ObjectIdentifier>>;
    let trusted: Uses = settings.decode()?;
    let rejected: Uses = settings.context_specific(TagNumber::N0, TagMode::Implicit)?;
    settings.read_slice(settings.remaining_len())?;
    let covers_servers =
        |uses: Vec<_>| uses.contains(&ID_KP_SERVER_AUTH) || uses.contains(&ANY_EXTENDED_KEY_USAGE);
    Ok(trusted.is_none_or(covers_servers) && !rejected.is_some_and(covers_servers))
}
