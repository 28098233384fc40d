//! Telling a query that is sure to store nothing from one that may write.

use super::lexer::{Kind, Lexer};

const OF_TYPES: [&str; 5] = [
    "pg_type",
    "pg_namespace",
    "pg_range",
    "pg_enum",
    "pg_attribute",
];
/// Common words before a bracket that call nothing of the app's.
#[rustfmt::skip]
const HARMLESS: [&str; 29] = [
    "and", "any", "array", "as", "avg", "cast", "coalesce", "count", "exists", "from",
    "generate_series", "in", "join", "lower", "max", "min", "not", "now", "on", "operator", "or",
    "over", "quote_ident", "select", "sum", "unnest", "using", "values", "where",
];

pub(super) fn calls_function(mut sql: Lexer<'_>) -> bool {
    while let Some(token) = sql.next() {
        let is_name = matches!(token.kind, Kind::Word | Kind::QuotedName);
        if is_name && sql.starts_with(&["("]) && !token.is(&HARMLESS) {
            return true;
        }
    }
    false
}

/// For what follows `SELECT`: whether it reads the catalogs of types alone. A driver looks up a type
/// in the middle of its caller's work, where that commits like any statement.
pub(super) fn is_all_that_is_read(mut sql: Lexer<'_>) -> bool {
    let mut has_table = false;
    while let Some(token) = sql.next() {
        if token.is(&["from", "join"]) {
            has_table = true;
            let mut table = sql.clone().skipping(&["pg_catalog", "."]);
            if !table.next().is_some_and(|table| table.spells(&OF_TYPES)) {
                return false;
            }
        } else if token.is(&["into", "table"]) || has_table && token.is(&[","]) {
            return false;
        }
    }
    has_table
}
