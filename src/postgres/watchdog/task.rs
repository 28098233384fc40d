//! The watchdog's task.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::orphans::Orphan;
use super::watch::{SECOND_LOOK, Watch};
use super::{Watchdog, abort_superseded};
use crate::backend::ConnectError;
use crate::pool::{Link, Needs, Writes, backoff};
use crate::postgres::connection::Identity;
use crate::postgres::hosts::{Connected, Search};
use crate::verdict::{Action, reason};

const TICK: Duration = Duration::from_millis(250);
/// A short loan on a replaced primary may end by itself, since cutting a statement leaves its
/// outcome unknown.
const LAST_LOAN: Duration = Duration::from_secs(1);

pub(super) struct WatchdogTask {
    pub(super) watchdog: Arc<Watchdog>,
    /// That of the newest connection, for the pool's settings.
    pub(super) link: Arc<Link>,
    pub(super) watches: Vec<Watch>,
    pub(super) hosts: Vec<Contact>,
    searches: usize,
    next_search: Instant,
    next_inquiry: Instant,
}

/// Signs of life from one host.
pub(super) struct Contact {
    answers: u64,
    pub(super) last_heard: Instant,
    /// Dials since then that got no answer at all.
    pub(super) unanswered: usize,
    /// Inquiries in a row that ran out of time.
    pub(super) failures: usize,
    /// The task that ends its lost backends.
    pub(super) pursuit: Option<JoinHandle<()>>,
}

impl WatchdogTask {
    pub(super) fn new(watchdog: Arc<Watchdog>, link: Arc<Link>) -> Self {
        let now = Instant::now();
        let contact = |_| Contact {
            answers: 0,
            last_heard: now,
            unanswered: 0,
            failures: 0,
            pursuit: None,
        };
        Self {
            hosts: watchdog
                .dialer
                .hosts_in_order()
                .into_iter()
                .map(contact)
                .collect(),
            watchdog,
            link,
            watches: Vec::new(),
            searches: 0,
            next_search: now,
            next_inquiry: now,
        }
    }

    pub(super) async fn run(mut self) {
        while self.take_over() {
            self.pursue_orphans();
            Box::pin(self.run_admin_requests()).await;
            let now = Instant::now();
            let primary_is_busy = self.look(now);
            let due = self.watches.iter().find(|watch| watch.is_due(now));
            if let Some(host) = due.map(|watch| watch.session.host())
                && now >= self.next_inquiry
            {
                Box::pin(self.inquire(host)).await;
                self.next_inquiry = Instant::now() + SECOND_LOOK;
            }
            if !self.watchdog.dialer.wants_writable() {
                self.searches = 0;
            } else if now >= self.next_search {
                Box::pin(self.seek_writable()).await;
            }
            if primary_is_busy {
                self.watchdog.dialer.survey(&self.link.renewed()).await;
            }
            if self.watchdog.dialer.readmit_servers(now) {
                self.watchdog.replace(|_| true);
            }
            self.watchdog.reset_if_superseded();
            self.end_loans_on_superseded();
            let _ = timeout(TICK, self.watchdog.request_added.notified()).await;
        }
    }

    /// Takes over new connections, and lets go of ended ones. False when nothing is left to do.
    fn take_over(&mut self) -> bool {
        let new = std::mem::take(&mut self.watchdog.roster.lock().unwatched);
        for session in new {
            self.link = session.link().clone();
            self.watches.push(Watch::new(session));
        }
        let ended = self
            .watches
            .extract_if(.., |watch| watch.session.has_ended());
        let orphans: Vec<_> = ended
            .filter_map(|watch| Orphan::of(&watch.session))
            .collect();
        // Asked first, since a pursuit puts its orphans back on the list as it ends.
        let is_pursuing = self.hosts.iter().any(Contact::is_pursuing);
        // The pool's backend holds the only other lasting reference.
        let pool_exists = Arc::strong_count(&self.watchdog) > 1;
        let mut roster = self.watchdog.roster.lock();
        roster.orphans.extend(orphans);
        let is_needed = is_pursuing
            || !self.watches.is_empty()
            || !roster.unwatched.is_empty()
            || !roster.requests.is_empty()
            || (roster.orphans.iter()).any(|orphan| orphan.needs_task(pool_exists));
        if !is_needed {
            roster.task = None;
        }
        is_needed
    }

    /// Notes every sign of life. Returns whether a primary of known timeline is in use.
    pub(super) fn look(&mut self, now: Instant) -> bool {
        let dialer = &self.watchdog.dialer;
        for (host, contact) in self.hosts.iter_mut().enumerate() {
            let answers = dialer.answers(host);
            if std::mem::replace(&mut contact.answers, answers) != answers {
                contact.heard(now);
            }
        }
        let mut primary_is_busy = false;
        for watch in &mut self.watches {
            let heard = watch.look(now);
            let session = &watch.session;
            if heard {
                self.hosts[session.host()].heard(now);
            }
            let is_second_choice = dialer.prefers_standby()
                && session.link().needs == Needs::Nothing
                && !session.server().standby;
            if heard && is_second_choice {
                (self.watchdog)
                    .seek_better_replica(session, Duration::MAX, |server, _| server.standby);
            }
            // A borrower may write at any moment, however long it has been silent.
            primary_is_busy |=
                (heard || session.is_borrowed()) && session.server().lineage().is_some();
        }
        primary_is_busy
    }

    /// A connection of the watchdog's own. It is dialed afresh for each question, since an older
    /// one could be cut off too, or lead to a former server.
    pub(super) async fn dial(
        &self,
        hosts: &[usize],
        deadline: Instant,
        why_unfit: &(dyn Fn(&Identity) -> Option<&'static str> + Sync),
    ) -> Result<Connected, ConnectError> {
        let search = Search {
            dialer: &self.watchdog.dialer,
            link: &self.link.renewed(),
            deadline,
            why_unfit,
        };
        search.among(hosts).await
    }

    /// Whatever a borrower wrote there from now on would be acknowledged, and lost.
    fn end_loans_on_superseded(&mut self) {
        for watch in &mut self.watches {
            if self.watchdog.dialer.is_superseded(watch.session.server())
                && (watch.superseded_at.get_or_insert_with(Instant::now)).elapsed() >= LAST_LOAN
            {
                abort_superseded(&watch.session);
            }
        }
    }

    async fn seek_writable(&mut self) {
        if !self
            .watchdog
            .dialer
            .find_writable(&self.link.renewed())
            .await
        {
            self.next_search = Instant::now() + backoff::delay(&self.link.config, self.searches);
            self.searches += 1;
            return;
        }
        for Watch { session, .. } in &self.watches {
            if session.server().read_only {
                session.link().note(Writes::Possible);
                session.link().report(Action::Reset, reason::ROLE_CHANGE);
            }
        }
    }
}

impl Contact {
    pub(super) fn is_pursuing(&self) -> bool {
        (self.pursuit.as_ref()).is_some_and(|task| !task.is_finished())
    }

    fn heard(&mut self, now: Instant) {
        (self.last_heard, self.unanswered) = (now, 0);
    }
}
