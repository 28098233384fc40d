//! Writes per second through a failover. Each pool has a strip of its own, because lines that
//! share one would hide each other at the full rate and at zero.

use bench::peer::Kind;
use bench::svg::{Anchor, BLUE, GREEN, INK, LEFT, ORANGE, PURPLE, RIGHT, Stroke, Svg, YELLOW};
use tokio::time::Instant;

use crate::app::{Call, PACE, WRITERS};
use crate::outcome::{Outcome, Timeline};

/// The title, the pool, the same with helpful settings, and the colour.
const STRIPS: [(&str, Kind, Option<Kind>, &str); 5] = [
    ("mendpool", Kind::Mendpool, None, GREEN),
    (
        "deadpool-postgres",
        Kind::Deadpool,
        Some(Kind::DeadpoolTuned),
        ORANGE,
    ),
    ("deadpool, Verified", Kind::DeadpoolVerified, None, YELLOW),
    ("bb8-postgres", Kind::Bb8, Some(Kind::Bb8Tuned), BLUE),
    ("sqlx", Kind::Sqlx, Some(Kind::SqlxTuned), PURPLE),
];
const TUNED: Stroke = Stroke::dashed(INK, 1.5, "5 4");

// Seconds, from the fault.
const FROM: f64 = -2.5;
const TO: f64 = 10.0;
const BUCKET: f64 = 0.5;

// Pixels.
const TOP: f64 = 88.0;
const STRIP: f64 = 62.0;
const FULL_RATE: f64 = 38.0;

pub fn draw(timeline: &Timeline, outcomes: &[Outcome]) -> Option<Svg> {
    let find = |kind| outcomes.iter().find(|outcome| outcome.kind == kind);
    let full_rate = f64::from(WRITERS) / PACE.as_secs_f64();
    let bottom = TOP + STRIP * STRIPS.len() as f64;
    let mut svg = Svg::new(
        bottom + 34.0,
        "Successful writes per second through a failover",
        "Solid: no further settings. Dashed: with timeouts and checks for a writable server added.",
    );
    let (crash, mended) = (x(0.0), x(since(timeline.fault, timeline.mended?)));
    svg.shade(crash, TOP, mended - crash, bottom - TOP + 6.0);
    for (x, anchor, event) in [
        (crash, Anchor::End, "the primary crashes"),
        (crash.midpoint(mended), Anchor::Middle, "DNS: a standby"),
        (mended, Anchor::Start, "DNS: the new primary"),
    ] {
        svg.text(x, TOP - 8.0, anchor, event);
    }
    for (index, (title, kind, tuned, colour)) in STRIPS.into_iter().enumerate() {
        let zero = TOP + STRIP * (index + 1) as f64;
        let y = |rate| zero - FULL_RATE * rate / full_rate;
        for rate in [0.0, full_rate] {
            svg.grid_line(y(rate), &format!("{rate:.0}"));
        }
        let stroke = Stroke::solid(colour);
        svg.line(points(timeline, find(kind)?, y), stroke);
        if let Some(tuned) = tuned {
            svg.line(points(timeline, find(tuned)?, y), TUNED);
        }
        svg.name(zero - FULL_RATE / 2.0 + 4.0, stroke, title);
    }
    for second in (FROM as i32..=TO as i32).step_by(2) {
        let label = format!("{second} s");
        svg.text(x(second.into()), bottom + 24.0, Anchor::Middle, &label);
    }
    Some(svg)
}

fn points(timeline: &Timeline, outcome: &Outcome, y: impl Fn(f64) -> f64) -> Vec<(f64, f64)> {
    let successes = outcome.calls.iter().filter_map(Call::succeeded_at);
    let times: Vec<_> = successes.map(|at| since(timeline.fault, at)).collect();
    let points = (0..((TO - FROM) / BUCKET) as u32).map(|bucket| {
        let start = FROM + f64::from(bucket) * BUCKET;
        let count = times
            .iter()
            .filter(|time| (start..start + BUCKET).contains(time))
            .count();
        (x(start + BUCKET / 2.0), y(count as f64 / BUCKET))
    });
    points.collect()
}

/// Negative if `at` is earlier.
fn since(origin: Instant, at: Instant) -> f64 {
    (at - origin).as_secs_f64() - (origin - at).as_secs_f64()
}

fn x(seconds: f64) -> f64 {
    LEFT + (RIGHT - LEFT) * (seconds - FROM) / (TO - FROM)
}
