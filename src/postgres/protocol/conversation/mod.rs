//! Pairs requests with replies, a frame at a time, and gives each request its fate.

mod received;
mod sent;

use std::collections::{BTreeMap, VecDeque};

use super::fate::{CommitRisk, RequestOutcome};
use super::request::{Reply, Request};
use super::seen::{Seen, WireError};
use super::statements::Statements;

/// The values of the settings that a pooler tracks, as they were last reported.
pub(crate) type TrackedSettings = BTreeMap<&'static str, String>;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Conversation {
    pub(super) outstanding: VecDeque<Request>,
    /// The request whose last frame has not been sent.
    pub(super) unfinished: Request,
    /// What has arrived of the reply to the oldest request.
    pub(super) reply: Reply,
    pub(super) stage: Stage,
    /// As of the last ReadyForQuery.
    pub(super) in_transaction: bool,
    /// A transaction block is sure to be open at this point of the reply, or, once out of step,
    /// after all that has been sent.
    in_block: bool,
    /// Replies prove nothing any more, so a request's fate is what it would be without one.
    pub(super) out_of_step: bool,
    pub(super) copying_in: bool,
    pub(super) statements: Statements,
    /// [`Seen::Prepared`] is due with the next request.
    just_prepared: bool,
    uncommitted_ddl: bool,
    made_temporary: bool,
    /// Of the requests that have run and been answered.
    pub(super) last_looked_like_read: bool,
    /// The last notice said that the server is going down.
    forewarned: bool,
    pub(super) signals: Signals,
    /// The client has answered a request for its password.
    pub(super) sent_password: bool,
    pub(super) key: Option<(i32, i32)>,
    pub(super) tracked_settings: TrackedSettings,
    pub(super) seen: VecDeque<Seen>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    #[default]
    Open,
    /// Terminate was sent, or the end came. Nothing that arrives counts.
    Over,
    /// The same, and the backend is known to have read none of what is outstanding.
    OverWhileIdle,
}

/// Our own signals to a backend whose commits wait for a standby.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Signals {
    pub(super) on_their_way: usize,
    /// Requests with a lower number may have been hit.
    pub(super) reach: u64,
}

impl Conversation {
    pub(super) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.outstanding.iter().chain([&self.unfinished])
    }

    fn oldest(&self) -> &Request {
        self.outstanding.front().unwrap_or(&self.unfinished)
    }

    /// Each request, and whether it is sure to run inside a transaction block. A `BEGIN` ahead of
    /// it does not make that sure, since it may fail.
    fn requests_in_context(&self) -> impl Iterator<Item = (&Request, bool)> {
        self.requests().scan(self.in_block, |in_block, request| {
            let before = *in_block;
            *in_block &= !request.sql.may_end_transaction();
            Some((request, before))
        })
    }

    /// The fates still to be given, as they would be if the connection ended now.
    pub(super) fn fates_if_cut(&self) -> impl Iterator<Item = (u64, RequestOutcome)> {
        let reply = Some(self.reply).filter(|_| !self.out_of_step);
        let replies = reply.into_iter().chain(std::iter::repeat(Reply::default()));
        let requests = self.requests_in_context().zip(replies);
        requests.filter_map(|((request, in_block), reply)| {
            let fate = request.fate_if_cut(reply, in_block)?;
            let unread = self.stage == Stage::OverWhileIdle;
            Some((
                request.number,
                if unread {
                    RequestOutcome::NotSent
                } else {
                    fate
                },
            ))
        })
    }

    pub(super) fn commit_risk(&self) -> CommitRisk {
        let working = self
            .requests_in_context()
            .filter(|(request, _)| request.works);
        let mut stakes = working.map(|(request, in_block)| request.commit_risk(in_block));
        let running = stakes.next().unwrap_or(CommitRisk::Nothing);
        // Only the oldest request is running. A COMMIT that is queued behind it has not begun.
        stakes.fold(running, |stake, later| {
            stake.max(later.min(CommitRisk::Write))
        })
    }

    pub(super) fn lost(&mut self) {
        self.end(WireError::Lost {
            outstanding: !self.outstanding.is_empty() || self.unfinished.works || self.copying_in,
            forewarned: self.forewarned,
        });
    }

    pub(super) fn end(&mut self, trouble: WireError) {
        if self.stage == Stage::Open {
            self.stage = Stage::Over;
            self.seen.push_back(Seen::WireError(trouble));
            if self
                .fates_if_cut()
                .any(|(_, fate)| fate == RequestOutcome::Unknown)
            {
                self.end_ddl(true);
            }
        }
    }

    fn give(&mut self, request: u64, fate: RequestOutcome) {
        self.seen.push_back(Seen::Fate { request, fate });
        if matches!(fate, RequestOutcome::Committed | RequestOutcome::Unknown) {
            self.end_ddl(true);
        }
    }

    fn end_ddl(&mut self, committed: bool) {
        if std::mem::take(&mut self.uncommitted_ddl) {
            self.seen.push_back(Seen::SchemaChanged { committed });
        }
    }

    /// Gives every outstanding request its fate now, since no later reply can be believed.
    fn lose_step(&mut self) {
        if self.out_of_step {
            return;
        }
        for (request, fate) in self.fates_if_cut().collect::<Vec<_>>() {
            self.give(request, fate);
            self.unfinished.has_fate |=
                request == self.unfinished.number && fate == RequestOutcome::Refused;
        }
        self.outstanding
            .iter_mut()
            .for_each(|request| request.has_fate = true);
        let may_end = self
            .requests()
            .any(|request| request.sql.may_end_transaction());
        self.in_block &= !may_end;
        self.out_of_step = true;
    }

    fn copy_went_wrong(&mut self) {
        self.copying_in = false;
        self.lose_step();
        self.seen.push_back(Seen::WireError(WireError::OutOfStep));
    }
}
