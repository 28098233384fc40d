//! A small server that answers as PostgreSQL does, and knows what it really committed.
//!
//! A write is `INSERT 7`. With `bad` behind that it fails at once, with `deferred` as it commits, and
//! with `slow` a cancel is noticed after its Query has ended.

use std::collections::HashMap;

use crate::postgres::protocol::frames::{frames, put_frame, string};

#[derive(Clone, Copy, Default, PartialEq)]
enum Block {
    #[default]
    None,
    Open,
    Failed,
}

#[derive(Default)]
pub(super) struct Server {
    /// The next statement that begins with this fails.
    pub(super) refuses: Option<&'static str>,
    pub(super) output: Vec<u8>,
    pub(super) stored: Vec<u32>,
    pub(super) commits: usize,
    /// For each mark that has arrived, how many were stored by then.
    pub(super) marks_before: Vec<usize>,
    /// Whether a write has run without a local setting. That of the number 0, a mark, needs none.
    pub(super) has_run_bare: bool,
    block: Block,
    has_setting: bool,
    writes: Vec<u32>,
    fails_at_commit: bool,
    statements: HashMap<Vec<u8>, String>,
    portal: String,
    skips_to_sync: bool,
    copy: Option<u32>,
}

type Code = &'static str;

impl Server {
    pub(super) fn receive(&mut self, bytes: &[u8]) {
        for (tag, body) in frames(bytes) {
            let text = |index| String::from_utf8_lossy(string(body, index)).into_owned();
            let mut result = Ok(());
            match (tag, self.copy.take()) {
                (b'S' | b'd', Some(write)) => self.copy = Some(write),
                (b'c', Some(write)) => result = self.execute(&format!("INSERT {write}"), true),
                (_, Some(_)) => result = Err("57014"),
                (b'S', None) => self.sync(),
                _ if self.skips_to_sync => {}
                (b'Q', _) => self.query(&text(0)),
                (b'P', _) => {
                    self.statements.insert(string(body, 0).into(), text(1));
                    self.put(b'1', b"")
                }
                (b'B', _) => {
                    self.portal.clone_from(&self.statements[string(body, 1)]);
                    self.put(b'2', b"")
                }
                (b'D', _) if body[0] == b'S' => {
                    self.put(b't', b"\0\0");
                    self.put(b'n', b"")
                }
                (b'D', _) => self.put(b'n', b""),
                (b'C', _) => self.put(b'3', b""),
                (b'E', _) => result = self.execute(&self.portal.clone(), true),
                _ => {}
            }
            if let Err(code) = result {
                self.fail(code);
                self.skips_to_sync = true;
            }
        }
    }

    fn query(&mut self, text: &str) {
        if text.contains("INSERT INTO") {
            let marks = self.stored.iter().filter(|write| **write == 0);
            self.marks_before.push(marks.count());
        }
        let statements: Vec<_> = text.split("; ").collect();
        let mut result = Ok(());
        for statement in &statements {
            result = result.and_then(|()| self.execute(statement, statements.len() == 1));
        }
        if result.is_ok() && self.block == Block::None && !self.writes.is_empty() {
            // The last statement completes only once it has committed.
            let completion = self
                .output
                .split_off(self.output.len() - b"C....INSERT 0 1\0".len());
            result = self.commit().map(|()| self.output.extend(completion));
        }
        match result {
            Ok(()) if text.ends_with("slow") => self.fail("57014"),
            Ok(()) => {}
            Err(code) => self.fail(code),
        }
        self.sync();
    }

    fn execute(&mut self, sql: &str, is_alone: bool) -> Result<(), Code> {
        let words: Vec<_> = sql.split(' ').collect();
        let ends = matches!(words[0], "COMMIT" | "ROLLBACK");
        if self.block == Block::Failed && !ends {
            return Err("25P02");
        }
        if self
            .refuses
            .take_if(|start| sql.starts_with(*start))
            .is_some()
        {
            return Err("42501");
        }
        let (mut tag, number) = (words[0], words.get(1).and_then(|word| word.parse().ok()));
        match (words[0], number) {
            ("BEGIN", _) => self.block = Block::Open,
            ("SELECT", _) => {
                self.has_setting = true;
                self.put(b'D', b"\0\x01\0\0\0\x01x");
            }
            ("SAVEPOINT" | "RELEASE", _) if self.block == Block::Open => {}
            ("INSERT", Some(write)) if !sql.ends_with("bad") => {
                self.has_run_bare |= !self.has_setting && write > 0;
                self.fails_at_commit |= sql.ends_with("deferred");
                self.writes.push(write);
                tag = "INSERT 0 1";
            }
            ("INSERT", None) if words[1] == "INTO" => {
                self.writes.push(0);
                tag = "INSERT 0 1";
            }
            ("CALL", Some(write)) if is_alone && self.block == Block::None => {
                self.writes.push(write);
                return self.commit().and(Err("P0001"));
            }
            ("COPY", Some(write)) => {
                self.put(b'G', b"\0\0\0");
                // A trigger fails before the server has read the first Sync.
                if sql.ends_with("bad") {
                    return Err("P0001");
                }
                self.copy = Some(write);
                return Ok(());
            }
            _ if ends && !(sql.ends_with("CHAIN") && self.block == Block::None) => {
                if words[0] == "COMMIT" && self.block != Block::Failed {
                    self.commit()?;
                } else {
                    self.end_transaction();
                    tag = "ROLLBACK";
                }
                if sql.ends_with("CHAIN") {
                    self.block = Block::Open;
                }
            }
            _ => return Err("42601"),
        }
        self.put(b'C', format!("{tag}\0").as_bytes());
        Ok(())
    }

    fn sync(&mut self) {
        if self.block == Block::None && !self.writes.is_empty() {
            self.commit().unwrap_or_else(|code| self.fail(code));
        }
        self.skips_to_sync = false;
        let status = match self.block {
            Block::None => b"I",
            Block::Open => b"T",
            Block::Failed => b"E",
        };
        self.put(b'Z', status);
    }

    fn commit(&mut self) -> Result<(), Code> {
        let (fails, writes) = (self.fails_at_commit, std::mem::take(&mut self.writes));
        self.end_transaction();
        if fails {
            return Err("23505");
        }
        self.commits += 1;
        self.stored.extend(writes);
        Ok(())
    }

    fn fail(&mut self, code: Code) {
        self.put(
            b'E',
            format!("SERROR\0C{code}\0Mno\0Ff.c\0L1\0Rr\0\0").as_bytes(),
        );
        match self.block {
            Block::None => self.end_transaction(),
            _ => self.block = Block::Failed,
        }
    }

    fn end_transaction(&mut self) {
        (self.block, self.has_setting, self.fails_at_commit) = (Block::None, false, false);
        self.writes.clear();
    }

    fn put(&mut self, tag: u8, body: &[u8]) {
        put_frame(&mut self.output, tag, &[body]);
    }
}
