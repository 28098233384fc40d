//! Random pipelines, under terms or none, cut at random, and checked against what the server did.

use fastrand::Rng;
use tokio::time::Instant;

use super::server::Server;
use super::{FATAL, IDLE, logged_in, prepare, query, reply, run};
use crate::postgres::protocol::frames::{SYNC, frame, frames};
use crate::postgres::protocol::{
    Event, IN_DOUBT, MARKER_TEXT, Machine, Marker, Need, Pooler, ServerError, Span, Terms,
};
use crate::postgres::queries::commit_table::Writer;

const SEEDS: u64 = 10_000;
const LOAN: Span = Span::Loan { may_repeat: false };

/// The driver, the machine, and a server that runs at once whatever has been sent.
struct Wire {
    rng: Rng,
    now: Instant,
    machine: Machine,
    server: Server,
    /// The SQL of each of the driver's requests, and all that it has read.
    requests: Vec<String>,
    read: Vec<u8>,
    writes: u32,
    is_exactly_once: bool,
}

impl Wire {
    fn send(&mut self, sql: &str, bytes: &[u8]) {
        self.requests.push(sql.to_owned());
        self.machine.send(bytes, self.now);
        self.deliver_some();
    }

    fn deliver(&mut self, most: usize) {
        self.server.receive(&self.machine.take_for_server());
        let rest = self
            .server
            .output
            .split_off(most.min(self.server.output.len()));
        let bytes = std::mem::replace(&mut self.server.output, rest);
        self.read.extend(reply(&mut self.machine, &bytes, self.now));
        while let Some(event) = self.machine.next_event() {
            if let Event::Needs(Need::Settling(writer)) = event {
                let marks = self.server.stored.iter().filter(|write| **write == 0);
                let earlier = self.marks_before(writer.number);
                self.machine.settled(Ok(marks.count() > earlier));
                self.read.extend(reply(&mut self.machine, &[], self.now));
            }
        }
        self.server.receive(&self.machine.take_for_server());
    }

    /// How many marks had been stored when that of this number arrived.
    fn marks_before(&self, number: i64) -> usize {
        let arrived = self.server.marks_before.get(number as usize - 1);
        arrived.copied().unwrap_or(usize::MAX)
    }

    /// Up to the end of a frame, but in pieces.
    fn deliver_some(&mut self) {
        self.deliver(0);
        let lengths = frames(&self.server.output).map(|(_, body)| 5 + body.len());
        let length: usize = lengths.take(self.rng.usize(..6)).sum();
        let first = self.rng.usize(..=length);
        self.deliver(first);
        self.deliver(length - first);
    }

    fn deliver_all(&mut self) {
        self.deliver(usize::MAX);
        while !self.server.output.is_empty() {
            self.deliver(usize::MAX);
        }
    }

    fn statement(&mut self) -> String {
        self.writes += 1;
        let all = [
            "BEGIN",
            "COMMIT",
            "COMMIT AND CHAIN",
            "ROLLBACK",
            "CALL #",
            "INSERT #",
            "INSERT #",
            "INSERT #",
            "INSERT # bad",
            "INSERT # deferred",
            "INSERT # slow",
        ];
        all[self.rng.usize(..all.len())].replace('#', &self.writes.to_string())
    }

    /// False if the driver would get no statement to run.
    fn prepare(&mut self, sql: &str) -> bool {
        self.send("", &prepare(&format!("s{}", self.writes), sql));
        self.deliver_all();
        self.replies().last().is_some_and(Result::is_ok)
    }

    fn request(&mut self) {
        let sql = self.statement();
        let name = format!("s{}", self.writes);
        let close = [&frame(b'C', &[b"Sgone\0"]), SYNC].concat();
        match self.rng.u8(..12) {
            0 => self.send("", SYNC),
            10 => self.send("", &close),
            // The driver does not wait when it closes a statement that it has prepared from text.
            11 => {
                self.send("BEGIN", &query("BEGIN"));
                self.send(&sql, &query(&sql));
                self.deliver_all();
                self.send("", &close);
                self.send("COMMIT", &query("COMMIT"));
            }
            1 => {
                let end = ["", " bad"][self.rng.usize(..2)];
                let sql = format!("COPY {} FROM STDIN{end}", self.writes);
                if self.prepare(&sql) {
                    self.send(&sql, &run(&name));
                    // The driver sends data once the server has asked for it, but may give up earlier.
                    let mut end = frame(b'f', &[b"\0"]);
                    if self.rng.bool() {
                        self.deliver_all();
                        end = [frame(b'd', &[b"1\n"]), frame(b'c', &[])].concat();
                    }
                    self.machine.send(&[&end, SYNC].concat(), self.now);
                }
            }
            2..=4 if self.prepare(&sql) => self.send(&sql, &run(&name)),
            _ => {
                let more = Vec::from_iter((0..self.rng.usize(..3)).map(|_| self.statement()));
                let sql = [vec![sql], more].concat().join("; ");
                self.send(&sql, &query(&sql));
            }
        }
    }

    /// Those that the driver has: each one's error, or whether it left no transaction open.
    fn replies(&self) -> Vec<Result<bool, ServerError>> {
        let (mut replies, mut error) = (Vec::new(), None);
        for (tag, body) in frames(&self.read) {
            match tag {
                b'E' => _ = error.get_or_insert(ServerError::parse(body)),
                b'Z' => replies.push(error.take().map_or(Ok(body == b"I"), Err)),
                _ => {}
            }
        }
        replies.extend(error.map(Err));
        replies
    }

    fn has_stored_any_of(&self, sql: &str) -> bool {
        let mut numbers = sql.split([' ', ';']).filter_map(|word| word.parse().ok());
        numbers.any(|write| self.server.stored.contains(&write))
    }
}

fn play(seed: u64, span: Option<Span>) -> Wire {
    let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
    let mut wire = Wire {
        machine: logged_in([Pooler::None, Pooler::Transaction][rng.usize(..2)], now),
        server: Server::default(),
        requests: Vec::new(),
        read: Vec::new(),
        writes: 0,
        is_exactly_once: false,
        rng,
        now,
    };
    if let Some(span) = span {
        let mut terms = Terms::NONE;
        terms.settings.set("app.tenant", "1");
        if span != Span::Request && wire.rng.bool() {
            wire.machine.set_writer(Writer::default(), now);
            wire.machine.make_exactly_once();
            wire.is_exactly_once = true;
        }
        wire.machine.announce(Marker::Terms(terms, span, None));
        wire.send("", &query(MARKER_TEXT));
        wire.server.refuses = [Some("BEGIN"), Some("SELECT"), None, None][wire.rng.usize(..4)];
    }
    if span == Some(Span::Transaction) {
        wire.send("", &query("START TRANSACTION"));
    }
    (0..wire.rng.usize(1..7)).for_each(|_| wire.request());
    if span == Some(Span::Transaction) {
        wire.deliver_all();
        assert_eq!(
            wire.server.commits, 0,
            "only the pool commits: {:?}",
            wire.requests
        );
        if wire.machine.allow_commit().is_ok() {
            wire.send("COMMIT", &query("COMMIT"));
        }
    }
    wire
}

fn each_play(check: impl Fn(&mut Wire, Option<Span>, &str)) {
    for seed in 0..SEEDS {
        for span in [
            None,
            Some(Span::Request),
            Some(Span::Transaction),
            Some(LOAN),
        ] {
            let mut wire = play(seed, span);
            let context = format!("seed {seed}: {:?}", wire.requests);
            check(&mut wire, span, &context);
            assert!(span.is_none() || !wire.server.has_run_bare, "{context}");
            assert_replies_are_true(&wire, span, &context);
        }
    }
}

fn assert_replies_are_true(wire: &Wire, span: Option<Span>, context: &str) {
    let mut uncommitted = Vec::new();
    for (sql, reply) in wire.requests.iter().zip(wire.replies()) {
        match &reply {
            _ if sql.is_empty() || span.is_none() => {}
            Ok(false) => uncommitted.push(sql),
            Err(error) if error.code().code() == "40001" => {
                let is_stored = uncommitted.drain(..).any(|it| wire.has_stored_any_of(it));
                assert!(!is_stored, "{sql}, {context}");
            }
            _ => uncommitted.clear(),
        }
        let is_one_write = sql.starts_with(['I', 'C']) && !sql.contains([';', 'M']);
        match reply {
            Ok(_) if sql == "COMMIT" && span == Some(Span::Transaction) => {
                assert!(wire.server.commits > 0, "{context}")
            }
            Ok(true) if is_one_write => assert!(wire.has_stored_any_of(sql), "{sql}, {context}"),
            Err(error) if error.is_refusal() && error.note() != Some(IN_DOUBT) => {
                assert!(!wire.has_stored_any_of(sql), "{sql}, {context}");
            }
            _ => {}
        }
    }
}

#[test]
fn each_request_gets_one_reply_and_only_a_procedure_or_a_cancel_leaves_doubt() {
    each_play(|wire, span, context| {
        wire.deliver_all();
        assert_eq!(wire.replies().len(), wire.requests.len(), "{context}");
        assert!(!wire.machine.is_probing(), "{context}");
        let outcomes = wire.machine.report().outcomes;
        match outcomes.any_unknown {
            true => assert!(
                ["CALL", "slow", "COPY"]
                    .iter()
                    .any(|it| context.contains(it))
            ),
            // The COMMIT behind a failed BEGIN commits nothing, and does not count.
            false if span.is_some() => assert!(outcomes.commits >= wire.server.stored.len().min(1)),
            false => assert_eq!(outcomes.commits, wire.server.commits, "{context}"),
        }
    });
}

#[test]
fn no_cut_hides_a_commit_or_makes_one_up() {
    let proofs = std::cell::Cell::new(0);
    each_play(|wire, _, context| {
        let last_words = match wire.rng.u8(..3) {
            0 => Vec::new(),
            1 => frame(b'E', &[FATAL]),
            // A proxy's own error, after which it may relay on.
            _ => [&frame(b'E', &[b"SERROR\0CXX000\0\0"]), IDLE].concat(),
        };
        wire.read
            .extend(reply(&mut wire.machine, &last_words, wire.now));
        wire.machine.lost();
        wire.deliver_some();
        let outcomes = wire.machine.report().outcomes;
        // Only after a proxy's own error can a request have run outside its transaction.
        if wire.is_exactly_once && !last_words.ends_with(IDLE) && !context.contains("slow") {
            assert!(!outcomes.any_unknown, "{context}");
            assert!(
                outcomes.commits > 0 || wire.server.stored.is_empty(),
                "{context}"
            );
            assert!(wire.replies().len() >= wire.requests.len(), "{context}");
        }
        assert!(outcomes.commits <= wire.server.commits, "{context}");
        assert!(
            outcomes.may_have_committed() || wire.server.stored.is_empty(),
            "{context}"
        );
        proofs.set(proofs.get() + u64::from(!outcomes.may_have_committed()));
    });
    assert!(
        proofs.get() > SEEDS,
        "calling everything unknown would pass too"
    );
}
