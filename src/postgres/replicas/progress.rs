//! Asking a server how far it has come, and remembering the answer.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio_postgres::types::PgLsn;

use super::position::Position;
use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Call, Limits, Pool};
use crate::postgres::backend::{PgBackend, Postgres};
use crate::postgres::call::Context;
use crate::postgres::connection::{Lineage, TextRow, timeline_of};
use crate::postgres::protocol::is_of;
use crate::postgres::queries::{BEGIN_READ_COMMITTED, POSITION};

/// Not supported, not allowed or not there, and not in this configuration.
const WITHHELD: [&str; 3] = ["0A", "42", "55"];
/// The longest header of a WAL page. No whole record fits between the shortest one and this.
const PAGE_HEADER: u64 = 40;

impl<B: PgBackend> Pool<B> {
    /// The primary's place in its history. Take it after a commit, from the pool that made it, and
    /// a read [`after`](crate::postgres::Scope::after) it sees that commit. It takes one round
    /// trip.
    ///
    /// It holds the flushed LSN. Where commits may be asynchronous it holds the insert LSN, which
    /// the replicas of an idle primary can take seconds to reach. That is so while
    /// `synchronous_commit` is `off` on the connection that asks, and for good once a scope, a
    /// `SET` or a `SELECT set_config` on this pool has changed it.
    ///
    /// **The pool cannot see a function that turns it off,** nor a setting whose name is a
    /// parameter. For those, use the scope's `set`. An asynchronous commit that it has not seen
    /// counts from its flush, up to three times `wal_writer_delay` later.
    ///
    /// Cancelling it does no harm.
    ///
    /// # Errors
    /// Those of [`get`](Self::get), or [`Statement`](ErrorKind::Statement) if the server is a
    /// standby, or withholds its LSN.
    #[track_caller]
    pub fn position(&self) -> impl Future<Output = Result<Position, Error>> + Send + '_ {
        let call = Call::new("position", Limits::default()).on(self.backend().postgres(), None);
        async move {
            let context = Context::new(self, Limits::default());
            // The default may be SERIALIZABLE, at which a standby could not even say that it is one.
            let sql = format!("{BEGIN_READ_COMMITTED}; {POSITION}; ROLLBACK");
            let row = context.query_row(call, &sql).await.map_err(|error| {
                match error.code().is_some_and(|code| is_of(code, &WITHHELD)) {
                    true => error.within(ErrorKind::Statement, "the server withholds its LSN"),
                    false => error,
                }
            })?;
            Ok(Sample::read(self.backend().postgres(), Some(&row))?.position)
        }
    }
}

/// Where a primary was.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// It covers every commit so far.
    pub position: Position,
    /// What a replica that keeps up has a moment later. `None` if the flush may have stopped in the
    /// middle of a record, as it does at the end of a page.
    pub flushed: Option<Position>,
}

impl Sample {
    /// From the answer to [`POSITION`], unless that was refused.
    pub fn read(primary: &Postgres, row: Option<&TextRow>) -> Result<Self, Error> {
        let refusal = |why| Error::new(ErrorKind::Statement, why).with_outcome(Outcome::NotApplied);
        if row.is_some_and(TextRow::is_missing) {
            return Err(refusal(
                "the server is a standby: only a primary has a position",
            ));
        }
        let is_async = primary.watchdog().dialer.has_met_async_commits();
        let sample = row
            .and_then(|row| Self::parse(row, is_async))
            .ok_or_else(|| refusal("the server withholds its LSN"))?;
        Timeline::note(primary, sample.position);
        Ok(sample)
    }

    fn parse(row: &TextRow, is_async: bool) -> Option<Self> {
        let lineage = Lineage {
            cluster: row.parse(0)?,
            timeline: timeline_of(row.text(1)?)?,
        };
        let lsn = |column| row.parse::<PgLsn>(column).map(u64::from);
        let flushed = Position {
            lineage,
            lsn: lsn(2)?,
        };
        let lsn = match is_async || row.flag(4)? {
            true => before_header(lsn(3)?, row.parse(5)?)?,
            false => flushed.lsn,
        };
        let position = Position { lineage, lsn };
        let flushed = (flushed.lsn.checked_rem(row.parse(5)?)? != 0).then_some(flushed);
        Some(Self { position, flushed })
    }
}

/// At the start of a page the insert LSN points past the header, while replay rests before it.
fn before_header(lsn: u64, page_size: u64) -> Option<u64> {
    let offset = lsn.checked_rem(page_size)?;
    Some(lsn - if offset <= PAGE_HEADER { offset } else { 0 })
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub reached: Position,
    pub is_standby: bool,
}

impl Progress {
    /// From the answer to [`PROGRESS`].
    pub fn parse(answer: &str) -> Option<Self> {
        let [cluster, standby, wal_file, lsn] = answer.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let lineage = Lineage {
            cluster: cluster.parse().ok()?,
            timeline: timeline_of(wal_file)?,
        };
        let lsn = lsn.parse::<PgLsn>().ok()?.into();
        Some(Self {
            reached: Position { lineage, lsn },
            is_standby: standby == "t",
        })
    }
}

/// How far a connection's server has been seen to be. Another connection cannot go by it: a standby
/// replays again after a crash, and keeps its start time.
#[derive(Default)]
pub(super) struct Reached(pub Mutex<Option<Position>>);

/// That of the last primary to answer a pool.
#[derive(Default)]
pub(super) struct Timeline(AtomicU32);

impl Timeline {
    pub fn of(pool: &Postgres) -> u32 {
        pool.extensions.get::<Self>().0.load(Relaxed)
    }

    pub fn note(pool: &Postgres, primary: Position) {
        let timeline = pool.extensions.get::<Self>();
        timeline.0.store(primary.lineage.timeline, Relaxed);
    }
}
