//! What a host's server has refused. Asking again each time would fill its log with errors.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A grant can come at any time.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);

/// The pool's era, and the server's start time if it tells.
type Server = (u64, Option<i64>);

#[derive(Default)]
pub(crate) struct Refused(Mutex<Record>);

#[derive(Default)]
struct Record {
    server: Option<Server>,
    topics: HashMap<String, Instant>,
    needs_read_committed: bool,
}

impl Refused {
    /// The server whose refusals these are, if there are any.
    pub fn by(&self) -> Option<Server> {
        let record = self.0.lock();
        record.server.filter(|_| !record.topics.is_empty())
    }

    /// Notes where the host leads now, and forgets what another server has refused.
    pub fn move_to(&self, server: Server) {
        let mut record = self.0.lock();
        if (record.server.replace(server)).is_some_and(|last| last != server) {
            record.topics.clear();
        }
    }

    pub(super) fn insert(&self, topic: &str) {
        let topics = &mut self.0.lock().topics;
        topics.insert(topic.to_owned(), Instant::now());
    }

    pub(super) fn contains(&self, topic: &str) -> bool {
        let topics = &self.0.lock().topics;
        (topics.get(topic)).is_some_and(|at| at.elapsed() < REMEMBERED_FOR)
    }

    pub(super) fn needs_read_committed(&self) -> bool {
        self.0.lock().needs_read_committed
    }

    pub(super) fn require_read_committed(&self) {
        self.0.lock().needs_read_committed = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_forgotten_in_time() {
        let refused = Refused::default();
        refused.insert("pid");
        assert!(refused.contains("pid"));
        tokio::time::advance(REMEMBERED_FOR).await;
        assert!(!refused.contains("pid"));
    }
}
