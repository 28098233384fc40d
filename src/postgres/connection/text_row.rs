//! Reading the rows of a simple query.

use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow};

/// A missing row or column reads as NULL.
#[derive(Default)]
pub(crate) struct TextRow(Option<SimpleQueryRow>);

fn row(message: SimpleQueryMessage) -> Option<TextRow> {
    match message {
        SimpleQueryMessage::Row(row) => Some(TextRow(Some(row))),
        _ => None,
    }
}

impl TextRow {
    pub fn last_of(messages: Vec<SimpleQueryMessage>) -> Self {
        messages.into_iter().rev().find_map(row).unwrap_or_default()
    }

    pub fn all_of(messages: Vec<SimpleQueryMessage>) -> Vec<Self> {
        messages.into_iter().filter_map(row).collect()
    }

    pub fn text(&self, column: usize) -> Option<&str> {
        self.0.as_ref()?.try_get(column).ok()?
    }

    /// Of a boolean, or of a setting that is on or off.
    pub fn flag(&self, column: usize) -> Option<bool> {
        self.text(column).map(|text| matches!(text, "t" | "on"))
    }

    pub fn parse<T: std::str::FromStr>(&self, column: usize) -> Option<T> {
        self.text(column)?.parse().ok()
    }
}
