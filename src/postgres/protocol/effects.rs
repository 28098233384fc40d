//! What statements do to the session and the schema, as far as their replies show.

use std::collections::{BTreeMap, VecDeque};

use super::event::Event;
use super::sql::{Ddl, Sql, TRACKED_SETTINGS};

/// The values of the settings that a pooler tracks, as they were last reported.
pub(super) type TrackedSettings = BTreeMap<&'static str, String>;

#[derive(Default)]
pub(super) struct Effects {
    pub(super) events: VecDeque<Event>,
    pub(super) tracked_settings: TrackedSettings,
    /// The session authorization of the login, and whether it is another by now.
    user: Option<Box<[u8]>>,
    pub(super) has_changed_user: bool,
    has_uncommitted_ddl: bool,
    has_made_temporary: bool,
}

impl Effects {
    pub(super) fn tell(&mut self, event: Event) {
        self.events.push_back(event);
    }

    /// For a statement of `sql` that has ended with this tag.
    pub(super) fn completed(&mut self, tag: &[u8], sql: Sql) {
        self.has_made_temporary |= sql.makes_temporary;
        if sql.sets_commit_mode {
            self.tell(Event::CommitModeSet);
        }
        if sql.hinders_cleaning {
            self.tell(Event::CleaningIsHindered);
        }
        let changes_schema = match sql.ddl {
            Ddl::None => false,
            Ddl::MaybeTemporary => !self.has_made_temporary,
            Ddl::Lasting => true,
        };
        match tag {
            b"PREPARE" | b"DEALLOCATE" => self.tell(Event::SqlPrepare),
            b"DEALLOCATE ALL" => self.tell(Event::Deallocated),
            b"DISCARD ALL" => (self.events).extend([Event::Deallocated, Event::SettingsReset]),
            b"RESET" if sql.resets_all => self.tell(Event::SettingsReset),
            _ if changes_schema && is_of_ddl(tag) => {
                self.has_uncommitted_ddl = true;
                self.tell(Event::SchemaChanged { committed: false });
            }
            _ => {}
        }
    }

    pub(super) fn transaction_ended(&mut self, may_have_committed: bool) {
        if std::mem::take(&mut self.has_uncommitted_ddl) {
            self.tell(Event::SchemaChanged {
                committed: may_have_committed,
            });
        }
    }

    pub(super) fn parameter(&mut self, name: &[u8], value: &[u8], is_cleaning: bool) {
        if let Some(name) = (TRACKED_SETTINGS.iter()).find(|tracked| tracked.as_bytes() == name) {
            let value = String::from_utf8_lossy(value).into_owned();
            self.tracked_settings.insert(name, value);
        }
        match name {
            b"session_authorization" => {
                self.has_changed_user = **self.user.get_or_insert_with(|| value.into()) != *value;
            }
            b"in_hot_standby" if value == b"off" => self.tell(Event::OutOfRecovery),
            b"default_transaction_read_only" => self.tell(Event::ReadOnly(value == b"on")),
            // The replay is still to come.
            b"client_encoding" if is_cleaning => {}
            b"client_encoding" if !matches!(value, b"UTF8" | b"UNICODE") => {
                self.tell(Event::WrongEncoding);
            }
            _ => {}
        }
    }
}

fn is_of_ddl(tag: &[u8]) -> bool {
    let verb = tag.split(|&byte| byte == b' ').next();
    matches!(verb, Some(b"CREATE" | b"ALTER" | b"DROP" | b"DO"))
}
