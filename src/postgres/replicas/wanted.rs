//! The positions that a server must have reached to serve a read.

use std::time::Duration;

use super::position::{Bounds, Position};
use super::samples::{DEFAULT_LAG, Samples};
use crate::pool::{Pool, patiently};
use crate::postgres::backend::PgBackend;

#[derive(Clone, Copy, Default)]
pub(super) struct Wanted {
    pub after: Option<Position>,
    /// Where the primary was `max_lag` ago.
    recent: Option<(Position, Duration)>,
    /// Unless `max_lag` is longer, where it was [`DEFAULT_LAG`] ago. A replica is held to this only as far
    /// as the two can be compared.
    by_default: Option<Position>,
}

impl Wanted {
    pub fn of_primary(bounds: Bounds) -> Self {
        Self {
            after: bounds.after,
            ..Self::default()
        }
    }

    /// `None` if the read has a `max_lag`, and the primary does not give its position within `limit`.
    pub async fn of_replica<B: PgBackend>(
        primary: &Pool<B>,
        bounds: Bounds,
        limit: Duration,
    ) -> Option<Self> {
        let (samples, mut wanted) = (Samples::kept_up(primary), Self::of_primary(bounds));
        if let Some(lag) = bounds.max_lag {
            wanted.recent = Some((patiently(limit, samples.within(lag)).await??, lag));
        }
        if bounds.max_lag.is_none_or(|lag| lag < DEFAULT_LAG) {
            wanted.by_default = samples.older_than(DEFAULT_LAG);
        }
        Some(wanted)
    }

    /// Whether the read has asked for any, so that a server has to prove itself.
    pub fn is_required(&self) -> bool {
        self.after.is_some() || self.recent.is_some()
    }

    pub fn is_any(&self) -> bool {
        self.is_required() || self.by_default.is_some()
    }

    /// `None` if a server that has come this far will do. Else for how long it has at least lacked
    /// what it lacks.
    pub fn lag_of(&self, reached: Position, primarys_timeline: u32) -> Option<Duration> {
        let lacks = |wanted| !reached.covers(wanted, primarys_timeline);
        let recent = self.recent.filter(|&(wanted, _)| lacks(wanted));
        (self.is_past_default(reached).then_some(DEFAULT_LAG))
            .or(recent.map(|(_, lag)| lag / 2))
            .or(self.after.filter(|&it| lacks(it)).map(|_| Duration::ZERO))
    }

    /// Timelines are left out, since a standby may name its old one for minutes after a promotion.
    pub fn is_past_default(&self, reached: Position) -> bool {
        (self.by_default).is_some_and(|wanted| {
            wanted.lineage.cluster == reached.lineage.cluster && reached.lsn < wanted.lsn
        })
    }
}
