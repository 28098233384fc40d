//! What a failure to log in means.

use std::error::Error as _;
use std::io;

use crate::backend::DialFailure::{self, LoginRefused, TooManyConnections, Unreachable};
use crate::postgres::protocol::REFUSED;

/// The codes that poolers and proxies give for everything, in English only.
const CATCH_ALL_CODES: [&str; 4] = ["08P01", "08004", "58000", "XX000"];

/// Their texts, in lower case. All the words of a row must occur, and the first such row counts.
#[rustfmt::skip]
const PROXY_TEXTS: &[(&[&str], DialFailure)] = &[
    // PgBouncer
    (&["max_client_conn"],                  TooManyConnections),
    (&["max_db_client_connections"],        TooManyConnections),
    (&["max_user_client_connections"],      TooManyConnections),
    (&["authentication failed"],            LoginRefused),
    (&["auth failed"],                      LoginRefused),
    (&["no such database"],                 LoginRefused),
    (&["no such user"],                     LoginRefused),
    (&["does not exist"],                   LoginRefused),
    (&["login rejected"],                   LoginRefused),
    (&["ssl required"],                     LoginRefused),
    (&["unsupported", "startup parameter"], LoginRefused),
    // Supavisor
    (&["max client", "reached"],            TooManyConnections),
    (&["tenant/user", "not found"],         LoginRefused),
    (&["tenant or user not found"],         LoginRefused),
    (&["ssl connection is required"],       LoginRefused),
    (&["address not in tenant allow_list"], LoginRefused),
    // Neon
    (&["too many connections"],             TooManyConnections),
    (&["connection is insecure"],           LoginRefused),
    (&["endpoint id is not specified"],     LoginRefused),
    (&["ip address", "is not allowed"],     LoginRefused),
    (&["endpoint cannot be found"],         LoginRefused),
    // PgDog
    (&["only tls connections are allowed"], LoginRefused),
    // PgCat
    (&["no pool configured"],               LoginRefused),
    // Odyssey
    (&["ssl is required"],                  LoginRefused),
];

pub(crate) fn dial_failure(error: &tokio_postgres::Error) -> DialFailure {
    let Some(refusal) = error.as_db_error() else {
        // The driver's own refusals, such as a missing password, have no accessor.
        let objects = matches!(
            &*error.to_string(),
            "authentication error" | "invalid configuration"
        );
        // With TLS 1.3, a rejected client certificate is reported after the handshake.
        let cause = error
            .source()
            .and_then(|cause| cause.downcast_ref::<io::Error>());
        return if objects || cause.is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData) {
            LoginRefused
        } else {
            Unreachable
        };
    };
    match refusal.code().code() {
        code if CATCH_ALL_CODES.contains(&code) => by_text(refusal.message()),
        "0A000" if refusal.routine() == Some(REFUSED) => LoginRefused,
        "53300" => TooManyConnections,
        "3D000" | "22023" | "55P02" => LoginRefused,
        code if code.starts_with("28") || code.starts_with("42") => LoginRefused,
        _ => Unreachable,
    }
}

fn by_text(message: &str) -> DialFailure {
    let message = message.to_lowercase();
    let mut rows = PROXY_TEXTS.iter();
    rows.find(|(words, _)| words.iter().all(|words| message.contains(words)))
        .map_or(Unreachable, |&(_, failure)| failure)
}
