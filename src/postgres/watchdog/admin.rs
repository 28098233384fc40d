//! What others ask the task to do at a server. All requests to one host share a connection, so a
//! storm of them never opens more than one.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::Watchdog;
use super::signal::{Signal, look_and_signal};
use super::task::WatchdogTask;
use crate::pool::patiently;
use crate::postgres::connection::{Identity, Session, Signalled};
use crate::postgres::hosts::Connected;

pub(super) struct AdminRequest {
    session: Arc<Session>,
    task: Task,
}

/// A request that cannot be run is dropped, and its sender with it.
pub(super) enum Task {
    /// Where the backend cannot be looked at, the answer is what its server is like now.
    Cancel(oneshot::Sender<Result<Signalled, Identity>>),
    /// Who is at the session's host now?
    Identify(oneshot::Sender<Identity>),
}

impl Watchdog {
    /// `None` if the request was not run within `check_timeout`.
    pub(super) async fn send_admin_request<T>(
        self: &Arc<Self>,
        session: &Arc<Session>,
        task: impl FnOnce(oneshot::Sender<T>) -> Task,
    ) -> Option<T> {
        let (tell, answer) = oneshot::channel();
        {
            let mut roster = self.roster.lock();
            roster.requests.push(AdminRequest {
                session: session.clone(),
                task: task(tell),
            });
            self.ensure_task(&mut roster, session);
        }
        self.request_added.notify_one();
        patiently(session.config().check_timeout, answer)
            .await?
            .ok()
    }

    /// Whether the server has gone, restarted or turned read-only since the session opened. For one
    /// that is itself unfit for questions, as after a refused COPY. `None` if no server answers.
    pub async fn has_server_changed(self: &Arc<Self>, session: &Arc<Session>) -> Option<bool> {
        let now = self.send_admin_request(session, Task::Identify).await?;
        Some(now.read_only || now.started() != session.server().started())
    }
}

impl WatchdogTask {
    pub(super) async fn run_admin_requests(&self) {
        for host in 0..self.hosts.len() {
            let requests: Vec<_> = (self.watchdog.roster.lock().requests)
                .extract_if(.., |request| request.session.host() == host)
                .collect();
            if !requests.is_empty() {
                self.visit(host, requests).await;
            }
        }
    }

    async fn visit(&self, host: usize, requests: Vec<AdminRequest>) {
        let limit = self.link.config.check_timeout;
        if let Ok(own) = self.dial(&[host], Instant::now() + limit, &|_| None).await {
            let work = async {
                for request in requests {
                    request.run(&own).await;
                }
            };
            let _ = timeout(limit, work).await;
            own.close().await;
        }
    }
}

impl AdminRequest {
    async fn run(self, own: &Connected) {
        let (server, backend) = (own.session.server(), self.session.server());
        match self.task {
            Task::Identify(tell) => _ = tell.send(server.clone()),
            // If the sender has stopped waiting, a cancel now could hit a later statement.
            Task::Cancel(tell) if tell.is_closed() || !server.hosts(backend) => {}
            Task::Cancel(tell) => {
                let may_have_hit = server.synchronous.then(|| self.session.distrust_commits());
                let signalled =
                    look_and_signal(own, backend, self.session.commit_risk(), Signal::Cancel).await;
                if let Some(mut may_have_hit) = may_have_hit {
                    *may_have_hit = signalled.is_none_or(|done| done == Signalled::Sent);
                }
                let _ = tell.send(signalled.ok_or_else(|| server.clone()));
            }
        }
    }
}
