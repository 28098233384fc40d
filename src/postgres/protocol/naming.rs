//! Under which name, and with which text, a statement goes to the server.
//!
//! A pooler that keeps statements goes by their text, and shares them among its clients. So behind
//! one, a comment at the end keeps apart those that must not be shared.

use std::sync::Arc;

use tokio::time::Instant;

use super::description::{Description, stable_hash};
use super::frames::put_parse;
use super::session_settings::SettingsKey;
use super::sql::Sql;
use super::validations::Validations;

/// Who keeps a statement from one transaction to the next.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Keeper {
    /// The connection's own backend.
    #[default]
    Backend,
    Nobody,
    /// A pooler, if the statement has a name.
    PoolerIfNamed,
    /// A pooler, even if it has none.
    Pooler {
        has_plpgsql: bool,
    },
}

#[derive(Default)]
pub(super) struct Naming {
    pub(super) keeper: Keeper,
    pub(super) validations: Arc<Validations>,
    /// A hash of the connection's own settings, as far as the pooler lets it have any.
    pub(super) own_settings: u64,
    /// Changes with each reset, so that one mends what only the driver has noticed.
    pub(super) era: u64,
}

impl Naming {
    pub(super) fn keeps_backend(&self) -> bool {
        self.keeper == Keeper::Backend
    }

    /// Then a description may come from the pooler's cache, and proves nothing.
    pub(super) fn keeps_unnamed(&self) -> bool {
        matches!(self.keeper, Keeper::Pooler { .. })
    }

    /// Whether SQL's `PREPARE` can and must stand in for a description.
    pub(super) fn needs_comparison(&self, statement: &Description) -> bool {
        self.keeper == Keeper::Pooler { has_plpgsql: true } && statement.has_inferred_types()
    }

    /// A pooler would not parse a text again that it already has.
    pub(super) fn names_run(&self, sql: Sql, settings: SettingsKey) -> bool {
        self.keeps_backend()
            || self.keeper == Keeper::PoolerIfNamed && may_share_plan(sql, settings)
    }

    /// Whether a run must first undo the pooler's plan. A text for each tenant would flood it.
    pub(super) fn needs_discard(&self, sql: Sql, settings: SettingsKey) -> bool {
        self.keeps_unnamed() && sql.is_planned && !may_share_plan(sql, settings)
    }

    /// The pooler's statement for this text may be stale, so the text is to change.
    pub(super) fn revise(&self, text_hash: u64, is_proven: bool, now: Instant) {
        if self.keeps_unnamed() {
            self.validations.revise(text_hash, is_proven, now);
        }
    }

    pub(super) fn revision(&self, statement: &Description) -> u64 {
        match self.keeps_unnamed() {
            true => self.validations.revision(statement.text_hash),
            false => 0,
        }
    }

    /// Whether its text has not changed since it was described.
    pub(super) fn is_current(&self, statement: &Description) -> bool {
        statement.revision == self.revision(statement)
    }

    pub(super) fn put_parse(
        &self,
        name: &[u8],
        statement: &Description,
        types: &[u8],
        settings: SettingsKey,
        out: &mut Vec<u8>,
    ) {
        let is_shared = match self.keeper {
            Keeper::Backend | Keeper::Nobody => false,
            Keeper::PoolerIfNamed => !name.is_empty(),
            Keeper::Pooler { .. } => true,
        };
        let mut comment = String::new();
        if is_shared {
            let revision = self.revision(statement);
            let connection = (self.own_settings, self.era, settings.plans == 0);
            let variant = stable_hash((&statement.columns, revision, connection));
            comment = format!("\n-- mendpool {variant:016x}");
        }
        put_parse(name, [&statement.text, comment.as_bytes()], types, out);
    }
}

fn may_share_plan(sql: Sql, settings: SettingsKey) -> bool {
    settings.plans == 0 && !sql.reads_clock
}
