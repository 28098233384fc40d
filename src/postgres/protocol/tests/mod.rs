mod pipelines;
mod server;

use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::frames::{SYNC, frame, frames, query};
use super::{Event, Keeper, Machine, Peer, Pooler, WireError};

const IDLE: &[u8] = b"Z\0\0\0\x05I";
const FATAL: &[u8] = b"SFATAL\0C57P01\0Ff.c\0L1\0Rr\0\0";

fn prepare(name: &str, sql: &str) -> Vec<u8> {
    let parse = frame(b'P', &[name.as_bytes(), b"\0", sql.as_bytes(), b"\0\0\0"]);
    [
        parse,
        frame(b'D', &[b"S", name.as_bytes(), b"\0"]),
        SYNC.into(),
    ]
    .concat()
}

fn run(name: &str) -> Vec<u8> {
    let bind = frame(b'B', &[b"\0", name.as_bytes(), b"\0\0\0\0\0\0\x01\0\x01"]);
    [bind, frame(b'E', &[&[0; 5]]), SYNC.into()].concat()
}

fn tags(bytes: &[u8]) -> String {
    frames(bytes).map(|(tag, _)| tag as char).collect()
}

fn logged_in(pooler: Pooler, now: Instant) -> Machine {
    let mut machine = Machine::default();
    machine.start(b"");
    let greeting = [
        frame(b'R', &[&[0; 4]]),
        frame(b'K', &[&[0; 8]]),
        IDLE.into(),
    ];
    assert_eq!(tags(&reply(&mut machine, &greeting.concat(), now)), "RKZ");
    machine.logged_in(&Peer {
        pooler,
        keeper: match pooler {
            Pooler::Transaction => Keeper::Nobody,
            _ => Keeper::Backend,
        },
        is_writable: true,
        server: (0, None),
        tells_xid: false,
        era: 0,
    });
    machine
}

/// Gives the machine the server's bytes, and returns the driver's.
fn reply(machine: &mut Machine, bytes: &[u8], now: Instant) -> Vec<u8> {
    let mut read = bytes[..machine.receive(bytes, now)].to_vec();
    machine.take_for_driver(usize::MAX, |more| read.extend(more));
    read
}

/// Gives it the driver's bytes, and returns the tags of the server's.
fn send(machine: &mut Machine, bytes: &[u8], now: Instant) -> String {
    machine.send(bytes, now);
    tags(&machine.take_for_server())
}

#[test]
fn behind_a_pooler_only_a_whole_transaction_goes_out_at_once() {
    let (now, script) = (Instant::now(), "DROP TABLE t; ".repeat(1000));
    for (requests, at_once) in [
        (&["SELECT 1", "SELECT 2"][..], "Q"),
        (&["BEGIN", "SELECT 1", "COMMIT", "BEGIN"], "QQQ"),
        (&["BEGIN", &format!("{script} END"), "SELECT 2"], "QQ"),
        (&["BEGIN", &script, "COMMIT"], "QQQ"),
    ] {
        let bytes: Vec<u8> = requests.iter().flat_map(|sql| query(sql)).collect();
        let mut machine = logged_in(Pooler::Transaction, now);
        assert_eq!(send(&mut machine, &bytes, now), at_once);
        for _ in at_once.chars() {
            assert_eq!(send(&mut machine, b"", now), "");
            reply(&mut machine, &[&frame(b'I', &[]), IDLE].concat(), now);
        }
        assert_eq!(
            send(&mut machine, b"", now).len(),
            requests.len() - at_once.len()
        );

        let mut in_session_mode = logged_in(Pooler::Session, now);
        assert_eq!(
            send(&mut in_session_mode, &bytes, now).len(),
            requests.len()
        );
    }
}

#[test]
fn a_request_takes_the_place_of_a_probe_that_nobody_waits_for() {
    let (now, fresh) = (Instant::now(), Duration::from_millis(10));
    for pooler in [Pooler::Transaction, Pooler::Session] {
        for (later, sent) in [(now + fresh / 2, "Q"), (now + fresh, "S")] {
            let mut machine = logged_in(pooler, now);
            machine.probe_soon(now);
            assert_eq!(machine.deadline(), Some(now + fresh));
            assert!(machine.is_probing() && !machine.is_working());
            machine.tick(later);
            assert_eq!(send(&mut machine, &query("SELECT 1"), later), sent);
            assert_eq!(machine.deadline(), None);
        }
        assert_eq!(send(&mut logged_in(pooler, now), SYNC, now), "S");
    }
    let mut direct = logged_in(Pooler::None, now);
    direct.probe_soon(now);
    assert_eq!(send(&mut direct, b"", now), "");
    assert_eq!(send(&mut direct, b"", now + fresh / 10), "S");
    assert!(reply(&mut direct, IDLE, now).is_empty() && !direct.is_probing());
}

#[test]
fn an_unnamed_statements_reply_is_edited_alike_however_it_is_split() {
    let now = Instant::now();
    let close = [&frame(b'C', &[b"Ss0\0"]), SYNC].concat();
    let (parsed, bound) = (frame(b'1', &[]), frame(b'2', &[]));
    let columns = frame(b'T', &[b"\0\x01n\0", &[7; 18]]);
    let described = [&parsed[..], &frame(b't', &[&[0, 0]]), &columns, IDLE].concat();
    let (row, done) = (frame(b'D', &[&[b'Z'; 3000]]), frame(b'C', &[b"SELECT 2\0"]));
    let rows = [&parsed[..], &bound, &columns, &row, &row, &done, IDLE].concat();
    let expected = [&bound[..], &row, &row, &done, IDLE, &frame(b'3', &[]), IDLE].concat();
    for size in (1..50).chain([3003, rows.len()]) {
        let mut machine = logged_in(Pooler::Transaction, now);
        let mut exchange = |request: &[u8], answer: &[u8]| {
            machine.send(request, now);
            let sent = machine.take_for_server();
            assert!(!sent.windows(2).any(|name| name == b"s0"));
            let read = answer
                .chunks(size)
                .flat_map(|bytes| reply(&mut machine, bytes, now));
            (tags(&sent), read.collect::<Vec<_>>())
        };
        let prepared = exchange(&prepare("s0", "TABLE t"), &described);
        assert_eq!(prepared, ("PDS".to_owned(), described.clone()));
        let ran = exchange(&[run("s0"), close.clone()].concat(), &rows);
        assert_eq!(ran, ("PBDES".to_owned(), expected.clone()));
    }
}

#[test]
fn a_large_result_passes_uncopied_and_only_its_end_waits() {
    let (now, megabyte) = (Instant::now(), vec![b'x'; 1 << 20]);
    for (sql, held) in [("SELECT 1", 0), ("DELETE FROM t RETURNING *", 1)] {
        let mut machine = logged_in(Pooler::None, now);
        send(&mut machine, &query(sql), now);
        let header = [&b"D"[..], &(4_u32 + (8 << 20)).to_be_bytes()].concat();
        assert!(reply(&mut machine, &header, now).is_empty());
        let halves = megabyte
            .chunks(1 << 19)
            .map(|half| reply(&mut machine, half, now));
        assert_eq!(halves.filter(Vec::is_empty).count(), held);
        for _ in 1..8 {
            assert_eq!(machine.receive(&megabyte, now), megabyte.len());
        }
        assert!(reply(&mut machine, &frame(b'C', &[b"SELECT 1\0"]), now).is_empty());
        assert_eq!(tags(&reply(&mut machine, IDLE, now)), "CZ");
    }
}

#[test]
fn garbage_never_panics() {
    // Mostly short lengths and known tags, so that it gets past the framing.
    let (now, alphabet) = (
        Instant::now(),
        b"\0\0\0\0\0\0\0\0\0\0\0\0\x03\x05\x09\x0cCEZNSKGHDTt1",
    );
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let mut machine = logged_in([Pooler::None, Pooler::Transaction][rng.usize(..2)], now);
        for _ in 0..12 {
            let requests = [
                prepare("s0", "TABLE t"),
                run("s0"),
                query("COMMIT"),
                SYNC.into(),
            ];
            send(&mut machine, &requests[rng.usize(..4)], now);
            let body =
                Vec::from_iter((0..rng.usize(..30)).map(|_| alphabet[rng.usize(..alphabet.len())]));
            let tag = alphabet[rng.usize(12..alphabet.len())];
            reply(
                &mut machine,
                &if rng.u8(..20) == 0 {
                    body
                } else {
                    frame(tag, &[&body])
                },
                now,
            );
        }
        machine.abort("the test is over");
        assert!(!machine.may_yet_commit());
    }
}

#[test]
fn a_request_that_crosses_an_idle_timeout_was_never_read() {
    for (answer, is_unknown) in [(Vec::new(), false), (frame(b'2', &[]), true)] {
        let now = Instant::now();
        let mut machine = logged_in(Pooler::None, now);
        send(&mut machine, &query("INSERT INTO t VALUES (1)"), now);
        let timeout = frame(b'E', &[b"SFATAL\0C57P05\0Ff.c\0L1\0Rr\0\0"]);
        reply(&mut machine, &[answer, timeout].concat(), now);
        assert_eq!(machine.report().outcomes.any_unknown, is_unknown);
    }
}

#[test]
fn a_commit_that_our_signal_may_have_hit_is_not_believed() {
    for (may_have_hit, read) in [(true, "EZEZ"), (false, "CZ")] {
        let now = Instant::now();
        let mut machine = logged_in(Pooler::None, now);
        send(&mut machine, &query("INSERT INTO t VALUES (1)"), now);
        machine.signal_leaves();
        machine.signal_ends(may_have_hit);
        let success = [&frame(b'C', &[b"INSERT 0 1\0"]), IDLE].concat();
        assert_eq!(tags(&reply(&mut machine, &success, now)), read);
        assert_eq!(machine.report().outcomes.any_unknown, may_have_hit);
        let ended = may_have_hit.then_some(Event::Ended(WireError::Unreplicated));
        assert_eq!(machine.next_event(), ended);
    }
}

#[test]
fn a_commit_succeeds_whatever_follows_its_tag() {
    let cancelled = frame(b'E', &[b"SERROR\0C57014\0Ff.c\0L1\0Rr\0\0"]);
    for (rest, read) in [
        ([&cancelled, IDLE].concat(), "CZ"),
        (frame(b'E', &[FATAL]), "CZE"),
    ] {
        let now = Instant::now();
        let mut machine = logged_in(Pooler::None, now);
        send(&mut machine, &query("COMMIT"), now);
        let answer = [frame(b'C', &[b"COMMIT\0"]), rest].concat();
        assert_eq!(tags(&reply(&mut machine, &answer, now)), read);
        assert!(machine.report().outcomes.all_committed());
    }
}
