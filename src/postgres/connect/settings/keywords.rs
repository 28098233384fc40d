//! The keyword form: `host=db password='it\'s'`.

use super::{Params, keys};
use crate::Error;

pub(super) fn read(mut text: &str) -> Result<Params, Error> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let Some((key, rest)) = split_key(text) else {
            return Err(Error::config(
                "expected a postgres:// URL or key=value pairs, but a word has no = after it \
                 (a value with spaces goes in single quotes)",
            ));
        };
        // libpq reads `password= sslmode=require` as one password, and so drops the sslmode.
        if rest.starts_with(is_space)
            && split_key(skip_space(rest)).is_some_and(|(next, _)| keys::find(next).is_some())
        {
            return Err(Error::config(
                "a key has no value before the next key; an empty value is written ''",
            ));
        }
        let (value, rest) = split_value(skip_space(rest))?;
        pairs.push((key.to_owned(), value));
        text = skip_space(rest);
    }
    let mut params = Params::default();
    params.set_all(pairs, false)?;
    Ok(params)
}

fn split_key(text: &str) -> Option<(&str, &str)> {
    let (key, rest) = text.split_at(text.find(|c| c == '=' || is_space(c))?);
    Some((key, skip_space(rest).strip_prefix('=')?))
}

fn split_value(text: &str) -> Result<(String, &str), Error> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.push(chars.next().ok_or_else(|| {
                Error::config("the connection string ends in a backslash; one is written \\\\")
            })?),
            Some('\'') if quoted => break,
            Some(c) if quoted || !c.is_whitespace() => value.push(c),
            Some(c) if !is_space(c) => {
                return Err(Error::config(
                    "the connection string has a non-ASCII space outside single quotes",
                ));
            }
            None if quoted => return Err(Error::config("a quoted value has no closing quote")),
            _ => break,
        }
    }
    Ok((value, chars.as_str()))
}

fn is_space(c: char) -> bool {
    c.is_ascii() && c.is_whitespace()
}

fn skip_space(text: &str) -> &str {
    text.trim_start_matches(is_space)
}
