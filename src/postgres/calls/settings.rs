//! A scope's settings, which last for one transaction.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::failure::Setback;
use super::pipeline::queue;

const SET: &str = "SELECT pg_catalog.set_config($1, $2, true)";

#[derive(Clone, Default)]
pub(super) struct LocalSettings {
    /// Names and values, in the order in which they are set.
    list: Vec<(String, String)>,
    /// A hash of those that may shape a statement, if there are any.
    namespace: Option<u64>,
}

impl LocalSettings {
    pub fn none() -> &'static Self {
        static NONE: LocalSettings = LocalSettings {
            list: Vec::new(),
            namespace: None,
        };
        &NONE
    }

    pub fn set(&mut self, name: String, value: String) {
        match self.position(&name) {
            Some(at) => self.list[at].1 = value,
            None => self.list.push((name, value)),
        }
        let shaping: Vec<_> = (self.list.iter())
            .filter(|(name, _)| may_shape_statements(name))
            .collect();
        self.namespace = (!shaping.is_empty())
            .then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(shaping));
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

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn namespace(&self) -> Option<u64> {
        self.namespace
    }

    /// Queues them at once. Each is a request of its own, so that an error can name it.
    pub fn send(&self, client: &Client) -> impl Future<Output = Result<(), Setback>> {
        let mut replies = Vec::new();
        for (name, value) in &self.list {
            replies.push(queue(set_one(client, name, value)));
        }
        async {
            for reply in replies {
                reply.await?;
            }
            Ok(())
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        (self.list.iter()).position(|(other, _)| other.eq_ignore_ascii_case(name))
    }
}

/// A prepared statement keeps the tables, literals and plan that it was made with. Left out are the
/// settings that differ from request to request, and bear on none of those.
fn may_shape_statements(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let is_custom = name.contains('.');
    !is_custom
        && !name.ends_with("_timeout")
        && !["application_name", "synchronous_commit"].contains(&&*name)
}

async fn set_one(client: &Client, name: &str, value: &str) -> Result<u64, Setback> {
    let params = [(&name as _, Type::TEXT), (&value as _, Type::TEXT)];
    let set = client.execute_typed(SET, &params).await;
    set.map_err(|error| Setback::new(format!("cannot set {name:?}"), error))
}

/// Only the names, since a value may be a token.
impl fmt::Debug for LocalSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.list.iter().map(|(name, _)| name);
        f.debug_list().entries(names).finish()
    }
}
