//! What others ask the patrol to do at a server. All errands to one host share a connection, so a
//! storm of them never opens more than one.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::Watchdog;
use super::patrol::Patrol;
use super::signal::{Signal, look_and_signal};
use crate::pool::patiently;
use crate::postgres::dial::Connected;
use crate::postgres::meaning::Identity;
use crate::postgres::session::{Session, Signalled};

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
            let errands: Vec<_> = (self.watchdog.roster.lock().errands)
                .extract_if(.., |errand| errand.session.host() == host)
                .collect();
            if !errands.is_empty() {
                self.visit(host, errands).await;
            }
        }
    }

    async fn visit(&self, host: usize, errands: Vec<Errand>) {
        let limit = self.link.config.check_timeout;
        if let Ok(own) = self.dial(&[host], Instant::now() + limit, &|_| None).await {
            let work = async {
                for errand in errands {
                    errand.run(&own).await;
                }
            };
            let _ = timeout(limit, work).await;
            own.close().await;
        }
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
