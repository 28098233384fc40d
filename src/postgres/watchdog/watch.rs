//! How long one connection has been silent, and what has been found out about it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::evidence::Evidence;
use crate::postgres::connection::Session;
use crate::shield::warn;

/// Evidence that could be a passing state must be seen again after this long.
pub(super) const SECOND_LOOK: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A large request may still be on its way, through buffers of up to this size, this slowly.
const BUFFERED_BYTES: usize = 16 << 20;
const SLOWEST_BYTES_PER_SECOND: usize = 10_000;

pub(super) struct Watch {
    pub(super) session: Arc<Session>,
    /// When its server was first seen to have a successor.
    pub(super) superseded_at: Option<Instant>,
    reads: u64,
    writes: u64,
    silence: Option<Silence>,
    /// How far the rows in front of a waiting statement had been read, and when to warn of that.
    unread_rows: Option<(u64, Option<Instant>)>,
}

struct Silence {
    since: Instant,
    ask_at: Instant,
    in_transit_for: Duration,
    first_sighting: Option<(Evidence, Instant)>,
}

impl Watch {
    pub(super) fn new(session: Arc<Session>) -> Self {
        Self {
            session,
            superseded_at: None,
            reads: 0,
            writes: 0,
            silence: None,
            unread_rows: None,
        }
    }

    /// Returns whether the server has sent anything since the last look.
    pub(super) fn look(&mut self, now: Instant) -> bool {
        // The reply may be in the socket, unread because the connection's runtime is blocked.
        if self.silence.is_some() {
            self.session.catch_up();
        }
        let pulse = self.session.pulse();
        self.warn_of_unread_rows(pulse.unread_rows, now);
        let heard = std::mem::replace(&mut self.reads, pulse.reads) != pulse.reads;
        let wrote = std::mem::replace(&mut self.writes, pulse.writes) != pulse.writes;
        if heard || wrote || !pulse.awaits_server {
            self.silence = None;
        }
        if pulse.awaits_server {
            let buffered = pulse.bulk_bytes.min(BUFFERED_BYTES);
            self.silence.get_or_insert(Silence {
                since: now,
                ask_at: now + self.session.config().check_after_silence,
                in_transit_for: Duration::from_secs((buffered / SLOWEST_BYTES_PER_SECOND) as u64),
                first_sighting: None,
            });
        }
        heard
    }

    /// Replies come in order, so if the statement's own caller is to read those rows, it waits for ever.
    fn warn_of_unread_rows(&mut self, unread_rows: Option<u64>, now: Instant) {
        let config = self.session.config();
        if unread_rows != self.unread_rows.map(|(read, _)| read) {
            self.unread_rows =
                unread_rows.map(|read| (read, Some(now + config.check_after_silence)));
        }
        if let Some((_, warn_at)) = &mut self.unread_rows
            && warn_at.take_if(|at| now >= *at).is_some()
        {
            warn!(
                pool = config.name,
                caller = self.session.borrower().map(tracing::field::display),
                "a statement waits behind a stream of rows that nobody reads: \
                 finish or drop the stream first, or use another connection"
            );
        }
    }

    pub(super) fn silent_for(&self, now: Instant) -> Duration {
        self.silence
            .as_ref()
            .map_or(Duration::ZERO, |silence| now - silence.since)
    }

    pub(super) fn is_suspect(&self, now: Instant) -> bool {
        self.silent_for(now) >= self.session.config().check_after_silence
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.silence
            .as_ref()
            .is_some_and(|silence| now >= silence.ask_at)
    }

    /// Takes in the result of an inquiry, and returns the evidence once it is conclusive.
    pub(super) fn consider(
        &mut self,
        evidence: Option<Evidence>,
        now: Instant,
    ) -> Option<Evidence> {
        let silence = self.silence.as_mut()?;
        let silent_for = now - silence.since;
        let evidence = evidence.filter(|evidence| {
            !matches!(evidence, Evidence::BackendWaiting { .. })
                || silent_for >= silence.in_transit_for
        });
        let Some(evidence) = evidence else {
            silence.first_sighting = None;
            silence.ask_at = now + (silent_for / 2).clamp(SECOND_LOOK, LONGEST_PAUSE);
            return None;
        };
        let first_seen = match silence.first_sighting.take() {
            Some((earlier, at)) if earlier == evidence => at,
            _ => now,
        };
        if evidence == Evidence::Superseded || now - first_seen >= SECOND_LOOK {
            return Some(evidence);
        }
        silence.first_sighting = Some((evidence, first_seen));
        silence.ask_at = first_seen + SECOND_LOOK;
        None
    }

    /// After an inquiry that got no answer at all.
    pub(super) fn ask_again_soon(&mut self, now: Instant) {
        if let Some(silence) = &mut self.silence {
            silence.ask_at = now;
        }
    }
}
