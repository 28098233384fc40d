//! The server's frames.

use tokio_postgres::error::SqlState;

use super::{Conversation, Stage};
use crate::postgres::protocol::fate::RequestOutcome;
use crate::postgres::protocol::frames::{Frame, strings};
use crate::postgres::protocol::request::Proof;
use crate::postgres::protocol::seen::{Seen, WireError};
use crate::postgres::protocol::server_error::{PLAN_IS_STALE, ServerError};
use crate::postgres::protocol::sql::{Ddl, TRACKED_SETTINGS};

impl Conversation {
    pub(in crate::postgres::protocol) fn received(&mut self, frame: &Frame<'_>) {
        if self.stage != Stage::Open {
            return;
        }
        // These four can also come while the backend is idle.
        self.reply.begun |= !matches!(frame.tag, b'E' | b'N' | b'S' | b'A');
        let mut fields = strings(frame.body);
        let mut field = || fields.next().unwrap_or_default();
        match frame.tag {
            b'1' => (self.reply.parsed, self.just_prepared) = (true, true),
            b'2' => self.reply.bound = true,
            b'C' => self.command_complete(field()),
            b'Z' => self.ready(frame.body == b"I"),
            b'E' => self.error(ServerError::parse(frame)),
            b'N' => self.notice(&ServerError::parse(frame)),
            b'S' => self.parameter(field(), field()),
            b'H' => self.reply.has_rows = true,
            b'G' => self.copy_in(),
            b'K' => {
                if let ([pid, secret], _) = frame.body.as_chunks() {
                    self.key = Some((i32::from_be_bytes(*pid), i32::from_be_bytes(*secret)));
                }
            }
            _ => {}
        }
    }

    fn command_complete(&mut self, tag: &[u8]) {
        let (request, sql) = (self.oldest().number, self.oldest().sql);
        self.made_temporary |= sql.makes_temporary;
        if sql.sets_commit_mode {
            self.seen.push_back(Seen::CommitModeSet);
        }
        let changes_schema = match sql.ddl {
            Ddl::None => false,
            Ddl::MaybeTemporary => !self.made_temporary,
            Ddl::Lasting => true,
        };
        if matches!(tag, b"SET" | b"RESET" | b"DISCARD ALL") {
            self.seen.push_back(Seen::Set);
        }
        let mut ending = None;
        match tag {
            b"COMMIT" | b"PREPARE TRANSACTION" => ending = Some(RequestOutcome::Committed),
            // `ROLLBACK TO` has the same tag, so only the request can tell them apart.
            b"ROLLBACK" if sql.may_end_transaction() => ending = Some(RequestOutcome::RolledBack),
            b"BEGIN" | b"START TRANSACTION" => self.in_block |= !self.out_of_step,
            b"PREPARE" | b"DEALLOCATE" => self.seen.push_back(Seen::SqlPrepare),
            b"DEALLOCATE ALL" => self.seen.push_back(Seen::Deallocated),
            b"DISCARD ALL" => self.seen.extend([Seen::Deallocated, Seen::SettingsReset]),
            b"RESET" if sql.resets_all => self.seen.push_back(Seen::SettingsReset),
            _ if changes_schema && is_of_ddl(tag) => {
                self.uncommitted_ddl = true;
                self.seen
                    .push_back(Seen::SchemaChanged { committed: false });
            }
            _ => {}
        }
        if self.out_of_step || ending.is_some_and(|fate| !self.believe(request, fate)) {
            return;
        }
        self.reply.ended_transaction = ending.is_some();
        // After `AND CHAIN` a block is open again, which ReadyForQuery will say.
        self.in_block &= ending.is_none();
    }

    fn ready(&mut self, idle: bool) {
        let Some(request) = self.outstanding.front() else {
            return self.copy_went_wrong();
        };
        let (number, fate) = (request.number, request.fate(self.reply, idle));
        if fate.is_some() {
            self.last_looked_like_read = request.sql.looks_like_read;
        }
        if !self.out_of_step {
            if fate.is_some_and(|fate| !self.believe(number, fate)) {
                return;
            }
            self.in_block = !idle;
        }
        if idle {
            self.end_ddl(self.out_of_step);
        }
        self.outstanding.pop_front();
        self.reply = Default::default();
        self.in_transaction = !idle;
        (self.copying_in, self.forewarned) = (false, false);
    }

    /// Gives a fate, unless it is a commit that our own signal may have hit: the warning about
    /// that can be turned off.
    fn believe(&mut self, request: u64, fate: RequestOutcome) -> bool {
        let signalled = self.signals.on_their_way > 0 || request < self.signals.reach;
        let believed = fate != RequestOutcome::Committed || !signalled;
        if believed {
            self.give(request, fate);
        } else {
            self.end(WireError::Unreplicated);
        }
        believed
    }

    fn error(&mut self, error: ServerError) {
        let request = self.outstanding.front().unwrap_or(&self.unfinished);
        let rebinding = match request.binds {
            true => request.parses.is_none() && !self.reply.bound,
            // A pooler that tracks statements answers a Parse with an earlier one of that text.
            false => request.parses.is_some() && error.routine() == PLAN_IS_STALE,
        };
        if error.is_fatal() {
            // Only a backend that is waiting for its next request meets these two time limits.
            let was_idle = matches!(error.code().code(), "57P05" | "25P03");
            let unread = was_idle && error.is_from_server() && !self.reply.begun;
            self.end(WireError::Error { error, rebinding });
            if unread {
                self.stage = Stage::OverWhileIdle;
            }
            return;
        }
        if let Some(name) = request
            .parses
            .as_deref()
            .filter(|name| !name.is_empty() && !self.reply.parsed)
        {
            self.statements.parse_failed(name);
            self.just_prepared = true;
        }
        let failure = request.failure(&error, self.reply, self.in_block);
        (self.reply.begun, self.reply.error) = (true, Some(failure));
        self.seen
            .push_back(Seen::WireError(WireError::Error { error, rebinding }));
        if failure == Proof::Hearsay {
            // The proxy may have lost its server, and with it the transaction. What is behind this
            // request would then commit by itself on another.
            let overtaken = self.requests().skip(1).any(|request| request.executes);
            self.in_block &= !overtaken;
            self.lose_step();
            self.in_block = false;
        } else if self.copying_in {
            self.copy_went_wrong();
        }
    }

    fn notice(&mut self, notice: &ServerError) {
        self.forewarned =
            [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN].contains(notice.code());
        if *notice.code() == SqlState::WARNING && notice.routine() == "SyncRepWaitForLSN" {
            self.end(WireError::Unreplicated);
        }
    }

    fn parameter(&mut self, name: &[u8], value: &[u8]) {
        if let Some(name) = (TRACKED_SETTINGS.iter()).find(|tracked| tracked.as_bytes() == name) {
            let value = String::from_utf8_lossy(value).into_owned();
            self.tracked_settings.insert(name, value);
        }
        match name {
            b"in_hot_standby" if value == b"off" => self.seen.push_back(Seen::OutOfRecovery),
            b"default_transaction_read_only" => {
                self.seen.push_back(Seen::ReadOnly(value == b"on"));
            }
            b"client_encoding" if !matches!(value, b"UTF8" | b"UNICODE") => {
                self.seen.push_back(Seen::WrongEncoding);
            }
            _ => {}
        }
    }

    fn copy_in(&mut self) {
        if self.oldest().binds && self.outstanding.get(1).is_none_or(|next| next.ends_copy) {
            // The server ignores the Sync that followed the COPY. The one after its end counts.
            self.outstanding.pop_front();
            self.copying_in = true;
        } else {
            self.copy_went_wrong();
        }
    }
}

fn is_of_ddl(tag: &[u8]) -> bool {
    let verb = tag.split(|&byte| byte == b' ').next();
    matches!(verb, Some(b"CREATE" | b"ALTER" | b"DROP" | b"DO"))
}
