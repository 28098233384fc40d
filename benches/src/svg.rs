//! The parts that the charts are drawn from. Lengths are in pixels.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};

// These colours suit light and dark pages.
pub const INK: &str = "#737d87";
pub const GREEN: &str = "#1a9e6e";
pub const ORANGE: &str = "#d9661f";
pub const YELLOW: &str = "#b08800";
pub const BLUE: &str = "#3b86e0";
pub const PURPLE: &str = "#b45fd1";

const WIDTH: f64 = 800.0;
/// The plot's left edge, which leaves room for the pools' names.
pub const LEFT: f64 = 190.0;
pub const RIGHT: f64 = WIDTH - 24.0;
pub const MARGIN: f64 = 8.0;

pub struct Svg(String);

/// The part of a text that lies at its `x`.
#[derive(Clone, Copy)]
pub enum Anchor {
    Start,
    Middle,
    End,
}

#[derive(Clone, Copy)]
pub struct Stroke {
    colour: &'static str,
    width: f64,
    dashes: &'static str,
}

impl Stroke {
    pub const fn solid(colour: &'static str) -> Self {
        Self::dashed(colour, 3.0, "none")
    }

    /// `dashes` has the lengths of dashes and gaps, in turn.
    pub const fn dashed(colour: &'static str, width: f64, dashes: &'static str) -> Self {
        Self {
            colour,
            width,
            dashes,
        }
    }
}

impl Svg {
    pub fn new(height: f64, title: &str, subtitle: &str) -> Self {
        Self(format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">
<title>{title}</title>
<text x="{MARGIN}" y="22" font-size="17" font-weight="bold">{title}</text>
<text x="{MARGIN}" y="43">{subtitle}</text>
"#
        ))
    }

    pub fn text(&mut self, x: f64, y: f64, anchor: Anchor, text: &str) {
        self.add(&format!(
            r#"<text x="{x:.1}" y="{y}" text-anchor="{anchor}">{text}</text>"#
        ));
    }

    /// A pool's name, left of the plot.
    pub fn name(&mut self, y: f64, stroke: Stroke, name: &str) {
        let colour = stroke.colour;
        self.add(&format!(
            r#"<text x="{MARGIN}" y="{y}" font-weight="bold" fill="{colour}">{name}</text>"#
        ));
    }

    /// A faint line across the plot, with its value.
    pub fn grid_line(&mut self, y: f64, value: &str) {
        let (text_x, text_y) = (LEFT - 6.0, y + 4.0);
        self.add(&format!(
            r#"<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" opacity="0.3"/><text x="{text_x}" y="{text_y}" font-size="11" text-anchor="end">{value}</text>"#
        ));
    }

    pub fn shade(&mut self, x: f64, y: f64, width: f64, height: f64) {
        self.add(&format!(
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" opacity="0.14"/>"#
        ));
    }

    pub fn line(&mut self, points: impl IntoIterator<Item = (f64, f64)>, stroke: Stroke) {
        let points = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}"));
        let points = points.collect::<Vec<_>>().join(" ");
        let (colour, width, dashes) = (stroke.colour, stroke.width, stroke.dashes);
        self.add(&format!(
            r#"<polyline points="{points}" fill="none" stroke-linejoin="round" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"/>"#
        ));
    }

    /// Writes the file, and says so.
    pub fn save(self, file: &Path) -> Result<()> {
        let path = file.display();
        std::fs::write(file, self.0 + "</svg>\n")
            .with_context(|| format!("cannot write {path}"))?;
        println!("Drawn in {path}.\n");
        Ok(())
    }

    fn add(&mut self, element: &str) {
        self.0 += element;
        self.0 += "\n";
    }
}

impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Start => "start",
            Self::Middle => "middle",
            Self::End => "end",
        })
    }
}
