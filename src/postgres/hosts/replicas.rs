//! Which of a pool's servers its reads had better avoid.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::{Connected, Dialer, Search};
use crate::pool::{Link, Needs, backoff};
use crate::postgres::connect::settings::Target;
use crate::postgres::connection::Identity;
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
    /// When a better server than those was last found.
    found_at: Option<Instant>,
    /// Comparisons since the last that moved any connection.
    in_vain: usize,
}

impl Replicas {
    pub(super) fn passed_over(&self) -> &[i64] {
        match self.found_at {
            Some(at) if at.elapsed() < PASSED_OVER_FOR => &self.passed_over,
            _ => &[],
        }
    }
}

impl Dialer {
    pub fn prefers_standby(&self) -> bool {
        self.options.settings.target == Some(Target::PreferStandby)
    }

    pub fn has_several_hosts(&self) -> bool {
        self.options.settings.hosts.len() > 1
    }

    pub fn is_passed_over(&self, server: &Identity, needs: Needs) -> bool {
        let is_listed = |started| (self.memory.lock().replicas.passed_over()).contains(&started);
        needs == Needs::Nothing && server.started().is_some_and(is_listed)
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
            replicas.found_at = Some(Instant::now());
        }
    }

    /// Each comparison costs every server a login, so they become rarer while they change nothing.
    pub fn pause_after_comparison(&self, has_moved_any: bool) -> Duration {
        let in_vain = &mut self.memory.lock().replicas.in_vain;
        *in_vain = if has_moved_any { 0 } else { *in_vain + 1 };
        backoff::doubling(SHORTEST_PAUSE, LONGEST_PAUSE, *in_vain)
    }
}
