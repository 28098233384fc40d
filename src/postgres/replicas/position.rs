//! A place in a cluster's history, and its text.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, ErrorKind};
use crate::postgres::connection::Lineage;

const VERSION: &str = "1";

/// A place in a cluster's history, from [`PgPool::position`](crate::PgPool::position). A read
/// [`after`](crate::postgres::Scope::after) it sees all that was committed before.
///
/// Its text needs no escaping in a cookie, a header or a URL, and later releases read it too.
/// Format 1 is `1.<cluster>.<timeline>.<LSN>`, with 16, 8 and 16 hexadecimal digits. The cluster is
/// the system identifier. It is no secret and grants nothing, but it shows how much is written.
///
/// ```
/// use mendpool::postgres::Position;
///
/// let text = "1.6950f1a2c3d4e5f6.00000002.000000010400a028";
/// assert_eq!(text.parse::<Position>()?.to_string(), text);
/// # Ok::<(), mendpool::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    pub(super) lineage: Lineage,
    pub(super) lsn: u64,
}

/// How fresh a read must be.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bounds {
    pub after: Option<Position>,
    pub max_lag: Option<Duration>,
}

impl Bounds {
    pub(super) fn is_none(self) -> bool {
        self.after.is_none() && self.max_lag.is_none()
    }
}

impl Position {
    /// Of two clusters, it is the second.
    pub(crate) fn later_of(self, other: Self) -> Self {
        let order = |position: Self| (position.lineage.timeline, position.lsn);
        match self.lineage.cluster == other.lineage.cluster && order(self) > order(other) {
            true => self,
            false => other,
        }
    }

    /// Whether a server that has come this far has all that was committed before `wanted`, and that
    /// no failover has lost.
    ///
    /// A later timeline counts only if the primary has reached it too. Otherwise this server may
    /// have been split off, and have gone its own way.
    pub(super) fn covers(self, wanted: Self, primarys_timeline: u32) -> bool {
        let is_heir = self.lineage.is_later_than(wanted.lineage)
            && self.lineage.timeline <= primarys_timeline;
        self.lsn >= wanted.lsn && (self.lineage == wanted.lineage || is_heir)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Lineage { cluster, timeline }, lsn) = (self.lineage, self.lsn);
        write!(f, "{VERSION}.{cluster:016x}.{timeline:08x}.{lsn:016x}")
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Position({self})")
    }
}

/// Ignores case, and white space or double quotes around the text. Anything else that `Display`
/// could not have written fails with [`ErrorKind::Config`].
impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |why: &str| Error::new(ErrorKind::Config, format!("not a position: {why}"));
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '"');
        match text.splitn(5, '.').collect::<Vec<_>>()[..] {
            [""] => Err(bad("the text is empty")),
            [VERSION, cluster, timeline, lsn] => from_fields(cluster, timeline, lsn)
                .ok_or_else(|| bad("its parts must have 16, 8 and 16 hexadecimal digits")),
            [version, _, ..] if version != VERSION && version.parse::<u8>().is_ok() => Err(bad(
                "its format is not 1, so a later release may have made it",
            )),
            _ => Err(bad("it must have four parts, with dots between them")),
        }
    }
}

fn from_fields(cluster: &str, timeline: &str, lsn: &str) -> Option<Position> {
    // The widths are fixed, or text that was cut short would pass for an earlier position.
    let number = |field: &str, digits| {
        let is_whole = field.len() == digits && field.bytes().all(|c| c.is_ascii_hexdigit());
        u64::from_str_radix(field, 16).ok().filter(|_| is_whole)
    };
    Some(Position {
        lineage: Lineage {
            cluster: number(cluster, 16)?.cast_signed(),
            timeline: number(timeline, 8)?.try_into().ok()?,
        },
        lsn: number(lsn, 16)?,
    })
}
