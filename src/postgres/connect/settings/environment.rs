//! What libpq's environment variables add to the settings.

use std::ffi::OsString;

use super::{Params, keys};
use crate::Error;

/// Gives the value of the variable with that name.
pub(super) trait Variables: Fn(&str) -> Result<Option<String>, Error> {}
impl<F: Fn(&str) -> Result<Option<String>, Error>> Variables for F {}

/// Keys that demand security, or name a file that a login needs. Each has the values that ask for
/// no more than the default does.
const SECURITY: &[(&str, &[&str])] = &[
    ("sslmode", &["disable", "allow", "prefer"]),
    ("channel_binding", &["disable", "prefer"]),
    ("ssl_min_protocol_version", &[]),
    ("sslrootcert", &[]),
    ("sslcrl", &[]),
    ("sslcrldir", &[]),
    ("sslcert", &[]),
    ("sslkey", &[]),
    ("sslcertmode", &[]),
    ("gssencmode", &[]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("passfile", &[]),
];

/// Variables that set a parameter of the server, and have no key.
const SERVER_PARAMETERS: &[(&str, &str)] = &[
    ("PGDATESTYLE", "datestyle"),
    ("PGTZ", "timezone"),
    ("PGGEQO", "geqo"),
];

/// Drops the blanks and line ends that an env file leaves around a value. An empty value counts as
/// unset, since deployment templates leave unused variables empty.
pub(super) fn cleaned(lookup: impl Fn(&str) -> Option<OsString>) -> impl Variables {
    move |name: &str| {
        let value = (lookup(name).unwrap_or_default().into_string())
            .map_err(|_| Error::config(format!("{name} is not valid UTF-8")))?;
        let value = match name {
            // A blank may be part of a password.
            "PGPASSWORD" => value.trim_end_matches(['\r', '\n']),
            _ => value.trim(),
        };
        Ok((!value.is_empty()).then(|| value.to_owned()))
    }
}

/// Fills only the gaps that make a connection safer, so no variable weakens or redirects it.
pub(super) fn fill_security(params: &mut Params, variables: &impl Variables) -> Result<(), Error> {
    for &(key, lax) in SECURITY {
        // These roots already mean verify-full.
        if key == "sslmode" && params.get("sslrootcert") == Some("system") {
            continue;
        }
        let is_demand = |value: &String| !lax.iter().any(|lax| lax.eq_ignore_ascii_case(value));
        fill(params, key, &|name: &str| {
            Ok(variables(name)?.filter(is_demand))
        })?;
    }
    // As in libpq, this older variable yields to any `sslmode`.
    if !params.has("sslmode") {
        fill(params, "requiressl", variables)?;
    }
    Ok(())
}

/// Fills every gap. It is an error if that leaves no setting at all.
pub(super) fn fill_all(params: &mut Params, variables: &impl Variables) -> Result<(), Error> {
    for (key, _) in keys::KEYS {
        fill(params, key, variables)?;
    }
    if params.is_empty() {
        return Err(Error::config(
            "neither DATABASE_URL nor a PG* variable such as PGHOST is set",
        ));
    }
    Ok(())
}

pub(super) fn server_parameters(
    variables: &impl Variables,
) -> Result<Vec<(&'static str, String)>, Error> {
    let mut parameters = Vec::new();
    for &(name, parameter) in SERVER_PARAMETERS {
        let value = variables(name)?.filter(|value| !value.eq_ignore_ascii_case("default"));
        parameters.extend(value.map(|value| (parameter, value)));
    }
    Ok(parameters)
}

/// Gives `key` the value of its variable, unless it has one.
pub(super) fn fill(
    params: &mut Params,
    key: &'static str,
    variables: &impl Variables,
) -> Result<(), Error> {
    if let Some(name) = keys::variable(key)
        && !params.has(key)
        && let Some(value) = variables(name)?
    {
        params.fill_gap(key, &value, name.to_owned())?;
    }
    Ok(())
}
