//! Asking about silent connections.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::evidence::{Activity, Evidence, weigh};
use super::task::WatchdogTask;
use super::watch::SECOND_LOOK;
use crate::backend::{ConnectError, DialFailure};
use crate::pool::backoff;
use crate::postgres::connection::{Identity, Session};
use crate::postgres::hosts::Connected;
use crate::postgres::queries::{ACTIVITY, PGPOOL};
use crate::shield::warn;
use crate::verdict::{Action, reason};

const UNANSWERED_DIALS: usize = 3;

struct Answer {
    server: Identity,
    activity: Option<Vec<Activity>>,
}

impl WatchdogTask {
    /// Asks every host about the silent connections to `host`, and ends those that are dead.
    pub(super) async fn inquire(&mut self, host: usize) {
        let config = self.link.config.clone();
        let limit = backoff::login_limit(&config, self.hosts[host].failures);
        let began = Instant::now();
        let answers_before = self.watchdog.dialer.answers(host);
        let answer = self.ask_every_host(host, limit).await;
        let timed_out = answer
            .as_ref()
            .is_err_and(|error| error.reason == DialFailure::Timeout);
        let unanswered = timed_out && self.watchdog.dialer.answers(host) == answers_before;
        let contact = &mut self.hosts[host];
        contact.failures = if timed_out { contact.failures + 1 } else { 0 };
        contact.unanswered += usize::from(unanswered);

        // A connection that has had a reply meanwhile is no longer suspect.
        let now = Instant::now();
        self.look(now);
        let contact = &self.hosts[host];
        let dead_for = if contact.unanswered >= UNANSWERED_DIALS {
            now - contact.last_heard
        } else {
            Duration::ZERO
        };
        let on_host = self
            .watches
            .iter_mut()
            .filter(|watch| watch.session.host() == host);
        for watch in on_host.filter(|watch| watch.is_suspect(began)) {
            let evidence = (answer.as_ref().ok()).and_then(|answer| {
                weigh(
                    watch.session.server(),
                    &answer.server,
                    answer.activity.as_deref(),
                )
            });
            let silent_for = watch.silent_for(now);
            let (reason, finding) = match watch.consider(evidence, now) {
                Some(Evidence::Superseded) => {
                    (reason::ROLE_CHANGE, "another server has been promoted")
                }
                Some(Evidence::BackendGone) => {
                    (reason::SILENT, "the server no longer has this session")
                }
                Some(Evidence::BackendWaiting { .. }) => (
                    reason::SILENT,
                    "the server is waiting for us: something between is dropping data",
                ),
                None if dead_for.min(silent_for) >= config.silence_timeout => (
                    reason::SILENT,
                    "the server answers nothing, not even new connections",
                ),
                None => {
                    if unanswered {
                        watch.ask_again_soon(now);
                    }
                    continue;
                }
            };
            abort(
                &watch.session,
                reason,
                &format!("no reply for {silent_for:.1?}, and {finding}"),
            );
        }
    }

    /// The answer of another host where that knows better, and else that of `host`.
    async fn ask_every_host(&self, host: usize, limit: Duration) -> Result<Answer, ConnectError> {
        // A frozen host takes the whole limit, and a promotion may come at any time during it.
        let others_meanwhile = async {
            loop {
                sleep(SECOND_LOOK).await;
                if let Some(answer) = self.ask_others(host).await {
                    return answer;
                }
            }
        };
        let hosts = [host];
        let own = tokio::select! {
            own = self.ask(&hosts, limit, &|_| None) => own,
            answer = others_meanwhile => return Ok(answer),
        };
        self.ask_others(host).await.map_or(own, Ok)
    }

    /// Another host can tell if it was promoted, or is another way to the same server.
    async fn ask_others(&self, host: usize) -> Option<Answer> {
        let mut others = self.watchdog.dialer.hosts_in_order();
        others.retain(|&other| other != host);
        if others.is_empty() {
            return None;
        }
        let why_unfit = |other: &Identity| {
            let sessions = self.watches.iter().map(|watch| &watch.session);
            let mut ours = sessions
                .filter(|session| session.host() == host)
                .map(|session| session.server());
            let can_tell =
                ours.any(|ours| other.supersedes(ours) || other.started() == ours.started());
            (!can_tell).then_some("it knows nothing of these connections")
        };
        self.ask(&others, self.link.config.check_timeout, &why_unfit)
            .await
            .ok()
    }

    async fn ask(
        &self,
        hosts: &[usize],
        limit: Duration,
        why_unfit: &(dyn Fn(&Identity) -> Option<&'static str> + Sync),
    ) -> Result<Answer, ConnectError> {
        let deadline = Instant::now() + limit;
        let own = self.dial(hosts, deadline, why_unfit).await?;
        let server = own.session.server().clone();
        let activity = timeout_at(deadline, self.activity(&own)).await;
        own.close().await;
        let activity = activity.ok().flatten();
        Ok(Answer { server, activity })
    }

    async fn activity(&self, Connected { session, .. }: &Connected) -> Option<Vec<Activity>> {
        if !session.server().is_traceable() {
            return None;
        }
        let rows = session.ask(ACTIVITY).await.ok()??;
        let backends = rows.iter().map(|row| Activity {
            pid: row.parse(0).unwrap_or_default(),
            waits_for_client: row.flag(1) == Some(true),
            state_change: row.parse(2).unwrap_or_default(),
            started: row.parse(3),
        });
        let backends: Vec<_> = backends.collect();
        let is_suspect = |backend: &Activity| {
            let mut watches = self.watches.iter();
            watches.any(|watch| {
                watch.session.server().pid == backend.pid && watch.is_suspect(Instant::now())
            })
        };
        // pgpool-II leaves the primary's backend waiting while a standby runs the statement. Any
        // other server logs an error for the question, so it is put only when it matters.
        if (backends.iter()).any(|backend| backend.waits_for_client && is_suspect(backend))
            && session.ask(PGPOOL).await.ok()?.is_some()
        {
            return None;
        }
        // A list without the asking backend is incomplete, so it cannot show that another is gone.
        let has_own = (backends.iter()).any(|backend| backend.pid == session.server().pid);
        has_own.then_some(backends)
    }
}

fn abort(session: &Session, reason: &'static str, why: &str) {
    warn!(
        pool = session.config().name,
        reason, why, "ending a silent connection"
    );
    session.link().report(Action::Reset, reason);
    session.abort(why);
}
