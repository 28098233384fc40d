//! What a failure to log in means.

use std::error::Error as _;
use std::io;

use crate::backend::DialFailure;

/// PgBouncer (08P01) and Neon's proxy (XX000) give one code for everything, in English only.
const PROXY_REFUSALS: [&str; 8] = [
    "authentication failed",
    "auth failed",
    "no such database",
    "no such user",
    "does not exist",
    "login rejected",
    "SSL required",
    "unsupported startup parameter",
];

pub(crate) fn dial_failure(error: &tokio_postgres::Error) -> DialFailure {
    let Some(refusal) = error.as_db_error() else {
        // The driver's own objections, such as a missing password, have no accessor.
        let objects = matches!(
            &*error.to_string(),
            "authentication error" | "invalid configuration"
        );
        // With TLS 1.3, a rejected client certificate is reported after the handshake.
        let cause = error
            .source()
            .and_then(|cause| cause.downcast_ref::<io::Error>());
        return if objects || cause.is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData) {
            DialFailure::LoginRefused
        } else {
            DialFailure::Unreachable
        };
    };
    let says = |text| refusal.message().contains(text);
    match refusal.code().code() {
        "53300" => DialFailure::TooManyConnections,
        "08P01" if says("max_client_conn") => DialFailure::TooManyConnections,
        "08P01" | "XX000" if PROXY_REFUSALS.into_iter().any(says) => DialFailure::LoginRefused,
        "3D000" | "22023" | "55P02" => DialFailure::LoginRefused,
        code if code.starts_with("28") || code.starts_with("42") => DialFailure::LoginRefused,
        _ => DialFailure::Unreachable,
    }
}
