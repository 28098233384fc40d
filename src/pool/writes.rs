//! Whether a pool that is used for writing is left with read-only connections.

use std::time::Duration;

use tokio::time::Instant;

/// Refused writes that are further apart than this have nothing to do with each other.
const REFUSAL_MEMORY: Duration = Duration::from_secs(15 * 60);

/// What a backend tells its pool about writes.
#[derive(Clone, Copy)]
pub(crate) enum Writes {
    /// A dial has reached a writable server, or a connection has turned writable.
    Possible,
    /// The pool has had a writable server, and now takes a read-only one for lack of that.
    Impossible,
    /// A connection that was read-only from its login has refused a write.
    Refused,
    /// The pool is meant for reading.
    NotExpected,
}

/// It outlasts the connections, so that an alert does not start again whenever the pool is empty.
#[derive(Default)]
pub(super) struct WriteLog {
    is_reader: bool,
    lost_writable: bool,
    /// The first and the latest.
    refusals: Option<(Instant, Instant)>,
}

impl WriteLog {
    pub(super) fn note(&mut self, writes: Writes, now: Instant) {
        match writes {
            Writes::Possible => (self.lost_writable, self.refusals) = (false, None),
            Writes::Impossible => self.lost_writable = true,
            Writes::Refused => {
                let first = self.recent_refusals(now).map_or(now, |(first, _)| first);
                self.refusals = Some((first, now));
            }
            Writes::NotExpected => self.is_reader = true,
        }
    }

    /// One stray write does not make a pool a writer's: refusals must go on for `patience`.
    pub(super) fn is_read_only(&self, patience: Duration, now: Instant) -> bool {
        let refusals = self.recent_refusals(now);
        let keeps_refusing = refusals.is_some_and(|(first, last)| last - first > patience);
        !self.is_reader && (self.lost_writable || keeps_refusing)
    }

    fn recent_refusals(&self, now: Instant) -> Option<(Instant, Instant)> {
        self.refusals
            .filter(|&(_, last)| now - last < REFUSAL_MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_refusals_add_up_and_stray_ones_do_not() {
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        let mut log = WriteLog::default();
        let read_only = [0, 20, 30, 40].map(|minutes| {
            log.note(Writes::Refused, start + minute * minutes);
            log.is_read_only(minute, start + minute * (minutes + 9))
        });
        assert_eq!(read_only, [false, false, true, true]);
        assert!(!log.is_read_only(minute, start + minute * 55));
    }
}
