//! Finds the connection string in what was pasted, and tells its form.

use super::{Params, keywords, url};
use crate::Error;

const MAX_LENGTH: usize = 64 * 1024;

pub(super) fn read(text: &str) -> Result<Params, Error> {
    if text.len() > MAX_LENGTH {
        return Err(Error::config("the connection string is over 64 KiB"));
    }
    if text.contains('\0') {
        return Err(Error::config(
            "the connection string has a NUL byte; was it saved as UTF-16?",
        ));
    }
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let text = unquote(without_shell_prefix(text))?.trim();
    if text.is_empty() {
        return Err(Error::config("the connection string is empty"));
    }
    let Some((scheme, rest)) = split_scheme(text) else {
        if is_ado_net(text) {
            return Err(Error::config(
                "this is an ADO.NET or ODBC string; write postgres://user:password@host/database",
            ));
        }
        return keywords::read(text);
    };
    // SQLAlchemy names its driver after a plus sign.
    match scheme.to_ascii_lowercase().split(['+', ':']).next() {
        Some("postgres" | "postgresql") if !scheme.contains(':') => url::read(rest),
        Some("jdbc") => Err(Error::config(
            "this is a JDBC URL; write postgres://user:password@host/database",
        )),
        _ => Err(Error::config(
            "the URL's scheme must be postgres:// or postgresql://",
        )),
    }
}

/// Providers' consoles offer `psql '…'` and `DATABASE_URL=…` for copying.
fn without_shell_prefix(text: &str) -> &str {
    if let Some(argument) = text.strip_prefix("psql ") {
        return argument.trim_start();
    }
    let assignment = text.strip_prefix("export ").unwrap_or(text);
    match assignment.split_once('=') {
        Some((name, value)) if is_url_variable(name.trim()) => value.trim_start(),
        _ => text,
    }
}

fn is_url_variable(name: &str) -> bool {
    name.contains("URL") && name.chars().all(|c| c.is_ascii_uppercase() || c == '_')
}

fn unquote(text: &str) -> Result<&str, Error> {
    let Some(quote) = text
        .chars()
        .next()
        .filter(|c| matches!(c, '\'' | '"' | '`'))
    else {
        return Ok(text);
    };
    match text[1..].split_once(quote) {
        Some((inside, "")) => Ok(inside),
        _ => Err(Error::config(
            "the connection string opens with a quote that does not close at its end",
        )),
    }
}

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    text.split_once("://")
        .filter(|(scheme, _)| !scheme.contains('='))
}

fn is_ado_net(text: &str) -> bool {
    let first = text
        .split_once(';')
        .and_then(|(first, _)| first.split_once('='));
    first.is_some_and(|(key, value)| {
        // libpq's keys are in lower case, and its hosts and ports hold no semicolon.
        let foreign = key.starts_with(|c: char| c.is_ascii_uppercase())
            || matches!(key, "host" | "port" | "server" | "database");
        foreign && !value.contains(['=', '\''])
    })
}
