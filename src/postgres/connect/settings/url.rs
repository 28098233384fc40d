//! The URL form: `[user[:password]@][host[:port][,…]][/database][?key=value[&…]]`.
//!
//! General URL parsers take neither a list of hosts nor an empty host after a user.

use percent_encoding::percent_decode_str;

use super::Params;
use crate::Error;

/// Reads what follows `://`.
pub(super) fn read(text: &str) -> Result<Params, Error> {
    if text.contains(char::is_control) {
        return Err(Error::config(
            "the URL has a line break or a control character in it",
        ));
    }
    let (credentials, rest) = split_credentials(text)?;
    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, database) = location.split_once('/').unwrap_or((location, ""));
    if location.contains('@') {
        return Err(ambiguous("@ or /"));
    }
    if rest.contains('#') {
        return Err(ambiguous("#"));
    }
    if rest.contains(char::is_whitespace) {
        return Err(ambiguous("space"));
    }
    if database.contains('=') {
        return Err(Error::config(
            "the URL has = in its database name; its settings must begin with ?",
        ));
    }

    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let hosts = hosts.split(',').map(split_port);
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.collect::<Result<_, _>>()?;
    let mut params = Params::default();
    for (key, value) in [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", database),
    ] {
        if !value.is_empty() {
            params.set(key, decode(value)?)?;
        }
    }
    read_query(query, &mut params)?;
    Ok(params)
}

/// As in libpq, the credentials end at the first `@` that comes before any `/`.
fn split_credentials(text: &str) -> Result<(&str, &str), Error> {
    match text.split_once('@') {
        Some((credentials, rest)) if !credentials.contains('/') => {
            // In `host?user=me@corp`, what looks like credentials is as likely a host and a query.
            match credentials.split_once('?') {
                Some((_, query)) if query.contains('=') => Err(ambiguous("@ or ?")),
                _ => Ok((credentials, rest)),
            }
        }
        _ => Ok(("", text)),
    }
}

fn split_port(host: &str) -> Result<(&str, &str), Error> {
    let parts = match host.strip_prefix('[') {
        Some(bracketed) => match bracketed.split_once(']') {
            Some(("", _)) | None => None,
            Some((address, "")) => Some((address, "")),
            Some((address, rest)) => rest.strip_prefix(':').map(|port| (address, port)),
        },
        None => Some(host.split_once(':').unwrap_or((host, ""))),
    };
    parts
        .filter(|(_, port)| !port.contains(':'))
        .ok_or_else(|| {
            Error::config("the URL's host is malformed; an IPv6 address is written [::1]:5432")
        })
}

fn read_query(query: &str, params: &mut Params) -> Result<(), Error> {
    // If a password has a ? in it, its tail lands here, before an @. Errors must not show it.
    let may_be_password = query.contains('@');
    let mut pairs = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some((_, value)) if value.contains('=') => return Err(ambiguous("=")),
            Some((key, value)) => pairs.push((decode(key)?, decode(value)?)),
            None if may_be_password => return Err(ambiguous("@ or ?")),
            None => {
                return Err(Error::config(
                    "a setting in the URL has no = (in a value, & is written %26)",
                ));
            }
        }
    }
    params.set_all(pairs, may_be_password)
}

fn decode(text: &str) -> Result<String, Error> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !text.split('%').skip(1).all(is_escape) {
        return Err(ambiguous("%"));
    }
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Err(Error::config(
            "a percent-escape in the URL is not UTF-8 (% itself is written %25)",
        )),
    }
}

fn ambiguous(what: &str) -> Error {
    Error::config(format!(
        "an unescaped {what} makes the URL ambiguous; percent-encode it inside a user, password, \
         database or value (@ %40, / %2F, ? %3F, # %23, = %3D, % %25, space %20)"
    ))
}
