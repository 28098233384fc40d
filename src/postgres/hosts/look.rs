//! Where a new connection would go. One login answers all who ask at about the same time.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::Dialer;
use crate::pool::{Link, Needs};
use crate::postgres::connection::Identity;

/// The latest for each need. The lock is held for the length of a login.
pub(super) type Looks = Mutex<HashMap<Needs, Look>>;

pub(super) struct Look {
    began: Instant,
    found: Option<(usize, Identity)>,
}

impl Dialer {
    /// The host and the server of a login that began after `since`. `None` if that failed.
    pub async fn look(self: &Arc<Self>, link: &Link, since: Instant) -> Option<(usize, Identity)> {
        let limit = link.config.connect_timeout;
        let mut looks = timeout(limit, self.looks.lock()).await.ok()?;
        if let Some(look) = looks.get(&link.needs).filter(|look| look.began > since) {
            return look.found.clone();
        }
        let (began, mut found) = (Instant::now(), None);
        if let Ok(own) = self.find_server(&link.renewed(), began + limit).await {
            found = Some((own.session.host(), own.session.server().clone()));
            own.close().await;
        }
        let look = Look {
            began,
            found: found.clone(),
        };
        looks.insert(link.needs, look);
        found
    }
}
