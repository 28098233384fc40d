//! The cryptography that rustls uses.
//!
//! If a build has both of rustls's features `ring` and `aws_lc_rs`, `ClientConfig::builder()` panics
//! anywhere in the app. So the built-in provider is Graviola, which turns on neither.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

use crate::Error;

/// The process's provider, or else the built-in one.
pub(super) fn provider() -> Result<Arc<CryptoProvider>, Error> {
    match CryptoProvider::get_default() {
        Some(installed) => Ok(installed.clone()),
        None => built_in().map(Arc::new).map_err(|cause| {
            Error::config(format!(
                "TLS needs a rustls CryptoProvider, and {cause}: call the install_default() of \
                 one, such as aws_lc_rs, before making the pool"
            ))
        }),
    }
}

#[cfg(not(feature = "rustls"))]
fn built_in() -> Result<CryptoProvider, &'static str> {
    Err("mendpool's `rustls` feature is off")
}

#[cfg(all(
    feature = "rustls",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
fn built_in() -> Result<CryptoProvider, &'static str> {
    // Graviola panics on a CPU that lacks any of these.
    #[cfg(target_arch = "x86_64")]
    let is_supported = {
        use std::arch::is_x86_feature_detected as has;
        has!("adx")
            && has!("aes")
            && has!("avx2")
            && has!("bmi1")
            && has!("bmi2")
            && has!("pclmulqdq")
    };
    #[cfg(target_arch = "aarch64")]
    let is_supported = {
        use std::arch::is_aarch64_feature_detected as has;
        has!("aes") && has!("neon") && has!("pmull") && has!("sha2")
    };
    (is_supported.then(rustls_graviola::default_provider))
        .ok_or("this CPU lacks instructions that the built-in one needs")
}

/// Graviola does not run on other architectures, so they have rustls's own default.
#[cfg(all(
    feature = "rustls",
    not(any(target_arch = "x86_64", target_arch = "aarch64"))
))]
fn built_in() -> Result<CryptoProvider, &'static str> {
    Ok(rustls::crypto::aws_lc_rs::default_provider())
}
