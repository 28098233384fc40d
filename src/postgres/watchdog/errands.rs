//! What others ask the patrol to do at a server. All errands to one host share a connection, so a
//! storm of them never opens more than one.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::Watchdog;
use super::patrol::Patrol;
use super::signal::{Signal, look_and_signal};
use super::watch::SECOND_LOOK;
use crate::pool::{backoff, patiently};
use crate::postgres::dial::Connected;
use crate::postgres::meaning::Identity;
use crate::postgres::session::{Session, Signalled};
use crate::postgres::wire::Stake;
use crate::shield::info;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Errand {
    session: Arc<Session>,
    task: Task,
}

/// An errand that cannot be run is dropped, and its sender with it.
pub(super) enum Task {
    /// Where the backend cannot be looked at, the answer is what its server is like now.
    Cancel(oneshot::Sender<Result<Signalled, Identity>>),
    /// Who is at the session's host now?
    Identify(oneshot::Sender<Identity>),
}

/// A backend whose connection the pool has given up on. Its locks would block the rerun.
pub(super) struct Orphan {
    host: usize,
    backend: Identity,
    stake: Stake,
    since: Instant,
    tries: usize,
    retry_at: Instant,
    /// How many dials the host had answered when ours failed. The next try waits for one more.
    answers: Option<u64>,
}

impl Orphan {
    /// For a session that has ended.
    pub(super) fn of(session: &Session) -> Option<Self> {
        let since = session.stranded_since()?;
        Some(Self {
            host: session.host(),
            backend: session.server().clone(),
            stake: session.stake(),
            since,
            tries: 0,
            retry_at: since,
            answers: None,
        })
    }
}

impl Watchdog {
    /// `None` if the errand was not run within `check_timeout`.
    pub(super) async fn send_errand<T>(
        self: &Arc<Self>,
        session: &Arc<Session>,
        task: impl FnOnce(oneshot::Sender<T>) -> Task,
    ) -> Option<T> {
        let (tell, answer) = oneshot::channel();
        {
            let mut roster = self.roster.lock();
            roster.errands.push(Errand {
                session: session.clone(),
                task: task(tell),
            });
            self.ensure_patrol(&mut roster, session);
        }
        self.errand_added.notify_one();
        patiently(session.config().check_timeout, answer)
            .await?
            .ok()
    }

    /// Whether the server has gone, restarted or turned read-only since the session opened. For one
    /// that is itself unfit for questions, as after a refused COPY. `None` if no server answers.
    pub async fn has_server_changed(self: &Arc<Self>, session: &Arc<Session>) -> Option<bool> {
        let now = self.send_errand(session, Task::Identify).await?;
        Some(now.read_only || now.started() != session.server().started())
    }
}

impl Patrol {
    pub(super) async fn run_errands(&self) {
        for host in 0..self.hosts.len() {
            let (answers, now) = (self.watchdog.dialer.answers(host), Instant::now());
            let is_due = |orphan: &Orphan| {
                orphan.host == host && now >= orphan.retry_at && orphan.answers != Some(answers)
            };
            let (errands, orphans): (Vec<_>, Vec<_>) = {
                let roster = &mut *self.watchdog.roster.lock();
                let errands = roster
                    .errands
                    .extract_if(.., |errand| errand.session.host() == host);
                (
                    errands.collect(),
                    roster
                        .orphans
                        .extract_if(.., |orphan| is_due(orphan))
                        .collect(),
                )
            };
            if !errands.is_empty() || !orphans.is_empty() {
                self.visit(host, errands, orphans).await;
            }
        }
    }

    async fn visit(&self, host: usize, errands: Vec<Errand>, mut orphans: Vec<Orphan>) {
        let config = &self.link.config;
        let tries = orphans
            .iter()
            .map(|orphan| orphan.tries)
            .max()
            .unwrap_or_default();
        let limit = backoff::doubling(config.check_timeout, config.connect_timeout, tries);
        let mut answers = None;
        match self.dial(&[host], Instant::now() + limit, &|_| None).await {
            Ok(own) => {
                let work = async {
                    for errand in errands {
                        errand.run(&own).await;
                    }
                    for at in (0..orphans.len()).rev() {
                        if self.terminate(&orphans[at], &own).await != Some(Signalled::Spared) {
                            orphans.swap_remove(at);
                        }
                    }
                };
                let _ = timeout(limit, work).await;
                own.close().await;
            }
            Err(_) => answers = Some(self.watchdog.dialer.answers(host)),
        }
        for orphan in &mut orphans {
            orphan.retry_at =
                Instant::now() + backoff::doubling(SECOND_LOOK, LONGEST_PAUSE, orphan.tries);
            orphan.tries += 1;
            orphan.answers = answers;
        }
        self.watchdog.roster.lock().orphans.extend(orphans);
    }

    async fn terminate(&self, orphan: &Orphan, own: &Connected) -> Option<Signalled> {
        if !own.session.server().hosts(&orphan.backend) {
            return None;
        }
        let signal = Signal::Terminate(orphan.since.elapsed());
        let signalled = look_and_signal(own, &orphan.backend, orphan.stake, signal).await;
        if signalled == Some(Signalled::Sent) {
            info!(
                pool = self.link.config.name,
                pid = orphan.backend.pid,
                "ended the backend of a lost connection"
            );
        }
        signalled
    }
}

impl Errand {
    async fn run(self, own: &Connected) {
        let (server, backend) = (own.session.server(), self.session.server());
        match self.task {
            Task::Identify(tell) => _ = tell.send(server.clone()),
            // If the sender has stopped waiting, a cancel now could hit a later statement.
            Task::Cancel(tell) if tell.is_closed() || !server.hosts(backend) => {}
            Task::Cancel(tell) => {
                let may_have_hit = server.synchronous.then(|| self.session.distrust_commits());
                let signalled =
                    look_and_signal(own, backend, self.session.stake(), Signal::Cancel).await;
                if let Some(mut may_have_hit) = may_have_hit {
                    *may_have_hit = signalled.is_none_or(|done| done == Signalled::Sent);
                }
                let _ = tell.send(signalled.ok_or_else(|| server.clone()));
            }
        }
    }
}
