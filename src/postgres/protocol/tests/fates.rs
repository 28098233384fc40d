//! Random pipelines, cut at random, with each fate checked against the model's truth.

use fastrand::Rng;

use super::model::{Request, Server, Statement};
use super::{frame, logged_in};
use crate::postgres::protocol::{RequestOutcome, Scanner, Seen};

/// The client, the scanner, and a server that runs at once whatever has been sent.
struct Wire {
    rng: Rng,
    scanner: Scanner,
    server: Server,
    /// Of the server's frames.
    delivered: usize,
    requests: u64,
}

impl Wire {
    fn send(&mut self, frames: &[(u8, &[u8])]) -> u64 {
        frames
            .iter()
            .for_each(|(tag, body)| self.scanner.sent(&frame(*tag, body)));
        self.requests += 1;
        self.requests
    }

    fn send_extended(&mut self, sql: &str) -> u64 {
        let parse = format!("\0{sql}\0\0\0");
        self.send(&[
            (b'P', parse.as_bytes()),
            (b'B', b"\0\0"),
            (b'E', b"\0"),
            (b'S', b""),
        ])
    }

    fn deliver(&mut self, frames: usize) {
        let until = self
            .delivered
            .saturating_add(frames)
            .min(self.server.output.len());
        self.scanner
            .received(&self.server.output[self.delivered..until].concat());
        self.delivered = until;
    }

    fn deliver_some(&mut self) {
        let frames = self.rng.usize(..6);
        self.deliver(frames);
    }

    fn request(&mut self, request: &Request) {
        match *request {
            Request::Probe => {
                self.send(&[(b'S', b"")]);
                self.server.ready();
            }
            Request::Batch(ref statements) => {
                let texts: Vec<_> = statements
                    .iter()
                    .map(|statement| statement.text())
                    .collect();
                let number = self.send(&[(b'Q', (texts.join("; ") + "\0").as_bytes())]);
                self.server.run(number, statements, false);
            }
            Request::Extended(statement) => {
                let number = self.send_extended(statement.text());
                self.server.run(number, &[statement], true);
            }
            Request::Copy { good_data, dropped } => {
                let number = self.send_extended("COPY t FROM STDIN");
                let has_begun = self.server.begin_copy(number);
                // The driver sends data once the server has asked for it, but may give up earlier.
                let end = if has_begun && !dropped {
                    self.deliver(usize::MAX);
                    self.send(&[(b'd', b"1\n"), (b'c', b""), (b'S', b"")])
                } else {
                    self.deliver_some();
                    self.send(&[(b'f', b"\0"), (b'S', b"")])
                };
                match has_begun {
                    true => self.server.end_copy(end, good_data && !dropped),
                    false => self.server.ready(),
                }
                // The second ReadyForQuery of a COPY that fails before the server reads on.
                if has_begun && !good_data && self.rng.bool() {
                    self.server.ready();
                }
            }
        }
        self.deliver_some();
    }

    fn fates(mut self) -> Vec<(u64, RequestOutcome)> {
        let seen = std::iter::from_fn(|| self.scanner.next_seen());
        let given = seen.filter_map(|seen| match seen {
            Seen::Fate { request, fate } => Some((request, fate)),
            _ => None,
        });
        let mut fates: Vec<_> = given.collect();
        fates.extend(self.scanner.numbered_fates_if_cut());
        fates
    }
}

fn random_request(rng: &mut Rng) -> Request {
    let statement = |rng: &mut Rng| Statement::ALL[rng.usize(..Statement::ALL.len())];
    match rng.u8(..10) {
        0 => Request::Probe,
        1 => Request::Copy {
            good_data: rng.u8(..3) > 0,
            dropped: rng.u8(..3) == 0,
        },
        2..=5 => Request::Extended(statement(rng)),
        _ => Request::Batch((0..rng.usize(1..4)).map(|_| statement(rng)).collect()),
    }
}

fn play(seed: u64) -> (Wire, Vec<Request>) {
    let mut wire = Wire {
        rng: Rng::with_seed(seed),
        scanner: logged_in(),
        server: Server::default(),
        delivered: 0,
        requests: 0,
    };
    let requests: Vec<_> = (0..wire.rng.usize(1..8))
        .map(|_| random_request(&mut wire.rng))
        .collect();
    requests.iter().for_each(|request| wire.request(request));
    (wire, requests)
}

const SEEDS: u64 = 20_000;

#[test]
fn whole_replies_give_the_models_fates() {
    let mut compared = 0;
    for seed in 0..SEEDS {
        let (mut wire, requests) = play(seed);
        wire.deliver(usize::MAX);
        // Here the scanner must assume more than happens: a procedure in a batch cannot commit.
        let is_unclear = |request: &Request| matches!(request, Request::Batch(all) if all.len() > 1 && all.contains(&Statement::Procedure));
        if !wire.scanner.is_out_of_step() && !requests.iter().any(is_unclear) {
            let expected = std::mem::take(&mut wire.server.fates);
            assert_eq!(wire.fates(), expected, "seed {seed}: {requests:?}");
            compared += 1;
        }
    }
    assert!(compared > SEEDS / 3, "{compared}");
}

#[test]
fn no_cut_hides_a_commit_or_makes_one_up() {
    let mut proofs = 0;
    for seed in 0..SEEDS {
        let (mut wire, requests) = play(seed);
        match wire.rng.u8(..4) {
            0 => wire.scanner.lost(),
            1 => wire
                .scanner
                .received(&frame(b'E', b"SFATAL\0C57P01\0Ff.c\0L1\0Rr\0\0")),
            // A proxy's own error, after which it may relay on.
            2 => wire
                .scanner
                .received(&[frame(b'E', b"SERROR\0CXX000\0\0"), frame(b'Z', b"I")].concat()),
            _ => {}
        }
        wire.deliver_some();
        let (server, count) = (std::mem::take(&mut wire.server), wire.requests);
        let fates = wire.fates();
        for request in 1..=count {
            let has = |fate| fates.contains(&(request, fate));
            let context = || format!("seed {seed}, request {request} of {requests:?}: {fates:?}");
            if has(RequestOutcome::Committed) {
                assert!(
                    server.fates.contains(&(request, RequestOutcome::Committed)),
                    "{}",
                    context()
                );
            } else if !has(RequestOutcome::Unknown) {
                assert!(!server.stored_by.contains(&request), "{}", context());
                proofs += 1;
            }
        }
    }
    assert!(
        proofs > SEEDS,
        "calling everything unknown would pass too: {proofs}"
    );
}

#[test]
fn a_request_that_crosses_an_idle_timeout_was_never_read() {
    for (answer, fate) in [
        (&b""[..], RequestOutcome::NotSent),
        (&frame(b'2', b""), RequestOutcome::Unknown),
    ] {
        let mut scanner = logged_in();
        scanner.sent(&frame(b'Q', b"INSERT INTO t VALUES (1)\0"));
        scanner.received(&[answer, &frame(b'E', b"SFATAL\0C57P05\0Ff.c\0L1\0Rr\0\0")].concat());
        assert_eq!(scanner.fates_if_cut().collect::<Vec<_>>(), [fate]);
    }
}

#[test]
fn a_commit_that_our_signal_may_have_hit_is_not_believed() {
    for (may_have_hit, fates) in [(true, &[RequestOutcome::Unknown][..]), (false, &[])] {
        let mut scanner = logged_in();
        scanner.sent(&frame(b'Q', b"INSERT INTO t VALUES (1)\0"));
        scanner.signal_leaves();
        scanner.signal_ends(may_have_hit);
        scanner.received(&[frame(b'C', b"INSERT 0 1\0"), frame(b'Z', b"I")].concat());
        assert_eq!(scanner.fates_if_cut().collect::<Vec<_>>(), fates);
    }
}
