//! Keeping the cache of prepared statements small, and true.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use deadpool_postgres::{Client, StatementCache};
use tokio::time::Instant;

use super::Session;

/// A prepared statement takes 50 to 100 times its text in the server's memory, so the text is
/// bounded too: by this much for each place in the cache, and at least that many places.
const BYTES_PER_PLACE: usize = 1024;
const FEWEST_PLACES: usize = 256;
/// A statement of this size is likely to be generated, and never to be seen again.
const LARGE: usize = 4000;
const LARGE_REMEMBERED: usize = 256;

impl Session {
    /// A number that this session and its client have in common with no other.
    pub fn key(&self) -> usize {
        self.cache.get().map_or(0, |cache| cache.as_ptr().addr())
    }

    pub fn key_of(client: &Client) -> usize {
        Arc::as_ptr(&client.statement_cache).addr()
    }

    pub fn has_client(&self) -> bool {
        self.cache().is_some()
    }

    /// Whether one of the pool's own calls should keep this statement.
    pub fn is_worth_caching(&self, sql: &str) -> bool {
        sql.len() < LARGE || sql.len() <= self.cache_bytes() / 2 && self.has_seen(sql)
    }

    fn has_seen(&self, large_sql: &str) -> bool {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(large_sql);
        self.update(|state| {
            let seen = &mut state.large_statements;
            if seen.len() >= LARGE_REMEMBERED && !seen.contains(&hash) {
                seen.clear();
            }
            !seen.insert(hash)
        })
    }

    /// Dropping the statements also closes them on the server.
    pub fn clear_statements(&self) {
        self.update(|state| {
            state.machine.tare_statements();
            state.versions.statements += 1;
        });
        if let Some(cache) = self.cache() {
            cache.clear();
        }
    }

    /// A pooler that keeps statements would serve the stale one to whoever prepares the same text.
    pub fn revise(&self, sql: &str) {
        self.state.lock().machine.revise(sql, Instant::now());
    }

    /// For a library that has its own idea of custom types.
    #[cfg(feature = "diesel")]
    pub fn ignore_types(&self) {
        self.state.lock().machine.ignore_types();
    }

    /// For a borrower, who caches by text alone. Under another `search_path` or role, the same text
    /// can have other types.
    pub fn use_names(&self, namespace: Option<u64>) {
        self.loan_names.store(namespace.unwrap_or(0), Relaxed);
    }

    /// Call it before the client is used. True once after each `clear_caches`, and the caller then
    /// clears the driver's cache of types.
    pub fn take_stale_types(&self) -> bool {
        let names = self.loan_names.load(Relaxed);
        if self.cached_names.load(Relaxed) != names {
            self.cached_names.store(names, Relaxed);
            self.clear_statements();
        }
        let are_stale =
            self.types_are_stale.load(Relaxed) && self.types_are_stale.swap(false, Relaxed);
        if are_stale {
            self.state.lock().machine.types_are_asked_again();
        }
        are_stale
    }

    /// What takes the client goes when that is next used, or at the check before the next loan.
    pub fn clear_caches(&self) {
        self.types_are_stale.store(true, Relaxed);
        self.update(|state| state.caches_are_stale = true);
        self.clear_statements();
    }

    pub fn has_stale_caches(&self) -> bool {
        self.state.lock().caches_are_stale
    }

    /// The driver refuses a parameter that no longer fits its cached type, and sends nothing. So a
    /// statement that seems unused may be failing, and has to be prepared again to heal.
    pub(super) fn drop_unused_statements(&self, texts: &[String]) {
        if let Some(cache) = self.cache() {
            texts.iter().for_each(|text| drop(cache.remove(text, &[])));
        }
    }

    pub(super) fn weigh_cache(&self) {
        let (prepared, bytes) = self.state.lock().machine.statements();
        // Counting the cached ones takes a walk, so the wire's count of all comes first.
        let places = self.config().statement_cache_size;
        if bytes > self.cache_bytes() || prepared > places && self.cached() > places {
            self.clear_statements();
        }
    }

    fn cache(&self) -> Option<Arc<StatementCache>> {
        self.cache.get().and_then(Weak::upgrade)
    }

    fn cached(&self) -> usize {
        self.cache().map_or(0, |cache| cache.size())
    }

    fn cache_bytes(&self) -> usize {
        let places = self.config().statement_cache_size.max(FEWEST_PLACES);
        places.saturating_mul(BYTES_PER_PLACE)
    }
}
