//! Which keys exist, and which of them ask for something that the pool lacks.

use super::Params;
use crate::Error;

/// libpq's keys with their environment variables, the driver's, and those that providers add to
/// their URLs.
pub(super) const KEYS: &[(&str, Option<&str>)] = &[
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("dbname", Some("PGDATABASE")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("options", Some("PGOPTIONS")),
    ("application_name", Some("PGAPPNAME")),
    ("fallback_application_name", None),
    ("client_encoding", Some("PGCLIENTENCODING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("keepalives_retries", None),
    ("tcp_user_timeout", None),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("ssl", None),
    ("requiressl", Some("PGREQUIRESSL")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslpassword", None),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslsni", Some("PGSSLSNI")),
    ("sslcompression", Some("PGSSLCOMPRESSION")),
    ("sslkeylogfile", None),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("gssdelegation", Some("PGGSSDELEGATION")),
    ("gsslib", Some("PGGSSLIB")),
    ("krbsrvname", Some("PGKRBSRVNAME")),
    ("replication", None),
    ("service", Some("PGSERVICE")),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("oauth_issuer", None),
    ("oauth_client_id", None),
    ("oauth_client_secret", None),
    ("oauth_scope", None),
    ("pgbouncer", None),
    ("schema", None),
    ("supa", None),
];

/// Keys of features that the pool lacks, each with the values that do not ask for the feature.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("client_encoding", &["UTF8", "UTF-8", "unicode", "auto"]),
    ("replication", &["0", "false", "off", "no"]),
    ("gssencmode", &["disable", "prefer"]),
    ("gssdelegation", &["0"]),
    ("sslcompression", &["0"]),
    ("min_protocol_version", &["3.0"]),
    ("max_protocol_version", &["3.0", "3.2", "latest"]),
    ("requirepeer", &[]),
    ("sslpassword", &[]),
    ("sslcrl", &[]),
    ("sslcrldir", &[]),
    ("sslkeylogfile", &[]),
    ("scram_client_key", &[]),
    ("scram_server_key", &[]),
    ("oauth_issuer", &[]),
    ("oauth_client_id", &[]),
    ("oauth_client_secret", &[]),
    ("oauth_scope", &[]),
];

pub(super) fn find(name: &str) -> Option<&'static str> {
    KEYS.iter().map(|&(key, _)| key).find(|&key| key == name)
}

pub(super) fn variable(key: &str) -> Option<&'static str> {
    KEYS.iter().find(|&&(known, _)| known == key)?.1
}

/// The `PoolConfig` setting that stands for a key of Prisma's or pgx's pool.
pub(super) fn pool_setting(name: &str) -> Option<&'static str> {
    match name {
        "connection_limit" | "pool_max_conns" => Some("max_size"),
        "pool_min_conns" => Some("min_idle"),
        "pool_timeout" => Some("acquire_timeout"),
        "max_connection_lifetime" | "pool_max_conn_lifetime" => Some("max_age"),
        "max_idle_connection_lifetime" | "pool_max_conn_idle_time" => Some("idle_timeout"),
        _ => None,
    }
}

pub(super) fn refuse_unsupported(params: &Params) -> Result<(), Error> {
    for &(key, harmless) in UNSUPPORTED {
        let Some(value) = params.get(key) else {
            continue;
        };
        if harmless.is_empty() {
            return Err(params.invalid(key, "is not supported"));
        }
        if !harmless.iter().any(|ok| ok.eq_ignore_ascii_case(value)) {
            let values = harmless.join(", ");
            return Err(params.invalid(key, format!("is supported only as: {values}")));
        }
    }
    Ok(())
}
