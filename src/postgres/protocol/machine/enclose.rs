//! The pool's statements around a request that has been admitted.

use super::state::Machine;
use super::validate::Due;
use crate::postgres::protocol::frames::{HEADER, SYNC, put_frame, put_statement, query};
use crate::postgres::protocol::request::{Audience, Edit, Gate, Kind, Request};
use crate::postgres::protocol::sql::{Control, Sql};
use crate::postgres::protocol::terms::{Ending, GUARD, Step};
use crate::postgres::queries::TOOK_XID;

impl Machine {
    /// With `BEGIN` and the terms in front if it `begins` a transaction, and `then` the end of that.
    pub(super) fn send_request(
        &mut self,
        mut request: Request,
        bytes: &[u8],
        due: Option<Due>,
        begins: bool,
        then: Option<Ending>,
    ) {
        let is_simple = request.kind == Kind::Query;
        if request.kind != Kind::Close {
            self.put_cleaning();
        }
        if begins && is_simple {
            self.send_prefix_alone(request.sql);
        } else if begins {
            (request.prefix, request.check) =
                self.loan.put_prefix(request.sql, &mut self.for_server);
        }
        // `SET` stores nothing, and PgDog refuses it beside other commands.
        if begins && is_simple && !request.sql.only_sets {
            request.prefix = vec![Step::Guard, Step::Guard];
            put_frame(
                &mut self.for_server,
                b'Q',
                &[GUARD.as_bytes(), &bytes[HEADER..]],
            );
        } else {
            self.put_frames(&mut request, bytes, due);
        }
        request.is_rolled_back |= then.is_some_and(|ending| !ending.stores());
        request.recorded = self.recording.is_some().then(|| bytes.into());
        (request.is_enclosed, request.has_sequel) = (begins, then.is_some());
        // The server takes nothing but data during a COPY. And a prefix protects only its own
        // request: were `BEGIN` to fail, the next would commit by itself. A settling returns
        // the rows, so they must have arrived before a mark leaves.
        if request.executes() && request.sql.copies_in
            || begins && matches!(then, None | Some(Ending::MarkAndCommit))
        {
            (request.gate, request.then) = (Gate::Shut, then);
            return self.push(request);
        }
        self.push(request);
        if let Some(ending) = then {
            self.end_transaction(ending);
        }
    }

    /// The driver's own, and what its statement needs around them.
    fn put_frames(&mut self, request: &mut Request, bytes: &[u8], due: Option<Due>) {
        request.asks_for_xid |= due.as_ref().is_some_and(|it| it.validation.asks_for_xid);
        if let Some(due) = due {
            self.put_validation(due, request);
        }
        let (at, out) = (self.position(), &mut self.for_server);
        self.statements.translate(bytes, request, at, out);
        if request.asks_for_xid && request.executes() {
            out.truncate(out.len() - SYNC.len());
            put_statement(TOOK_XID, out);
            out.extend_from_slice(SYNC);
        }
        if request.validation.is_some() || matches!(request.edit, Edit::Runs(_)) {
            self.last_in_doubt = Some(at.number);
        }
    }

    /// For a Query, which cannot share its Sync.
    pub(super) fn send_prefix_alone(&mut self, sql: Sql) {
        self.put_cleaning();
        let (prefix, check) = self.loan.put_prefix(sql, &mut self.for_server);
        self.for_server.extend_from_slice(SYNC);
        self.push(Request {
            kind: Kind::Execute,
            audience: Audience::ErrorsOnly,
            has_sequel: true,
            is_enclosed: true,
            prefix,
            check,
            ..Request::default()
        });
    }

    pub(super) fn end_transaction(&mut self, ending: Ending) {
        let changes_user = self.loan.sets("session_authorization");
        let writer = (self.writer.as_mut()).filter(|_| ending == Ending::MarkAndCommit);
        let mark = writer.map_or_else(Vec::new, |writer| writer.next_mark(changes_user));
        let (text, prefix) = ending.query(&mark);
        let is_chained = !prefix.is_empty();
        let control = match ending {
            Ending::Rollback => Control::Rollback,
            _ => Control::Commit,
        };
        self.for_server.extend(query(&text));
        self.push(Request {
            kind: Kind::Query,
            audience: Audience::ErrorsOnly,
            has_sequel: is_chained,
            stores_nothing: matches!(ending, Ending::Rollback | Ending::CommitRead),
            sql: Sql::of_control(control),
            prefix,
            ..Request::default()
        });
        if is_chained {
            self.end_transaction(Ending::Rollback);
        }
        // The next transaction must first hear whether the row is still there.
        if let Some(last) = self.sent.back_mut().filter(|_| !mark.is_empty()) {
            last.gate = Gate::Shut;
        }
    }
}
