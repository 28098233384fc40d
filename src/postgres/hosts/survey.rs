//! Asking every host for its timeline before a primary is trusted.
//!
//! An old primary does not know that it has been replaced. Only its successor can tell, and any
//! login there is enough, since the dialer notes every timeline that it meets.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Connected, Dialer, Search};
use crate::pool::{Link, backoff};
use crate::postgres::connect::transport::Address;
use crate::postgres::connection::Session;

/// No connection to a primary is lent on older answers.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
/// A busy pool asks again in the background this soon, so that its callers never wait.
const RENEW_AFTER: Duration = Duration::from_secs(8);
/// A new connection may follow a fault, so it needs fresh answers. A burst of dials shares them.
const FRESH_FOR_A_DIAL: Duration = Duration::from_secs(1);

/// When one host was last asked.
#[derive(Clone, Default)]
pub(super) struct Asked {
    /// With the era of that login, since `reset()` forgets the answer.
    last: Option<(u64, Instant)>,
    /// How many logins in a row have timed out.
    timeouts: usize,
    visit: Option<Visit>,
}

/// A login that only asks. It has a task of its own, which all callers share.
#[derive(Clone)]
struct Visit {
    era: u64,
    /// From then on the host counts as silent. A later answer is still noted.
    wait_until: Instant,
    deadline: Instant,
    ended: CancellationToken,
}

impl Asked {
    pub(super) fn note(&mut self, era: u64, timed_out: bool) {
        self.last = self.last.max(Some((era, Instant::now())));
        self.timeouts = if timed_out { self.timeouts + 1 } else { 0 };
    }

    fn is_within(&self, age: Duration, era: u64, now: Instant) -> bool {
        (self.last).is_some_and(|(then, at)| then >= era && now - at <= age)
            || (self.under_way(era, now)).is_some_and(|visit| now >= visit.wait_until)
    }

    fn under_way(&self, era: u64, now: Instant) -> Option<&Visit> {
        // Its task notes the result just after the deadline, unless its runtime is blocked.
        let is_alive =
            |visit: &Visit| !visit.ended.is_cancelled() && now - visit.deadline < TRUSTED_FOR;
        (self.visit.as_ref()).filter(|visit| visit.era >= era && is_alive(visit))
    }

    fn begin_visit(&mut self, link: &Link, now: Instant) -> Visit {
        let config = &link.config;
        // A host that stays silent must not cost the whole wait each time.
        let wait = match self.timeouts {
            0 => config.check_timeout,
            _ => config.overdue_after(),
        };
        let limit = backoff::login_limit(config, self.timeouts);
        let visit = Visit {
            era: link.era,
            wait_until: now + wait.min(config.connect_timeout / 2),
            deadline: now + limit,
            ended: CancellationToken::new(),
        };
        self.visit.insert(visit).clone()
    }
}

impl Dialer {
    /// Whether the connection can be lent without a survey. Only a primary of known timeline needs one.
    pub fn is_trusted(&self, session: &Session, now: Instant) -> bool {
        let (server, era) = (session.server(), session.link().era);
        server.lineage().is_none() || {
            let memory = self.memory.lock();
            (memory.asked.iter()).all(|asked| asked.is_within(TRUSTED_FOR, era, now))
                && !memory.timelines.leads_to_superseded(server, session.host())
        }
    }

    /// Asks the hosts whose answers are out of date, or soon will be.
    pub async fn survey(self: &Arc<Self>, link: &Link) {
        self.ask_hosts(link, RENEW_AFTER, None).await;
    }

    /// The same for a session that has just logged in.
    pub(super) async fn survey_after_login(self: &Arc<Self>, session: &Session) {
        let server = session.server();
        if server.lineage().is_some() {
            // A successor may have been promoted while this server was down.
            let age = FRESH_FOR_A_DIAL.min(server.uptime().unwrap_or(Duration::MAX));
            self.ask_hosts(session.link(), age, Some(session)).await;
        }
    }

    async fn ask_hosts(self: &Arc<Self>, link: &Link, age: Duration, answered: Option<&Session>) {
        let (now, mut visits, mut new_visits) = (Instant::now(), Vec::new(), Vec::new());
        for (host, asked) in self.memory.lock().asked.iter_mut().enumerate() {
            if asked.is_within(age, link.era, now) {
                continue;
            }
            visits.push(asked.under_way(link.era, now).cloned().unwrap_or_else(|| {
                let visit = asked.begin_visit(link, now);
                new_visits.push((host, visit.clone()));
                visit
            }));
        }
        for (host, visit) in new_visits {
            let answered = answered.filter(|session| session.host() == host);
            let except = answered.map(|session| session.address().clone());
            tokio::spawn(self.clone().visit(host, except, link.sibling(), visit));
        }
        let waits = (visits.iter()).map(|it| timeout_at(it.wait_until, it.ended.cancelled()));
        join_all(waits).await;
    }

    fn visit(
        self: Arc<Self>,
        host: usize,
        except: Option<Address>,
        link: Arc<Link>,
        visit: Visit,
    ) -> impl Future<Output = ()> {
        // Made here, since a runtime that ends may drop the task unpolled.
        let ends = visit.ended.drop_guard();
        async move {
            let search = Search {
                dialer: &self,
                link: &link,
                deadline: visit.deadline,
                why_unfit: &|_| None,
            };
            let deadline = search.deadline_for_host();
            (search.visit_every_address(host, except, Connected::close)).await;
            let timed_out = Instant::now() >= deadline;
            self.memory.lock().asked[host].note(link.era, timed_out);
            drop(ends);
        }
    }
}
