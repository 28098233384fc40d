mod fates;
mod model;

use fastrand::Rng;

use super::{RequestOutcome, Scanner, Seen, WireError};

fn frame(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn logged_in() -> Scanner {
    let mut scanner = Scanner::new();
    scanner.sent(&frame(0, b"\0\x03\0\0user\0app\0\0")[1..]);
    scanner.sent(&frame(b'p', b"secret\0"));
    scanner.received(&[frame(b'K', b"\0\0\0\x07\0\0\0\x09"), frame(b'Z', b"I")].concat());
    assert_eq!(scanner.next_seen(), None);
    scanner
}

fn random_frames(rng: &mut Rng, from_client: bool) -> Vec<u8> {
    let long = [b"SELECT ".as_slice(), &[b'1'; 9000], b"\0"].concat();
    let client: &[(u8, &[u8])] = &[
        (b'Q', b"COMMIT\0"),
        (b'Q', &long),
        (b'P', b"s1\0SELECT 1\0\0\0"),
        (b'B', b"\0s1\0"),
        (b'E', b"\0"),
        (b'C', b"Ss1\0"),
        (b'S', b""),
        (b'd', &long),
        (b'c', b""),
    ];
    let server: &[(u8, &[u8])] = &[
        (b'1', b""),
        (b'2', b""),
        (b'D', &long),
        (b'C', b"ROLLBACK\0"),
        (b'C', b"DISCARD ALL\0"),
        (b'E', b"SERROR\0C25006\0Mno\0\0"),
        (b'E', &long),
        (b'N', b"SWARNING\0C57P02\0\0"),
        (b'S', b"in_hot_standby\0on\0"),
        (b'G', b"\0\0\0"),
        (b'Z', b"I"),
        (b'Z', b"T"),
    ];
    let choices = if from_client { client } else { server };
    let frames = (0..rng.usize(1..6)).map(|_| choices[rng.usize(..choices.len())]);
    frames.flat_map(|(tag, body)| frame(tag, body)).collect()
}

fn feed(scanner: &mut Scanner, from_client: bool, bytes: &[u8]) {
    if from_client {
        scanner.sent(bytes);
    } else {
        scanner.received(bytes);
    }
}

fn assert_splits_do_not_matter(bytes_for: impl Fn(&mut Rng, bool) -> Vec<u8>) {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (mut whole, mut split) = (logged_in(), logged_in());
        for _ in 0..12 {
            let from_client = rng.bool();
            let bytes = bytes_for(&mut rng, from_client);
            feed(&mut whole, from_client, &bytes);
            let mut rest = bytes.as_slice();
            while !rest.is_empty() {
                let most = [1, 7, 5000][rng.usize(..3)];
                let piece;
                (piece, rest) = rest.split_at(rng.usize(..=most.min(rest.len())));
                feed(&mut split, from_client, piece);
            }
            assert_eq!(whole, split, "seed {seed}");
        }
    }
}

#[test]
fn any_split_of_the_bytes_gives_the_same_result() {
    assert_splits_do_not_matter(random_frames);
}

#[test]
fn garbage_never_panics() {
    // Mostly short lengths and known tags, so that it gets past the framing.
    let alphabet = b"\0\0\0\0\0\0\0\0\0\0\0\0\x03\x05\x09\x0c\xffQPCEZNSKG1";
    assert_splits_do_not_matter(|rng, _| {
        (0..200)
            .map(|_| alphabet[rng.usize(..alphabet.len())])
            .collect()
    });
}

#[test]
fn a_huge_frame_takes_constant_memory() {
    for tag in [b'D', b'E'] {
        let mut scanner = logged_in();
        scanner.sent(&frame(b'Q', b"SELECT 1\0"));
        scanner.received(&[&[tag][..], &((1_u32 << 30) + 4).to_be_bytes()].concat());
        let megabyte = vec![b'x'; 1 << 20];
        for _ in 0..1024 {
            scanner.received(&megabyte);
            assert!(scanner.heap_bytes() <= 8192);
        }
        scanner.received(&frame(b'Z', b"I"));
        assert_eq!((scanner.outstanding(), scanner.heap_bytes()), (0, 0));
    }
}

#[test]
fn probes_are_outstanding_but_are_not_work() {
    let mut scanner = logged_in();
    assert_eq!((scanner.key(), scanner.outstanding()), (Some((7, 9)), 0));
    scanner.sent(&[frame(b'C', b"Ss1\0"), frame(b'S', b""), frame(b'S', b"")].concat());
    assert_eq!((scanner.outstanding(), scanner.is_working()), (2, false));
    scanner.sent(&frame(b'Q', b"BEGIN\0")[..1]);
    assert!(scanner.is_working());
}

#[test]
fn copy_in_swallows_one_sync() {
    let mut scanner = logged_in();
    scanner.sent(&[frame(b'B', b""), frame(b'E', b""), frame(b'S', b"")].concat());
    scanner.received(&[frame(b'2', b""), frame(b'G', b"")].concat());
    assert!(scanner.is_working() && !scanner.awaits_reply());
    scanner.sent(&[frame(b'd', b"1\n"), frame(b'c', b""), frame(b'S', b"")].concat());
    scanner.received(&[frame(b'C', b"COPY 1\0"), frame(b'Z', b"I")].concat());
    let committed = Seen::Fate {
        request: 2,
        fate: RequestOutcome::Committed,
    };
    assert_eq!(
        (scanner.outstanding(), scanner.next_seen()),
        (0, Some(committed))
    );
    scanner.received(&frame(b'Z', b"I"));
    assert_eq!(
        scanner.next_seen(),
        Some(Seen::WireError(WireError::OutOfStep))
    );
}
