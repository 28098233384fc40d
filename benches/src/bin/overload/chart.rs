//! Completed against offered load, with a line for each pool.

use bench::svg::{Anchor, BLUE, GREEN, LEFT, MARGIN, ORANGE, PURPLE, RIGHT, Stroke, Svg};

use crate::app::{CONNECTIONS, PATIENCE, WORK};
use crate::figures::Figures;
use crate::style::Style;

// Pixels.
const TOP: f64 = 72.0;
const BOTTOM: f64 = 332.0;
const LEGEND_ROW: f64 = 38.0;
const LEGEND_LINE: f64 = 60.0;

/// `loads` are in order, and the figures of each pool follow each other.
pub fn draw(loads: &[f64], figures: &[Figures]) -> Svg {
    let mut svg = Svg::new(
        BOTTOM + 54.0,
        "Completed calls under overload, as a share of capacity",
        &format!(
            "{CONNECTIONS} connections, calls of {WORK:?}, and callers that give up after \
             {PATIENCE:?}. Green: mendpool."
        ),
    );
    // Logarithmic, so that the low loads do not crowd together.
    let (lowest, highest) = (loads[0], loads[loads.len() - 1]);
    let x = |load: f64| LEFT + (RIGHT - LEFT) * (load / lowest).log(highest / lowest);
    let y = |percent: f64| BOTTOM - (BOTTOM - TOP) * percent / 100.0;

    for percent in [0.0, 25.0, 50.0, 75.0, 100.0] {
        svg.grid_line(y(percent), &format!("{percent} %"));
    }
    for &load in loads {
        svg.text(x(load), BOTTOM + 22.0, Anchor::Middle, &format!("{load}×"));
    }
    let axis = "Offered load, as a multiple of capacity";
    svg.text(LEFT.midpoint(RIGHT), BOTTOM + 44.0, Anchor::Middle, axis);

    for (index, curve) in figures.chunk_by(|a, b| a.style == b.style).enumerate() {
        let (name, stroke) = look(curve[0].style);
        let points = curve.iter().map(|at| (x(at.load), y(at.completed)));
        svg.line(points, stroke);
        let row = TOP + 4.0 + LEGEND_ROW * index as f64;
        svg.name(row, stroke, name);
        svg.line(
            [MARGIN, MARGIN + LEGEND_LINE].map(|x| (x, row + 10.0)),
            stroke,
        );
    }
    svg
}

/// Most are dashed, so that lines that coincide show through each other.
fn look(style: Style) -> (&'static str, Stroke) {
    match style {
        Style::ScopeTimeout => ("a scope's timeout", Stroke::solid(GREEN)),
        Style::Execute => ("execute + timeout", Stroke::dashed(GREEN, 2.0, "9 5")),
        Style::Get => ("get + timeout", Stroke::dashed(GREEN, 2.0, "2 4")),
        Style::AcquireTimeout => ("acquire_timeout", Stroke::dashed(GREEN, 2.0, "12 4 2 4")),
        Style::Deadpool => ("deadpool-postgres", Stroke::dashed(ORANGE, 2.0, "none")),
        Style::Bb8 => ("bb8-postgres", Stroke::dashed(BLUE, 2.0, "7 7")),
        Style::Sqlx => ("sqlx", Stroke::dashed(PURPLE, 2.0, "3 6")),
    }
}
