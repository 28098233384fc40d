//! A scope's settings, which last for one transaction.

use std::fmt;
use std::sync::Arc;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::description::{hash, stable_hash};
use super::session_settings::SettingsKey;
use super::sql::Sets;
use crate::postgres::queries::LONGEST_NAME;

/// `SET` would take such a list for a single name, were it one literal.
const LISTS_OF_NAMES: [&str; 2] = ["search_path", "temp_tablespaces"];

#[derive(Clone)]
pub(crate) struct LocalSettings {
    /// Names and values, in the order in which they are set.
    pub(super) list: Vec<(Arc<str>, Arc<str>)>,
    pub(super) key: SettingsKey,
}

impl LocalSettings {
    pub const NONE: Self = Self {
        list: Vec::new(),
        key: SettingsKey { plans: 0, names: 0 },
    };

    pub fn set(&mut self, name: &str, value: &str) {
        match self.position(name) {
            Some(at) => self.list[at].1 = value.into(),
            None => self.list.push((name.into(), value.into())),
        }
        self.key = SettingsKey::default();
        for setting in &self.list {
            let sets = Sets::of_setting(setting.0.as_bytes());
            if sets >= Sets::Values {
                self.key.plans = hash((self.key.plans, setting));
            }
            if sets == Sets::Names {
                self.key.names = stable_hash((self.key.names, setting));
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Some(&self.list[self.position(name)?].1)
    }

    /// A role's name often comes from a request, and to the server this one is no name.
    pub fn mistake(&self) -> Option<&'static str> {
        (self.get("role") == Some("none")).then_some(
            "a scope cannot set role to \"none\", which would give it the login's own rights",
        )
    }

    /// A hash of those that decide what a name means, if there are any.
    pub fn namespace(&self) -> Option<u64> {
        Some(self.key.names).filter(|names| *names != 0)
    }

    fn position(&self, name: &str) -> Option<usize> {
        (self.list.iter()).position(|(other, _)| other.eq_ignore_ascii_case(name))
    }
}

/// Does what `set_config` would, but takes no snapshot. `None` where only that will do: a NUL cannot
/// be quoted, a long identifier is cut short, and before the snapshot a read-only transaction could
/// be made writable.
pub(super) fn set_local_sql(name: &str, value: &str) -> Option<String> {
    let is = |other: &str| other.eq_ignore_ascii_case(name);
    let is_too_long = name.split('.').any(|part| part.len() > LONGEST_NAME);
    if name.contains('\0') || value.contains('\0') || is_too_long || is("transaction_read_only") {
        return None;
    }
    let value = match LISTS_OF_NAMES.into_iter().any(is) {
        true => names_in(value).map(|name| escape_literal(&name)).collect(),
        false => vec![escape_literal(value)],
    };
    let name: Vec<_> = name.split('.').map(escape_identifier).collect();
    Some(format!(
        "SET LOCAL {} = {}",
        name.join("."),
        value.join(", ")
    ))
}

/// As the server reads a list: a name without quotes is in lower case.
fn names_in(list: &str) -> impl Iterator<Item = String> {
    let mut is_quoted = false;
    let items = list.split(move |next| {
        is_quoted ^= next == '"';
        next == ',' && !is_quoted
    });
    items.map(str::trim).map(|name| {
        match (name.strip_prefix('"')).and_then(|name| name.strip_suffix('"')) {
            Some(quoted) => quoted.replace("\"\"", "\""),
            None => name.to_ascii_lowercase(),
        }
    })
}

/// Only the names, since a value may be a token.
impl fmt::Debug for LocalSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.list.iter().map(|(name, _)| name);
        f.debug_list().entries(names).finish()
    }
}
