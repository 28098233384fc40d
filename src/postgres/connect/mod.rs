//! Reaching a server: connection strings, libpq's files, credentials, sockets and TLS.

pub(crate) mod credentials;
mod login_failure;
mod options;
pub(crate) mod settings;
pub(crate) mod transport;

pub(crate) use login_failure::dial_failure;
pub(crate) use options::{Options, Route};
