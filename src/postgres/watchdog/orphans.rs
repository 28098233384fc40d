//! Ending the backends of lost connections, whose locks would block the rerun and everyone else.

use std::sync::Arc;
use std::time::Duration;

use scopeguard::guard;
use tokio::time::{Instant, timeout};

use super::Watchdog;
use super::evidence::weigh;
use super::signal::{Signal, look_and_signal};
use super::task::WatchdogTask;
use super::watch::SECOND_LOOK;
use crate::pool::{Link, backoff};
use crate::postgres::connection::{Identity, Session, Signalled};
use crate::postgres::hosts::{Connected, Search};
use crate::postgres::protocol::CommitRisk;
use crate::shield::info;

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A host may lead to another server for good, or hide the backend. After this many such logins the
/// next waits until the pool dials anyway, so that an idle pool lets its database pause.
const BLIND_LOGINS: usize = 8;

/// A backend whose connection the pool has given up on. It is kept until it is known to be gone.
pub(super) struct Orphan {
    host: usize,
    backend: Identity,
    risk: CommitRisk,
    since: Instant,
    tries: usize,
    blind_logins: usize,
    retry_at: Instant,
    /// How many dials the host had answered by the end of the last try.
    answers: u64,
}

impl Orphan {
    /// For a session that has ended.
    pub(super) fn of(session: &Session) -> Option<Self> {
        let since = session.stranded_since()?;
        Some(Self {
            host: session.host(),
            backend: session.server().clone(),
            risk: session.commit_risk(),
            since,
            tries: 0,
            blind_logins: 0,
            retry_at: since,
            answers: 0,
        })
    }

    /// Whether the task must run for its sake. After the pool is dropped it gets only a first try.
    pub(super) fn needs_task(&self, pool_exists: bool) -> bool {
        self.tries == 0 || pool_exists && self.blind_logins < BLIND_LOGINS
    }

    fn is_due(&self, answers: u64, now: Instant) -> bool {
        now >= self.retry_at && (self.blind_logins < BLIND_LOGINS || answers != self.answers)
    }

    /// Returns whether the backend is gone.
    async fn terminate(&mut self, own: &Connected) -> bool {
        let server = own.session.server();
        if !server.hosts(&self.backend) {
            self.blind_logins += 1;
            return server.is_restart_of(&self.backend)
                || weigh(&self.backend, server, None).is_some();
        }
        let signal = Signal::Terminate(self.since.elapsed());
        let signalled = look_and_signal(own, &self.backend, self.risk, signal).await;
        if signalled == Some(Signalled::Sent) {
            info!(
                pool = own.session.config().name,
                pid = self.backend.pid,
                "ended the backend of a lost connection"
            );
        }
        self.blind_logins += usize::from(signalled.is_none() && !own.client.is_closed());
        matches!(signalled, Some(Signalled::Sent | Signalled::Gone))
    }
}

impl WatchdogTask {
    /// Each host gets a task, so that one which stays silent holds up nothing else.
    pub(super) fn pursue_orphans(&mut self) {
        for (host, contact) in self.hosts.iter_mut().enumerate() {
            if contact.is_pursuing() {
                continue;
            }
            let (answers, now) = (self.watchdog.dialer.answers(host), Instant::now());
            let mut roster = self.watchdog.roster.lock();
            let orphans = &mut roster.orphans;
            // They share a login. Apart, each one's would make the others due for ever.
            if (orphans.iter()).any(|orphan| orphan.host == host && orphan.is_due(answers, now)) {
                let due = orphans.extract_if(.., |it| it.host == host).collect();
                drop(roster);
                let pursuit = pursue(self.watchdog.clone(), self.link.renewed(), host, due);
                contact.pursuit = Some(tokio::spawn(pursuit));
            }
        }
    }
}

fn pursue(
    watchdog: Arc<Watchdog>,
    link: Link,
    host: usize,
    orphans: Vec<Orphan>,
) -> impl Future<Output = ()> {
    let dialer = watchdog.dialer.clone();
    let tries = orphans.iter().map(|orphan| orphan.tries).max();
    let limit = backoff::login_limit(&link.config, tries.unwrap_or(0));
    // Those that are left go back on the list, even if this task's runtime ends.
    let mut orphans = guard(orphans, move |left| {
        watchdog.roster.lock().orphans.extend(left)
    });
    async move {
        let search = Search {
            dialer: &dialer,
            link: &link,
            deadline: Instant::now() + limit,
            why_unfit: &|_| None,
        };
        if let Ok(own) = search.among(&[host]).await {
            let terminate_all = async {
                for at in (0..orphans.len()).rev() {
                    if orphans[at].terminate(&own).await {
                        orphans.swap_remove(at);
                    }
                }
            };
            let _ = timeout(limit, terminate_all).await;
            own.close().await;
        }
        // A former primary may never answer again, and its locks block nobody.
        orphans.retain(|orphan| !dialer.is_superseded(&orphan.backend));
        for orphan in orphans.iter_mut() {
            let pause = backoff::doubling(SECOND_LOOK, LONGEST_PAUSE, orphan.tries);
            orphan.retry_at = Instant::now() + pause;
            orphan.tries += 1;
            orphan.answers = dialer.answers(host);
        }
    }
}
