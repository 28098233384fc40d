//! Takes in the bytes of both directions, and answers the session's questions about them.

use super::conversation::{Conversation, TrackedSettings};
use super::fate::{CommitRisk, RequestOutcome};
use super::frames::{Frames, NOTHING, START, WHOLE};
use super::seen::{Seen, WireError};

#[derive(Debug, PartialEq)]
pub(crate) struct Scanner {
    sent: Frames,
    received: Frames,
    talk: Conversation,
}

impl Scanner {
    pub fn new() -> Self {
        Self {
            sent: Frames::after_missing_tag(),
            received: Frames::default(),
            talk: Conversation::default(),
        }
    }

    pub fn sent(&mut self, bytes: &[u8]) {
        let keep = |tag| match tag {
            b'Q' | b'P' => WHOLE,
            b'B' | b'C' => START,
            _ => NOTHING,
        };
        self.sent.feed(bytes, keep, |frame| self.talk.sent(&frame));
    }

    pub fn received(&mut self, bytes: &[u8]) {
        let keep = |tag| match tag {
            b'Z' | b'C' | b'E' | b'N' | b'S' | b'K' => START,
            _ => NOTHING,
        };
        self.received.feed(bytes, keep, |frame| match frame.tag {
            b'D' | b'd' => self.talk.reply.has_rows = true,
            _ => self.talk.received(&frame),
        });
    }

    pub fn lost(&mut self) {
        self.talk.lost();
    }

    pub fn abort(&mut self) {
        self.talk.end(WireError::Aborted);
    }

    /// A proxy may have refused one of the login's questions. That says nothing of later replies.
    pub fn forget_login(&mut self) {
        self.talk.out_of_step = false;
    }

    /// A cancel or a terminate is about to be sent to a backend whose commits wait for a standby.
    pub fn signal_leaves(&mut self) {
        self.talk.signals.on_their_way += 1;
    }

    /// That signal was not sent after all, or has been delivered and `may_have_hit`.
    pub fn signal_ends(&mut self, may_have_hit: bool) {
        self.talk.signals.on_their_way -= 1;
        if may_have_hit {
            self.talk.signals.reach = self.talk.unfinished.number;
        }
    }

    /// Oldest first.
    pub fn next_seen(&mut self) -> Option<Seen> {
        self.talk.seen.pop_front()
    }

    /// The fates still to be given, as they would be if the connection ended now.
    pub fn fates_if_cut(&self) -> impl Iterator<Item = RequestOutcome> {
        self.talk.fates_if_cut().map(|(_, fate)| fate)
    }

    pub fn commit_risk(&self) -> CommitRisk {
        self.talk.commit_risk()
    }

    /// Requests without a complete answer, even if they are only partly sent.
    pub fn outstanding(&self) -> usize {
        let unfinished = self.talk.unfinished.works || !self.sent.is_between_frames();
        self.talk.outstanding.len() + usize::from(unfinished)
    }

    pub fn awaits_reply(&self) -> bool {
        !self.talk.outstanding.is_empty()
    }

    /// Whether anything but probes is outstanding.
    pub fn is_working(&self) -> bool {
        self.talk.copying_in
            || !self.sent.is_between_frames()
            || self.talk.requests().any(|request| request.works)
    }

    /// Whether the server is waiting for more of a COPY's data.
    pub fn awaits_copy_data(&self) -> bool {
        self.talk.copying_in && !self.awaits_reply()
    }

    pub fn is_copying_in(&self) -> bool {
        self.talk.copying_in
    }

    /// Whether the reply under way has brought rows, or COPY data.
    pub fn has_rows(&self) -> bool {
        self.talk.reply.has_rows
    }

    /// Whether the last request that ran a statement looked like a read.
    pub fn last_looked_like_read(&self) -> bool {
        self.talk.last_looked_like_read
    }

    pub fn in_transaction(&self) -> bool {
        self.talk.in_transaction
    }

    pub fn is_out_of_step(&self) -> bool {
        self.talk.out_of_step
    }

    pub fn is_between_replies(&self) -> bool {
        self.received.is_between_frames()
    }

    pub fn tracked_settings(&self) -> &TrackedSettings {
        &self.talk.tracked_settings
    }

    pub fn sent_password(&self) -> bool {
        self.talk.sent_password
    }

    /// The process id and the secret that a CancelRequest must name.
    pub fn key(&self) -> Option<(i32, i32)> {
        self.talk.key
    }

    /// How many named statements the client has prepared and not closed.
    pub fn statements(&self) -> usize {
        self.talk.statements.count()
    }

    /// The bytes of SQL in those that have been prepared since `tare_statements`.
    pub fn statements_weight(&self) -> usize {
        self.talk.statements.weight()
    }

    pub fn tare_statements(&mut self) {
        self.talk.statements.tare();
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.sent.heap_bytes() + self.received.heap_bytes()
    }

    #[cfg(test)]
    pub(super) fn numbered_fates_if_cut(&self) -> impl Iterator<Item = (u64, RequestOutcome)> {
        self.talk.fates_if_cut()
    }
}
