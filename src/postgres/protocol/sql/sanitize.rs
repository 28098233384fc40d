//! SQL as a span or a log may show it.

use super::lexer::{Kind, Lexer};

/// At most `limit` bytes of `sql`, with a `?` for each literal and without its comments.
pub(crate) fn sanitize(sql: &str, limit: usize) -> String {
    let sql = sql.as_bytes();
    // Once the two readings of a backslash part ways, anything may be inside a string.
    let readings = Lexer::new(sql).zip(Lexer::with_backslash_escapes(sql));
    let mut shown = Vec::new();
    for (token, other) in readings {
        let is_blank = token.gap.trim_ascii().is_empty();
        shown.extend(if is_blank { token.gap } else { b" " });
        let is_literal =
            matches!(token.kind, Kind::String | Kind::Number) || token.is(&["true", "false"]);
        shown.extend(if is_literal { b"?" } else { token.text });
        if token != other || shown.len() >= limit {
            break;
        }
    }
    shown.truncate(limit);
    let whole_characters = shown.utf8_chunks().next().map(|chunk| chunk.valid());
    whole_characters.unwrap_or_default().trim().to_owned()
}
