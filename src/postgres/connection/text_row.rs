//! Reading the rows of a simple query.

use std::ops::Range;

use bytes::BytesMut;
use postgres_protocol::message::backend::Message;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::fallible_iterator::FallibleIterator;

/// A missing row or column reads as NULL.
#[derive(Default)]
pub(crate) struct TextRow(Vec<Option<String>>);

fn row(message: SimpleQueryMessage) -> Option<TextRow> {
    let SimpleQueryMessage::Row(row) = message else {
        return None;
    };
    let text = |column| Some(row.try_get(column).ok()??.to_owned());
    Some(TextRow((0..row.len()).map(text).collect()))
}

impl TextRow {
    pub fn all_of(messages: Vec<SimpleQueryMessage>) -> Vec<Self> {
        messages.into_iter().filter_map(row).collect()
    }

    /// From DataRow frames.
    pub(super) fn all_in(frames: &[u8]) -> Vec<Self> {
        let mut frames = BytesMut::from(frames);
        let next = || {
            let Message::DataRow(row) = Message::parse(&mut frames).ok()?? else {
                return None;
            };
            let text =
                |range: Range<usize>| String::from_utf8_lossy(&row.buffer()[range]).into_owned();
            let values = row.ranges().map(|range| Ok(range.map(text)));
            values.collect().ok().map(Self)
        };
        std::iter::from_fn(next).collect()
    }

    pub fn is_missing(&self) -> bool {
        self.0.is_empty()
    }

    pub fn text(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// Of a boolean, or of a setting that is on or off.
    pub fn flag(&self, column: usize) -> Option<bool> {
        self.text(column).map(|text| matches!(text, "t" | "on"))
    }

    pub fn parse<T: std::str::FromStr>(&self, column: usize) -> Option<T> {
        self.text(column)?.parse().ok()
    }
}
