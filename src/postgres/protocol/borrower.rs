//! A borrower's own transactions, and how the terms apply to them.

use super::admission::{Admission, PASS, Refusal};
use super::request::Request;
use super::sql::{Control, Sql};
use super::terms::{Ending, Terms};

const LEAVES_TERMS: Refusal = Refusal {
    code: "0A000",
    message: "mendpool refuses AND CHAIN, and a batch that begins or ends a transaction, since \
        the rest would run without the scope's terms. Send BEGIN and COMMIT by themselves",
};
const TWO_PHASE: Refusal = Refusal {
    code: "0A000",
    message: "mendpool refuses two-phase commit in a scope that is exactly-once or read-only",
};
/// As the server would say, if the pool did not enclose it.
const LONE_SAVEPOINT: Refusal = Refusal {
    code: "25P01",
    message: "a savepoint can only be used in transaction blocks",
};

#[derive(Default)]
pub(super) struct Borrower {
    /// It is a closure, which is run again unless it has committed something.
    pub(super) may_repeat: bool,
    stage: Stage,
    /// The `BEGIN` of its latest transaction.
    begin: Sql,
    access: Access,
    /// It may have made that the session's default.
    defaults_to_read_only: bool,
    /// It has sent a lone write with `query_typed`, whose custom types the driver looks up only afterwards.
    pub(super) may_look_up_after_commit: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Idle,
    /// The server has answered `BEGIN`, and the terms go in front of the next request.
    Begun,
    Open,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Access {
    #[default]
    ReadWrite,
    ReadOnly,
    /// It may have written something, and may not be able to write a mark.
    Mixed,
}

/// What the replies so far say.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub(super) has_work_outstanding: bool,
    pub(super) has_failed: bool,
}

impl Borrower {
    pub(super) fn new(may_repeat: bool) -> Self {
        Self {
            may_repeat,
            ..Self::default()
        }
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        self.stage != Stage::Idle
    }

    /// Whether a transaction of the pool's own could write on its session now.
    pub(super) fn lets_pool_write(&self) -> bool {
        !self.is_in_transaction() && !self.defaults_to_read_only
    }

    /// The `BEGIN` of the open transaction.
    pub(super) fn begun_by(&self) -> Option<Sql> {
        self.is_in_transaction().then_some(self.begin)
    }

    /// True once in each of its transactions, for the request that is to carry the terms.
    pub(super) fn takes_terms(&mut self) -> bool {
        let is_first = self.stage == Stage::Begun;
        if is_first {
            self.stage = Stage::Open;
        }
        is_first
    }

    /// `controls` says that the request's SQL begins or ends a transaction.
    pub(super) fn admit(
        &mut self,
        request: &Request,
        controls: bool,
        terms: &Terms,
        is_marked: bool,
        progress: Progress,
    ) -> Admission {
        let sql = request.sql;
        if controls {
            match sql.control {
                _ if sql.is_two_phase && (is_marked || terms.read_only) => {
                    return Admission::Refuse(TWO_PHASE);
                }
                _ if sql.is_two_phase => {}
                Control::None | Control::Unclear => return Admission::Refuse(LEAVES_TERMS),
                _ if sql.chains => return Admission::Refuse(LEAVES_TERMS),
                _ => {}
            }
        }
        if controls && request.executes() {
            return self.control(sql, terms, is_marked, progress);
        }
        let access = self.access_of(sql);
        if let Some(is_on) = sql.defaults_to_read_only.filter(|_| request.executes()) {
            self.defaults_to_read_only = is_on;
        }
        if self.stage == Stage::Idle {
            if request.is_of_savepoint() && sql.statements == 1 && request.executes() {
                return Admission::Refuse(LONE_SAVEPOINT);
            }
            let may_write = request.executes() && (!sql.looks_like_read || sql.calls_function);
            self.may_look_up_after_commit |= may_write && request.parses.is_some();
            let then = Some(match access {
                _ if !request.executes() || request.stores_nothing => Ending::Rollback,
                _ if sql.only_sets => Ending::CommitRead,
                // A batch may write before it turns read-only.
                Access::ReadOnly => Access::Mixed.ending(terms, is_marked),
                access => access.ending(terms, is_marked),
            });
            return Admission::Send { begins: true, then };
        }
        if request.executes() {
            self.access = self.access.after(sql);
        }
        match self.takes_terms() && terms.need_transaction() {
            true => Admission::Send {
                begins: true,
                then: None,
            },
            false => PASS,
        }
    }

    /// Of a transaction that begins with `sql`.
    fn access_of(&self, sql: Sql) -> Access {
        match sql.turns_read_only {
            true => Access::ReadOnly,
            false if self.defaults_to_read_only && !sql.needs_write => Access::Mixed,
            false => Access::ReadWrite,
        }
    }

    fn control(&mut self, sql: Sql, terms: &Terms, is_marked: bool, at: Progress) -> Admission {
        match (sql.control, self.stage) {
            (Control::Begin, Stage::Idle) => (self.begin, self.access) = (sql, self.access_of(sql)),
            (Control::Begin, _) => self.access = self.access.after(sql),
            (Control::Commit, Stage::Begun | Stage::Open) if !sql.is_two_phase => {
                // The transaction may yet fail. And were those replies lost, no settling could restore them.
                if at.has_work_outstanding {
                    return Admission::Wait;
                }
                if !at.has_failed {
                    let ending = match std::mem::take(&mut self.stage) {
                        Stage::Begun => Ending::CommitRead,
                        _ => self.access.ending(terms, is_marked),
                    };
                    return Admission::End {
                        begins: false,
                        ending,
                    };
                }
            }
            _ => {}
        }
        Admission::Control
    }

    /// For the reply to a request that works. Nothing has been admitted behind one that `begins`.
    pub(super) fn answered(&mut self, begins: bool, is_idle: bool) {
        self.stage = match self.stage {
            _ if is_idle => Stage::Idle,
            Stage::Idle if begins => Stage::Begun,
            stage => stage,
        };
    }
}

impl Access {
    fn after(self, sql: Sql) -> Self {
        match self {
            Self::ReadWrite if sql.turns_read_only => Self::Mixed,
            Self::ReadOnly if sql.needs_write => Self::Mixed,
            same => same,
        }
    }

    /// Even a read commits, since the borrower may count on what it has set for its session.
    fn ending(self, terms: &Terms, is_marked: bool) -> Ending {
        match self {
            _ if terms.read_only => Ending::CommitRead,
            Self::ReadOnly => Ending::CommitRead,
            Self::ReadWrite if is_marked => Ending::MarkAndCommit,
            Self::ReadWrite | Self::Mixed => Ending::Commit,
        }
    }
}
