//! What is sent when. Real poolers are in `tests/suite/poolers`.

use postgres_protocol::IsNull;
use postgres_protocol::message::frontend;

use super::*;

const IDLE: &[u8] = b"Z\0\0\0\x05I";

fn query(sql: &str) -> BytesMut {
    frame(b'Q', &[sql.as_bytes(), b"\0"])
}

fn tags(bytes: &[u8]) -> String {
    whole_frames(bytes).map(|frame| frame[0] as char).collect()
}

fn sent(adapter: &mut Adapter, now: Instant) -> String {
    tags(&adapter.next_for_server(now).0)
}

fn answered(adapter: &mut Adapter) -> String {
    tags(&adapter.next_for_driver(usize::MAX))
}

#[test]
fn only_a_whole_transaction_goes_out_at_once() {
    let now = Instant::now();
    for (requests, at_once) in [
        (&["SELECT 1", "SELECT 2"][..], "Q"),
        (&["BEGIN", "SELECT 1", "COMMIT", "BEGIN"], "QQQ"),
        (&["BEGIN", "SELECT 1; END", "SELECT 2"], "QQ"),
    ] {
        let bytes: Vec<u8> = requests.iter().flat_map(|sql| query(sql)).collect();
        let mut adapter = Adapter::new(true, false, now);
        let taken = adapter.take_requests(&bytes, now);
        assert_eq!(sent(&mut adapter, now), at_once);
        for _ in at_once.chars() {
            assert_eq!(adapter.take_requests(&bytes[taken..], now), 0);
            adapter.received(IDLE, now);
        }
        assert_eq!(
            taken + adapter.take_requests(&bytes[taken..], now),
            bytes.len()
        );

        let mut in_session_mode = Adapter::new(false, true, now);
        assert_eq!(in_session_mode.take_requests(&bytes, now), bytes.len());
    }
}

#[test]
fn a_request_takes_the_place_of_a_probe_while_the_last_reply_is_fresh() {
    let now = Instant::now();
    for shares_backend in [true, false] {
        for (later, to_server, to_driver) in [(FRESH / 2, "Q", "Z"), (FRESH, "S", "")] {
            let mut adapter = Adapter::new(shares_backend, false, now);
            adapter.let_next_probe_wait();
            adapter.take_requests(SYNC, now);
            assert_eq!(
                adapter.next_for_server(now),
                (BytesMut::new(), Some(now + FRESH))
            );

            let mut out = sent(&mut adapter, now + later);
            adapter.take_requests(&query("SELECT 1"), now + later);
            out += &sent(&mut adapter, now + later);
            assert_eq!((&*out, &*answered(&mut adapter)), (to_server, to_driver));
        }
    }
}

#[test]
fn a_probe_that_someone_waits_for_goes_at_once() {
    let now = Instant::now();
    let mut adapter = Adapter::new(true, false, now);
    adapter.take_requests(SYNC, now);
    assert_eq!(sent(&mut adapter, now), "S");
}

#[test]
fn a_reply_is_edited_alike_however_it_is_split() {
    let now = Instant::now();
    let (mut prepare, mut run) = (BytesMut::new(), BytesMut::new());
    frontend::parse("s0", "TABLE t", [], &mut prepare).unwrap();
    frontend::describe(b'S', "s0", &mut prepare).unwrap();
    frontend::sync(&mut prepare);
    let no_value = |(), _: &mut _| Ok(IsNull::Yes);
    assert!(frontend::bind("", "s0", [], [], no_value, [1], &mut run).is_ok());
    frontend::execute("", 0, &mut run).unwrap();
    frontend::sync(&mut run);
    frontend::close(b'S', "s0", &mut run).unwrap();
    frontend::sync(&mut run);

    let (parsed, bound) = (frame(b'1', &[]), frame(b'2', &[]));
    let columns = frame(b'T', &[b"\0\x01n\0", &[7; 18]]);
    let described = [&parsed[..], &frame(b't', &[&[0, 0]]), &columns, IDLE].concat();
    let (row, done) = (frame(b'D', &[&[b'Z'; 40]]), frame(b'C', &[b"SELECT 2\0"]));
    let reply = [&parsed[..], &bound, &columns, &row, &row, &done, IDLE].concat();
    let expected = [&bound[..], &row, &row, &done, IDLE, &frame(b'3', &[])].concat();
    for size in 1..=reply.len() {
        let mut adapter = Adapter::new(true, false, now);
        adapter.take_requests(&prepare, now);
        described
            .chunks(size)
            .for_each(|bytes| adapter.received(bytes, now));
        assert_eq!(adapter.next_for_driver(usize::MAX), described);
        assert_eq!(adapter.take_requests(&run, now), run.len());
        reply
            .chunks(size)
            .for_each(|bytes| adapter.received(bytes, now));
        assert_eq!(adapter.next_for_driver(usize::MAX), expected);

        let (to_server, _) = adapter.next_for_server(now);
        assert_eq!(tags(&to_server), "PDSPBDES");
        assert!(!to_server.windows(2).any(|name| name == b"s0"));
    }
}

#[test]
fn a_long_script_is_read_to_its_end() {
    let now = Instant::now();
    for (end, at_once) in [("", "QQQ"), ("COMMIT", "QQ")] {
        let script = query(&("DROP TABLE t; ".repeat(1000) + end));
        let bytes = [query("BEGIN"), script, query("COMMIT")].concat();
        let mut adapter = Adapter::new(true, false, now);
        adapter.take_requests(&bytes, now);
        assert_eq!(sent(&mut adapter, now), at_once);
    }
}
