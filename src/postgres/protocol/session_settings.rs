//! Tells whether two requests run under the same settings.
//!
//! A prepared statement keeps the settings of its time, through literals and through functions that
//! are marked `IMMUTABLE`. The values are not known here, so any change gives a key of its own.

use super::sql::{Sets, Sql};

/// Equal keys mean equal settings.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct SettingsKey {
    /// Of those that may shape a plan.
    pub(super) plans: u64,
    /// Of those that decide what a name means, and so the types of a statement.
    pub(super) names: u64,
}

impl SettingsKey {
    /// With a scope's settings on top. It also takes them off again.
    pub(super) fn with(self, other: Self) -> Self {
        Self {
            plans: self.plans ^ other.plans,
            names: self.names ^ other.names,
        }
    }

    fn change(&mut self, sets: Sets) {
        if sets >= Sets::Values {
            self.plans = random();
        }
        if sets == Sets::Names {
            self.names = random();
        }
    }
}

/// Not from the thread's generator, which an app may seed again and again.
pub(super) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}

/// The default key stands for the session as it was set up.
#[derive(Default)]
pub(super) struct SessionSettings {
    /// After all that has been sent.
    pub(super) current: SettingsKey,
    /// Once the transaction has ended.
    lasting: SettingsKey,
    /// What the transaction has set, and so what a rollback or its end can change.
    undoable: Sets,
}

impl SessionSettings {
    pub(super) fn sent(&mut self, sql: Sql) {
        self.undoable = self.undoable.max(sql.sets);
        self.current.change(match sql.controls_transaction {
            true => self.undoable,
            false => sql.sets,
        });
        self.lasting.change(sql.sets_for_session);
    }

    /// By something that `sent` could not see.
    pub(super) fn changed(&mut self, sets: Sets) {
        self.undoable = self.undoable.max(sets);
        self.current.change(sets);
        self.lasting.change(sets);
    }

    /// No transaction is open, and no request is outstanding.
    pub(super) fn went_idle(&mut self) {
        (self.current, self.undoable) = (self.lasting, Sets::Nothing);
    }
}
