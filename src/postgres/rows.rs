//! The pool's own questions use the simple protocol, which prepares nothing and suits any pooler.

use tokio_postgres::{Client, Error, SimpleQueryMessage, SimpleQueryRow};

pub(super) async fn rows(client: &Client, sql: &str) -> Result<Vec<TextRow>, Error> {
    let rows = client
        .simple_query(sql)
        .await?
        .into_iter()
        .filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(TextRow(Some(row))),
            _ => None,
        });
    Ok(rows.collect())
}

pub(super) async fn first_row(client: &Client, sql: &str) -> Result<TextRow, Error> {
    Ok(rows(client, sql)
        .await?
        .into_iter()
        .next()
        .unwrap_or(TextRow(None)))
}

/// A missing row or column reads as NULL.
pub(super) struct TextRow(Option<SimpleQueryRow>);

impl TextRow {
    pub(super) fn text(&self, column: usize) -> Option<&str> {
        self.0.as_ref()?.try_get(column).ok()?
    }

    pub(super) fn is(&self, value: &str, column: usize) -> bool {
        self.text(column) == Some(value)
    }

    pub(super) fn parse<T: std::str::FromStr>(&self, column: usize) -> Option<T> {
        self.text(column)?.parse().ok()
    }
}
