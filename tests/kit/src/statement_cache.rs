//! A pooler's statements on one backend. It keeps even unnamed ones, by their text and types.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::frames::{ends_request, frame};

#[derive(Default)]
pub(crate) struct StatementCache {
    kept: HashSet<String>,
    /// The name of each Parse that is outstanding, with `None` at the end of each request.
    unanswered: VecDeque<Option<String>>,
    /// What stands for the client's unnamed statement.
    current: String,
}

impl StatementCache {
    /// A client's frame, as the backend is to get it.
    pub(crate) fn translate(&mut self, request: Vec<u8>) -> Vec<u8> {
        let body = &request[5..];
        match (request[0], body) {
            (b'P', [0, ..]) => {
                let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(body);
                self.current = format!("kept_{hash:x}");
                let name = Some(self.current.clone());
                let is_kept = self.kept.contains(&self.current) || self.unanswered.contains(&name);
                self.unanswered.push_back(name);
                match is_kept {
                    // An empty one draws the ParseComplete that the client waits for.
                    true => frame(b'P', [0; 4]),
                    false => frame(b'P', [self.current.as_bytes(), body].concat()),
                }
            }
            (b'D', b"S\0") => frame(b'D', format!("S{}\0", self.current)),
            (b'B', _) => {
                let portal = body.split_inclusive(|byte| *byte == 0).next();
                let (portal, rest) = body.split_at(portal.map_or(0, <[u8]>::len));
                frame(b'B', [portal, self.current.as_bytes(), rest].concat())
            }
            _ => {
                self.unanswered
                    .extend(ends_request(&request).then_some(None));
                request
            }
        }
    }

    pub(crate) fn note_reply(&mut self, tag: u8) {
        match tag {
            b'1' => self.kept.extend(self.unanswered.pop_front().flatten()),
            b'Z' | b'G' => while let Some(Some(_skipped)) = self.unanswered.pop_front() {},
            _ => {}
        }
    }
}
