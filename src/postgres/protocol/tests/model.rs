//! A small server that answers as PostgreSQL does, and knows what it really committed.

use std::collections::BTreeSet;

use super::frame;
use crate::postgres::protocol::RequestOutcome;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Statement {
    Begin,
    Write,
    /// Fails at once.
    Bad,
    /// Fails when its transaction commits, as with a deferred constraint.
    BadAtCommit,
    Commit,
    CommitAndChain,
    Rollback,
    /// Commits a write, if it may, and then fails.
    Procedure,
}

#[derive(Clone, Debug)]
pub(super) enum Request {
    Probe,
    Batch(Vec<Statement>),
    Extended(Statement),
    Copy { good_data: bool, dropped: bool },
}

impl Statement {
    pub(super) const ALL: [Self; 8] = [
        Self::Begin,
        Self::Write,
        Self::Bad,
        Self::BadAtCommit,
        Self::Commit,
        Self::CommitAndChain,
        Self::Rollback,
        Self::Procedure,
    ];

    pub(super) fn text(self) -> &'static str {
        match self {
            Self::Begin => "BEGIN",
            Self::Write | Self::Bad | Self::BadAtCommit => "INSERT INTO t VALUES (1)",
            Self::Commit => "COMMIT",
            Self::CommitAndChain => "COMMIT AND CHAIN",
            Self::Rollback => "ROLLBACK",
            Self::Procedure => "CALL p()",
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Block {
    #[default]
    None,
    Open,
    Failed,
}

#[derive(Default)]
pub(super) struct Server {
    block: Block,
    has_writes: bool,
    fails_at_commit: bool,
    request: u64,
    /// The requests in whose course a write became permanent.
    pub(super) stored_by: BTreeSet<u64>,
    /// The fates that a whole reply shows.
    pub(super) fates: Vec<(u64, RequestOutcome)>,
    pub(super) output: Vec<Vec<u8>>,
}

impl Server {
    /// `number` is that of the request as the scanner counts.
    pub(super) fn run(&mut self, number: u64, statements: &[Statement], extended: bool) {
        self.request = number;
        if extended && (self.block != Block::Failed || ends_block(statements[0])) {
            self.output.extend([frame(b'1', b""), frame(b'2', b"")]);
        }
        let mut result = Ok(());
        for &statement in statements {
            result = result.and_then(|()| self.execute(statement, statements.len() == 1));
        }
        match result {
            Ok(()) if statements.last().is_some_and(|&last| !ends_block(last)) => self.sync(),
            Ok(()) => self.ready(),
            Err(fate) => self.fail(fate),
        }
    }

    /// Returns whether the COPY has begun.
    pub(super) fn begin_copy(&mut self, number: u64) -> bool {
        self.request = number;
        if self.block == Block::Failed {
            self.fail(None);
            return false;
        }
        self.output
            .extend([frame(b'1', b""), frame(b'2', b""), frame(b'G', b"")]);
        true
    }

    pub(super) fn end_copy(&mut self, number: u64, succeeds: bool) {
        self.request = number;
        if !succeeds {
            return self.fail(None);
        }
        self.has_writes = true;
        self.complete("COPY 1");
        self.sync();
    }

    pub(super) fn ready(&mut self) {
        let status = match self.block {
            Block::None => b"I",
            Block::Open => b"T",
            Block::Failed => b"E",
        };
        self.output.push(frame(b'Z', status));
    }

    /// An error brings its fate, if that is not the usual one.
    fn execute(&mut self, statement: Statement, alone: bool) -> Result<(), Option<RequestOutcome>> {
        if self.block == Block::Failed && !ends_block(statement) {
            return Err(None);
        }
        match statement {
            Statement::Begin => {
                self.block = Block::Open;
                self.complete("BEGIN");
            }
            Statement::Write | Statement::BadAtCommit => {
                self.has_writes = true;
                self.fails_at_commit |= statement == Statement::BadAtCommit;
                self.complete("INSERT 0 1");
            }
            Statement::Bad => return Err(None),
            Statement::Procedure if alone && self.block == Block::None => {
                self.stored_by.insert(self.request);
                return Err(Some(RequestOutcome::Unknown));
            }
            Statement::Procedure => return Err(None),
            Statement::CommitAndChain if self.block == Block::None => return Err(None),
            Statement::Commit | Statement::CommitAndChain | Statement::Rollback => {
                if statement == Statement::Rollback || self.block == Block::Failed {
                    self.end_transaction(RequestOutcome::RolledBack);
                    self.complete("ROLLBACK");
                } else {
                    self.commit()?;
                    self.complete("COMMIT");
                }
                if statement == Statement::CommitAndChain {
                    self.block = Block::Open;
                }
            }
        }
        Ok(())
    }

    fn sync(&mut self) {
        if self.block != Block::None {
            self.fates.push((self.request, RequestOutcome::Done));
        } else if let Err(fate) = self.commit() {
            return self.fail(fate);
        }
        self.ready();
    }

    fn commit(&mut self) -> Result<(), Option<RequestOutcome>> {
        if self.fails_at_commit {
            self.block = Block::None;
            return Err(None);
        }
        if self.has_writes {
            self.stored_by.insert(self.request);
        }
        self.end_transaction(RequestOutcome::Committed);
        Ok(())
    }

    fn fail(&mut self, fate: Option<RequestOutcome>) {
        self.output
            .push(frame(b'E', b"SERROR\0C23505\0Mno\0Ff.c\0L1\0Rr\0\0"));
        if self.block == Block::None {
            self.end_transaction(fate.unwrap_or(RequestOutcome::RolledBack));
        } else {
            self.block = Block::Failed;
            self.fates.push((self.request, RequestOutcome::Refused));
        }
        self.ready();
    }

    fn end_transaction(&mut self, fate: RequestOutcome) {
        (self.block, self.has_writes, self.fails_at_commit) = (Block::None, false, false);
        self.fates.push((self.request, fate));
    }

    fn complete(&mut self, tag: &str) {
        self.output.push(frame(b'C', format!("{tag}\0").as_bytes()));
    }
}

/// The only statements that a failed block takes.
fn ends_block(statement: Statement) -> bool {
    matches!(
        statement,
        Statement::Commit | Statement::CommitAndChain | Statement::Rollback
    )
}
