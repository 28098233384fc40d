//! Finding SQL that changes the settings under which later statements are planned.

use super::lexer::{Kind, Lexer};
use super::session_state::plain_statements;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sets {
    #[default]
    Nothing,
    /// Something that a plan may keep.
    Values,
    /// Something that decides which table or type a name means.
    Names,
}

impl Sets {
    /// For the name of a setting, or for the word that follows `SET` or `RESET`.
    pub(crate) fn of_setting(name: &[u8]) -> Self {
        match &*name.to_ascii_lowercase() {
            b"search_path" | b"schema" | b"role" | b"all" => Self::Names,
            b"session_authorization" | b"authorization" => Self::Names,
            name if name.contains(&b'.') => Self::Values,
            // These often differ from request to request.
            b"application_name" | b"synchronous_commit" | b"transaction" | b"constraints" => {
                Self::Nothing
            }
            name if name.ends_with(b"_timeout") => Self::Nothing,
            _ => Self::Values,
        }
    }

    /// What a function sets is hidden.
    pub(super) fn of_statement(sql: &Lexer<'_>) -> Self {
        let each = plain_statements(sql).map(Self::of_plain_statement);
        each.max().unwrap_or_default()
    }

    fn of_plain_statement(mut sql: Lexer<'_>) -> Self {
        if let Some(rest) = sql.after(&["set", "reset", "discard"]) {
            let mut rest = rest.skipping(&["local", "session"]);
            return match rest.next() {
                _ if rest.starts_with(&["."]) => Self::Values,
                name => name.map_or(Self::Nothing, |name| Self::of_setting(name.unquoted())),
            };
        }
        let (mut sets, is_update) = (Self::Nothing, sql.starts_with(&["update"]));
        while let Some(token) = sql.next() {
            if is_update && token.spells(&["pg_settings"]) {
                return Self::Names;
            }
            if token.spells(&["set_config"])
                && let Some(mut arguments) = sql.after(&["("])
            {
                let name = arguments.next().filter(|name| name.kind == Kind::String);
                let name = name.filter(|_| arguments.starts_with(&[",", ":"]));
                sets = sets.max(name.map_or(Self::Names, |name| Self::of_setting(name.unquoted())));
            }
        }
        sets
    }
}
