//! Moving a pool's connections to a better replica.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Watchdog;
use crate::pool::Needs;
use crate::postgres::connection::{Identity, Session};
use crate::shield::info;
use crate::verdict::Action;

/// Healthy replicas differ by a moment, which is no reason to put all the load on the quickest.
const GRACE: Duration = Duration::from_millis(250);

impl Watchdog {
    /// The session's server will not do, and has had `for_long` to get there. If another will, the
    /// pool's connections move to it. This happens in the background, and not too often.
    pub fn seek_better_replica(
        self: &Arc<Self>,
        session: &Session,
        for_long: Duration,
        will_do: impl Fn(&Identity, Option<&str>) -> bool + Send + Sync + 'static,
    ) {
        let grace = GRACE.saturating_sub(for_long);
        // Behind one name, another login could not tell whether this server has caught up since.
        if !grace.is_zero() && !self.dialer.has_several_hosts() {
            return;
        }
        let server = session.server();
        let suspect = (server.started()).filter(|_| grace.is_zero() && !server.shares_backend());
        drop(self.comparison.start(|| {
            let (watchdog, link) = (self.clone(), session.link().renewed());
            async move {
                sleep(grace).await;
                (watchdog.dialer.compare_servers(&link, suspect, &will_do)).await;
                let moved = watchdog.replace(|server| watchdog.dialer.is_passed_over(server));
                if !moved.is_empty() {
                    info!(pool = link.config.name, "moving to a better replica");
                }
                watchdog.dialer.note_moved(&moved)
            }
        }));
    }

    /// Has the pool replace its connections to these servers, and returns them.
    pub(super) fn replace(&self, is_to_leave: impl Fn(&Identity) -> bool) -> Vec<Arc<Session>> {
        let mut sessions = self.sessions();
        sessions.retain(|session| {
            let link = session.link();
            link.needs == Needs::Nothing
                && link.close_reason().is_none()
                && is_to_leave(session.server())
        });
        for session in &sessions {
            session.link().mark_for_close("better_replica");
            session.link().report(Action::Keep, "better_replica");
        }
        sessions
    }
}
