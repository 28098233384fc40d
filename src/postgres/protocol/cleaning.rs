//! The statements that bring a session back to the state in which it was set up.

use tokio::time::Instant;

use super::frames::{SYNC, put_close, query};
use super::recording::{Recorded, Replay};
use crate::postgres::queries::{BEGIN_READ_COMMITTED, CLEAN, END_CLEANING, RESET_USER};

#[derive(Default)]
pub(super) struct Cleaning {
    pub(super) replay: Replay,
    /// The server is sure to be no standby.
    pub(super) is_on_primary: bool,
    /// The frames that run it, and the number of its statements, once those are prepared.
    pub(super) prepared: Option<(Box<[u8]>, usize)>,
    /// When it leaves by itself, unless a request has taken it along.
    pub(super) due: Option<Instant>,
    /// The number of its request, until that is answered.
    pub(super) sent_as: Option<u64>,
}

impl Cleaning {
    /// As requests of its own.
    pub(super) fn requests(&self, is_pgpool: bool) -> Vec<u8> {
        let all = [
            &[BEGIN_READ_COMMITTED, RESET_USER][..],
            &CLEAN,
            &[END_CLEANING],
        ]
        .concat();
        // pgpool-II sends a lone `RESET` to its standby too, and a batch to the primary alone.
        let resets = (all.iter()).filter(|sql| is_pgpool && sql.starts_with("reset"));
        let mut out: Vec<_> = resets.flat_map(|sql| query(sql)).collect();
        out.extend(query(&all.join("; ")));
        for statement in &self.replay.statements {
            statement.put(b"", true, &mut out);
            if statement.ends_request {
                out.extend_from_slice(SYNC);
            }
        }
        out
    }

    /// Writes it as a prefix, with no Sync, and returns the number of statements. The replay must do
    /// no more than set things.
    pub(super) fn put(&mut self, out: &mut Vec<u8>) -> usize {
        if let Some((frames, count)) = &self.prepared {
            out.extend_from_slice(frames);
            return *count;
        }
        // Naming the level costs the server a tenth of the whole.
        let begin = if self.is_on_primary {
            "begin"
        } else {
            BEGIN_READ_COMMITTED
        };
        let own = |sql: &str| Recorded::of_text(sql.as_bytes());
        let first = [begin].into_iter().chain(CLEAN).map(own);
        let replay = self.replay.statements.iter().cloned();
        let (mut frames, mut count) = (Vec::new(), 0);
        for statement in first.chain(replay).chain([own(END_CLEANING)]) {
            let name = format!("mendpool{count}").into_bytes();
            put_close(&name, out);
            statement.put(&name, true, out);
            statement.put(&name, false, &mut frames);
            count += 1;
        }
        self.prepared = Some((frames.into(), count));
        count
    }
}
