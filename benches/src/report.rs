//! Medians, and Markdown.

use std::collections::BTreeMap;
use std::time::Duration;

/// One figure, over all rounds.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn of<T>(rounds: &[T], figure: impl Fn(&T) -> f64) -> Self {
        Self::sorted(rounds.iter().map(figure).collect())
    }

    /// Divides round by round, so that a slow spell of the machine hits both sides.
    pub fn ratio<T>(above: &[T], below: &[T], figure: impl Fn(&T) -> f64) -> Self {
        let pairs = above.iter().zip(below);
        Self::sorted(pairs.map(|(a, b)| figure(a) / figure(b)).collect())
    }

    fn sorted(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn median(&self) -> f64 {
        let count = self.0.len();
        self.0[(count - 1) / 2].midpoint(self.0[count / 2])
    }

    /// The median, with the lowest and the highest in brackets.
    pub fn show(&self, decimals: usize) -> String {
        let (median, low, high) = (self.median(), self.0[0], self.0[self.0.len() - 1]);
        format!("{median:.decimals$} ({low:.decimals$}–{high:.decimals$})")
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// A line for each distinct message, which says how often `name` met it.
pub fn count_errors<'a>(name: &str, messages: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let mut counts = BTreeMap::new();
    for message in messages {
        *counts.entry(message).or_insert(0) += 1;
    }
    counts
        .into_iter()
        .map(|(message, count)| format!("{name}, {count} times: {message:?}"))
        .collect()
}

/// Prints a table whose first column holds names, and the others figures.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let mut lines = vec![header.iter().map(ToString::to_string).collect()];
    lines.extend(rows);
    let width = |column: usize| {
        let cells = lines.iter().map(|line: &Vec<String>| &line[column]);
        cells.map(|cell| cell.chars().count()).fold(3, usize::max)
    };
    let widths: Vec<_> = (0..header.len()).map(width).collect();
    let mut rule: Vec<_> = widths.iter().map(|w| "-".repeat(w - 1) + ":").collect();
    rule[0] = "-".repeat(widths[0]);
    lines.insert(1, rule);
    for line in lines {
        print!("| {:<1$} |", line[0], widths[0]);
        for (cell, width) in line.iter().zip(&widths).skip(1) {
            print!(" {cell:>width$} |");
        }
        println!();
    }
    println!();
}
