//! Which of a pool's servers its reads had better avoid.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::{Connected, Dialer, Search};
use crate::pool::{Link, backoff};
use crate::postgres::connect::settings::Target;
use crate::postgres::connection::{Identity, Session};
use crate::postgres::queries::PROGRESS;

/// After this a server gets connections again, and the reads show whether it has recovered.
const PASSED_OVER_FOR: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Whether a server would do, given its answer to [`PROGRESS`] if it has one.
pub(crate) type Criterion<'a> = dyn Fn(&Identity, Option<&str>) -> bool + Sync + 'a;

#[derive(Default)]
pub(super) struct Replicas {
    /// By their start times, since one address can lead to several.
    passed_over: Vec<i64>,
    /// When those get connections again.
    until: Option<Instant>,
    /// Connections have been moved off a standby meanwhile.
    is_lopsided: bool,
    /// Comparisons in a row that have moved no connection.
    in_vain: usize,
}

impl Replicas {
    pub(super) fn avoids_any(&self) -> bool {
        !self.passed_over.is_empty()
    }

    pub(super) fn forget(&mut self) {
        self.passed_over.clear();
    }
}

impl Dialer {
    pub fn prefers_standby(&self) -> bool {
        self.options.settings.target == Some(Target::PreferStandby)
    }

    pub fn has_several_hosts(&self) -> bool {
        self.options.settings.hosts.len() > 1
    }

    pub fn is_passed_over(&self, server: &Identity) -> bool {
        let is_listed = |started| self.memory.lock().replicas.passed_over.contains(&started);
        server.started().is_some_and(is_listed)
    }

    /// Logs in at every address. If any server will do, the others are passed over for a while. So
    /// is the `suspect`, unless it is among the good ones: a load balancer may hide it.
    pub async fn compare_servers(
        &self,
        link: &Link,
        suspect: Option<i64>,
        will_do: &Criterion<'_>,
    ) {
        let search = Search {
            dialer: self,
            link,
            deadline: Instant::now() + link.config.check_timeout,
            why_unfit: &|_| None,
        };
        let target = self.options.settings.target;
        let judge = |own: Connected| async move {
            let row = timeout_at(search.deadline, own.session.ask_row(PROGRESS)).await;
            let (row, server) = (row.ok().and_then(Result::ok), own.session.server().clone());
            own.close().await;
            let is_allowed = target.is_none_or(|target| target.why_unfit(&server).is_none());
            Some((
                server.started()?,
                is_allowed && will_do(&server, row?.text(0)),
            ))
        };
        let hosts = self.hosts_in_order().into_iter();
        let visits =
            join_all(hosts.map(|host| search.visit_every_address(host, None, judge))).await;
        let verdicts: Vec<_> = visits.into_iter().flatten().flatten().collect();
        if verdicts.iter().any(|&(_, is_good)| is_good) {
            let met = verdicts.iter().map(|&(started, _)| started).chain(suspect);
            let replicas = &mut self.memory.lock().replicas;
            replicas.passed_over = met.filter(|&it| !verdicts.contains(&(it, true))).collect();
            replicas
                .until
                .get_or_insert(Instant::now() + PASSED_OVER_FOR);
        }
    }

    /// Notes the servers of the connections that a comparison has moved, and returns the pause until
    /// the next. Each costs every server a login, and connections must not swing to and fro.
    pub fn note_moved(&self, moved: &[Arc<Session>]) -> Duration {
        let replicas = &mut self.memory.lock().replicas;
        replicas.is_lopsided |= moved.iter().any(|session| session.server().standby);
        if !moved.is_empty() {
            replicas.in_vain = 0;
            return LONGEST_PAUSE;
        }
        replicas.in_vain += 1;
        backoff::doubling(SHORTEST_PAUSE, LONGEST_PAUSE, replicas.in_vain)
    }

    /// Takes back the servers whose time is up. True if the pool's connections should now be spread
    /// over them again.
    pub fn readmit_servers(&self, now: Instant) -> bool {
        let replicas = &mut self.memory.lock().replicas;
        if replicas.until.take_if(|until| *until <= now).is_none() {
            return false;
        }
        replicas.forget();
        std::mem::take(&mut replicas.is_lopsided) && self.options.settings.shuffle_hosts
    }
}
