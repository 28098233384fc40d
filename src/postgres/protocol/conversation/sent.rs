//! The client's frames.

use super::{Conversation, Stage};
use crate::postgres::protocol::frames::{Frame, strings};
use crate::postgres::protocol::request::{Reply, Request};
use crate::postgres::protocol::seen::Seen;
use crate::postgres::protocol::sql::Sql;

impl Conversation {
    pub(in crate::postgres::protocol) fn sent(&mut self, frame: &Frame<'_>) {
        let request = &mut self.unfinished;
        request.works |= !matches!(frame.tag, b'C' | b'S' | b'X' | b'p');
        let mut fields = strings(frame.body);
        let mut field = || fields.next().unwrap_or_default();
        match frame.tag {
            b'P' => {
                let name = field();
                let sql = Sql::read(field());
                self.statements.parse(name, sql, frame.length);
                request.parses = Some(name.into());
            }
            b'B' => {
                let (_portal, statement) = (field(), field());
                request.binds = true;
                request.sql = self.statements.sql(statement);
            }
            b'E' => {
                request.executes = true;
                // The scanner does not remember portals, so one from an earlier request may run anything.
                if !request.binds {
                    request.sql = self.statements.any_sql();
                }
            }
            b'C' => {
                if let Some(name) = field().strip_prefix(b"S") {
                    self.statements.close(name);
                }
            }
            b'c' => (request.ends_copy, request.executes) = (true, true),
            b'f' => {
                // Whether the server swallowed the COPY's first Sync depends on how far it got.
                request.ends_copy = true;
                self.copy_went_wrong();
            }
            b'Q' => {
                request.executes = true;
                request.sql = Sql::read(field());
                self.finish_request();
            }
            b'p' => self.sent_password = true,
            b'S' | 0 => self.finish_request(),
            b'X' if self.stage == Stage::Open => self.stage = Stage::Over,
            _ => {}
        }
    }

    fn finish_request(&mut self) {
        let next = Request {
            number: self.unfinished.number + 1,
            ..Request::default()
        };
        // `COPY FROM STDIN` was run as an ordinary statement, and the server waits for ever.
        if self.copying_in && self.outstanding.is_empty() && !self.unfinished.ends_copy {
            self.unfinished.works = true;
            self.copy_went_wrong();
        }
        let mut request = std::mem::replace(&mut self.unfinished, next);
        if self.out_of_step {
            if let Some(fate) = request.fate_if_cut(Reply::default(), self.in_block) {
                self.give(request.number, fate);
            }
            request.has_fate = true;
            self.in_block &= !request.sql.may_end_transaction();
        }
        self.outstanding.push_back(request);
        if std::mem::take(&mut self.just_prepared) {
            self.seen.push_back(Seen::Prepared);
        }
    }
}
