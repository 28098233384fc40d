//! All that a session knows. It decides under one lock, and leaves [`FollowUp`]s to be run once the
//! lock is released. It does no I/O, and calls no code of the app's.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::cleaning::Cleaning;
use super::phase::{Phase, Step};
use super::traffic::Traffic;
use crate::postgres::connect::Options;
use crate::postgres::protocol::{Adapter, Outcomes, Scanner, Seen, WireError};

pub(super) struct State {
    pub(super) options: Arc<Options>,
    pub(super) follow_ups: Vec<FollowUp>,
    phase: Phase,
    pub(super) versions: Versions,
    pub(super) scanner: Scanner,
    /// Behind a pooler. The scanner sees the driver's side of it.
    pub(super) adapter: Option<Box<Adapter>>,
    pub(super) cleaning: Cleaning,
    pub(super) traffic: Traffic,
    /// Once set, nothing more is sent.
    pub(super) end: Option<End>,
    pub(super) attempt: Attempt,
    pub(super) role: Writability,
    /// The hook made the session read-only, so that is no sign of anything.
    pub(super) read_only_by_hook: bool,
    /// The driver's cache of types is due to be cleared, which takes the client.
    pub(super) types_are_stale: bool,
    /// Hashes of the large statements that the pool's own calls have run.
    pub(super) large_statements: HashSet<u64>,
}

/// Counts by which whoever keeps something about a session can tell that it is out of date.
#[derive(Clone, Copy, Default)]
pub(crate) struct Versions {
    /// Grows at each return.
    pub loan: u64,
    /// Grows whenever cached statements are to be dropped.
    pub statements: u64,
}

pub(super) enum FollowUp {
    Respond(WireError),
    ReadOnlyChanged(bool),
    MarkForClose(&'static str),
    /// The server has dropped every prepared statement.
    ForgetStatements,
    SchemaChanged {
        committed: bool,
    },
    WeighCache,
    CommitModeSet,
}

pub(super) struct End {
    pub(super) trouble: WireError,
    /// In words, since the driver does not tell its callers.
    pub(super) cause: String,
    pub(super) at: Instant,
}

/// What has become of the requests since the current attempt began.
#[derive(Default)]
pub(super) struct Attempt {
    pub(super) fates: Outcomes,
    /// The last trouble that the connection survived.
    pub(super) trouble: Option<WireError>,
    pub(super) is_harmless: bool,
}

/// Whether the connection takes writes as it did when it opened.
pub(super) enum Writability {
    Unchanged,
    /// With the call that is waiting to hear whether it has changed.
    InDoubt(Option<oneshot::Sender<bool>>),
    /// Also where the server could not be asked.
    Changed,
}

impl State {
    pub(super) fn new(options: Arc<Options>) -> Self {
        Self {
            options,
            follow_ups: Vec::new(),
            phase: Phase::LoggingIn,
            versions: Versions::default(),
            scanner: Scanner::new(),
            adapter: None,
            cleaning: Cleaning::Off,
            traffic: Traffic::default(),
            end: None,
            attempt: Attempt::default(),
            role: Writability::Unchanged,
            read_only_by_hook: false,
            types_are_stale: false,
            large_statements: HashSet::new(),
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn advance(&mut self, step: Step) {
        match step {
            Step::Adopted => {
                self.cleaning.keep_recorded(&self.scanner);
                self.cleaning.stop_recording();
            }
            Step::Lend => self.cleaning.loan_begins(),
            Step::Return => {
                self.cleaning.stop_recording();
                self.versions.loan += 1;
                if let Some(adapter) = &mut self.adapter {
                    adapter.hold_changed_rows(false);
                }
            }
            Step::AttemptBegins => self.attempt = Attempt::default(),
            _ => {}
        }
        self.phase = self.phase.after(step);
    }

    pub(super) fn end_work(&mut self) {
        let needs_cleaning = self.cleaning.is_due(&self.scanner);
        self.advance(Step::WorkEnds { needs_cleaning });
    }

    /// Nothing but probes is in flight, provided that the driver has just been polled.
    pub(super) fn is_at_rest(&self) -> bool {
        self.traffic.reading && !self.traffic.write_blocked && !self.scanner.is_working()
    }

    /// Whether it can be lent as it is, once it is at rest.
    pub(super) fn is_tidy(&self) -> bool {
        self.phase == Phase::Fresh && self.is_sound()
    }

    /// Whether it lacks nothing, except perhaps a cleaning.
    pub(super) fn is_sound(&self) -> bool {
        self.end.is_none()
            && !self.scanner.in_transaction()
            && matches!(self.role, Writability::Unchanged)
    }

    pub(super) fn is_role_in_doubt(&self) -> bool {
        matches!(self.role, Writability::InDoubt(_))
    }

    pub(super) fn doubt_role(&mut self) {
        if matches!(self.role, Writability::Unchanged) {
            self.role = Writability::InDoubt(None);
        }
    }

    pub(super) fn resolve_role(&mut self, changed: bool) {
        let role = if changed {
            Writability::Changed
        } else {
            Writability::Unchanged
        };
        if let Writability::InDoubt(Some(call)) = std::mem::replace(&mut self.role, role) {
            let _ = call.send(changed);
        }
    }

    /// Takes in what the scanner has seen. `cause` is for an end that it cannot put in words.
    pub(super) fn absorb(&mut self, cause: &str) {
        while let Some(seen) = self.scanner.next_seen() {
            let follow_up = match seen {
                Seen::Fate { fate, .. } => {
                    self.attempt.fates = self.attempt.fates.and(fate);
                    continue;
                }
                Seen::WireError(trouble) => {
                    self.remember(&trouble, cause);
                    FollowUp::Respond(trouble)
                }
                Seen::Prepared => FollowUp::WeighCache,
                Seen::Set => {
                    self.cleaning.note_set();
                    continue;
                }
                Seen::SqlPrepare => {
                    self.cleaning.note_sql_prepare();
                    continue;
                }
                Seen::Deallocated => {
                    self.cleaning.note_all_deallocated();
                    FollowUp::ForgetStatements
                }
                Seen::CommitModeSet => FollowUp::CommitModeSet,
                Seen::OutOfRecovery => FollowUp::ReadOnlyChanged(false),
                // Each cleaning turns it off, and the replayed hook turns it on again.
                Seen::ReadOnly(_) if self.phase == Phase::SettingUp && self.read_only_by_hook => {
                    continue;
                }
                Seen::ReadOnly(now) if now || self.options.on_connect.is_none() => {
                    FollowUp::ReadOnlyChanged(now)
                }
                // The hook itself may cause what follows, which would then hit every new connection.
                _ if self.phase == Phase::SettingUp => continue,
                Seen::ReadOnly(now) => FollowUp::ReadOnlyChanged(now),
                Seen::SchemaChanged { committed } => FollowUp::SchemaChanged { committed },
                // Statements that it cached meanwhile may be garbled, so no setting mends it.
                Seen::WrongEncoding => FollowUp::MarkForClose("settings_lost"),
                Seen::SettingsReset if self.cannot_restore_hook() => {
                    FollowUp::MarkForClose("settings_lost")
                }
                Seen::SettingsReset => continue,
            };
            if self.phase != Phase::LoggingIn {
                self.follow_ups.push(follow_up);
            }
        }
    }

    fn cannot_restore_hook(&self) -> bool {
        self.options.on_connect.is_some() && !self.options.clean_on_return
    }

    fn remember(&mut self, trouble: &WireError, cause: &str) {
        let cause = match trouble {
            WireError::Error { error, .. } if error.is_fatal() => error.message(),
            WireError::Lost { .. } | WireError::Aborted => cause,
            WireError::Unreplicated => "a commit's wait for a synchronous standby was interrupted",
            // These two only follow from an earlier error.
            WireError::Error { error, .. } if error.code().code() == "25P02" => return,
            WireError::OutOfStep if self.attempt.trouble.is_some() => return,
            WireError::Error { .. } | WireError::OutOfStep => {
                self.attempt.trouble = Some(trouble.clone());
                return;
            }
        };
        self.end = Some(End {
            trouble: trouble.clone(),
            cause: cause.to_owned(),
            at: Instant::now(),
        });
    }
}
