//! Settings as text, by key. No error repeats a value: any may be a stray piece of a password.

use std::collections::HashMap;
use std::fmt::Display;

use super::keys;
use crate::Error;

pub(super) const BOOLEAN: &[(&str, bool)] =
    &[("true", true), ("false", false), ("1", true), ("0", false)];

#[derive(Default)]
pub(super) struct Params {
    values: HashMap<&'static str, String>,
    /// The variable, or the line of a service file, that a value came from.
    origins: HashMap<&'static str, String>,
}

impl Params {
    pub fn set(&mut self, key: &'static str, value: String) -> Result<(), Error> {
        if value.contains('\0') {
            return Err(self.invalid(key, "has a NUL byte in it"));
        }
        self.values.insert(key, value);
        Ok(())
    }

    /// Sets pairs as the user wrote them; a later one wins. An unknown key is named only where it
    /// cannot be part of a secret.
    pub fn set_all(
        &mut self,
        pairs: Vec<(String, String)>,
        mut may_be_secret: bool,
    ) -> Result<(), Error> {
        for (index, (name, value)) in pairs.into_iter().enumerate() {
            let Some(key) = keys::find(&name) else {
                // A base64 token that was pasted by mistake ends in =, and so looks like a key.
                let is_padding = value.chars().all(|c| c == '=');
                return Err(unknown_key(&name, index + 1, may_be_secret || is_padding));
            };
            may_be_secret |= ["password", "secret", "key"]
                .iter()
                .any(|end| key.ends_with(end));
            self.set(key, value)?;
        }
        Ok(())
    }

    /// Sets `key` unless it has a value already, even an empty one.
    pub fn fill_gap(
        &mut self,
        key: &'static str,
        value: &str,
        origin: String,
    ) -> Result<(), Error> {
        if self.has(key) {
            return Ok(());
        }
        self.origins.insert(key, origin);
        self.set(key, value.to_owned())
    }

    /// An empty value counts.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// An empty value stands for the default.
    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.values.get(key)?;
        (!value.is_empty()).then_some(value)
    }

    /// An empty value is refused: `sslmode=$UNSET` must not come to mean `prefer`.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
        let Some(value) = self.values.get(key) else {
            return Ok(None);
        };
        match choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(value))
        {
            Some(&(_, choice)) => Ok(Some(choice)),
            None => {
                let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
                Err(self.invalid(key, format!("must be one of: {}", names.join(", "))))
            }
        }
    }

    /// As in libpq, a negative number counts as 0.
    pub fn number(&self, key: &str, max: i32) -> Result<Option<u32>, Error> {
        match self.get(key).map(|value| value.trim().parse::<i32>()) {
            None => Ok(None),
            Some(Ok(number)) if number <= max => Ok(Some(u32::try_from(number).unwrap_or(0))),
            Some(_) => Err(self.invalid(key, format!("must be a whole number, at most {max}"))),
        }
    }

    pub fn invalid(&self, key: &str, problem: impl Display) -> Error {
        match self.origins.get(key) {
            Some(origin) => Error::config(format!("`{key}` (from {origin}) {problem}")),
            None => Error::config(format!("`{key}` {problem}")),
        }
    }
}

fn unknown_key(name: &str, position: usize, may_be_secret: bool) -> Error {
    let is_word = name.len() <= 32
        && name
            .chars()
            .all(|c| c.is_ascii_alphabetic() || c == '_' || c == '-');
    Error::config(match keys::pool_setting(name) {
        Some(setting) => format!("`{name}` is not a connection setting; use PoolConfig::{setting}"),
        None if is_word && !may_be_secret => format!("unknown key `{name}`"),
        None => format!(
            "unknown key in key=value pair number {position} (not shown: it may be part of a \
             password that needs quoting or percent-encoding)"
        ),
    })
}
