//! Telling a look-up of a type from a query that may write.
//!
//! A driver runs one in the middle of its caller's work, where it commits like any statement.

use super::lexer::{Kind, Lexer};

const OF_TYPES: [&str; 5] = [
    "pg_type",
    "pg_namespace",
    "pg_range",
    "pg_enum",
    "pg_attribute",
];
/// The words before a bracket that call nothing of the app's.
const HARMLESS: [&str; 6] = ["operator", "quote_ident", "where", "on", "and", "or"];

/// For what follows `SELECT`: whether it reads the catalogs of types alone, and calls no function.
pub(super) fn is_all_that_is_read(mut sql: Lexer<'_>) -> bool {
    let mut has_table = false;
    while let Some(token) = sql.next() {
        let is_name = matches!(token.kind, Kind::Word | Kind::QuotedName);
        if token.is(&["from", "join"]) {
            has_table = true;
            let mut table = sql.clone().skipping(&["pg_catalog", "."]);
            if !table.next().is_some_and(|table| table.spells(&OF_TYPES)) {
                return false;
            }
        } else if is_name && sql.starts_with(&["("]) && !token.is(&HARMLESS)
            || token.is(&["into", "table"])
            || has_table && token.is(&[","])
        {
            return false;
        }
    }
    has_table
}
