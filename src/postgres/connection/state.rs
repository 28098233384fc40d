//! All that a session knows. It decides under one lock, and leaves [`FollowUp`]s to be run once the
//! lock is released. It does no I/O, and calls no code of the app's.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::ReadBuf;
use tokio::sync::{oneshot, watch};
use tokio::time::Instant;

use super::cleaning::Cleaning;
use super::loan::Services;
use super::phase::{Phase, Step};
use super::traffic::{Pulse, Traffic};
use crate::pool::Caller;
use crate::postgres::connect::Options;
use crate::postgres::protocol::{Answer, Event, Machine, Need, Rows, WireError};

const SWEEP_EVERY: Duration = Duration::from_secs(30);

pub(super) struct State {
    pub(super) options: Arc<Options>,
    pub(super) follow_ups: Vec<FollowUp>,
    phase: Phase,
    pub(super) versions: Versions,
    pub(super) machine: Machine,
    pub(super) cleaning: Cleaning,
    pub(super) traffic: Traffic,
    /// Once set, nothing more is sent.
    pub(super) end: Option<End>,
    pub(super) borrower: Option<Caller>,
    /// The attempt stores nothing of its caller's, whatever becomes of its requests.
    pub(super) is_harmless: bool,
    /// The loan's, by `Check::id`.
    pub(super) checks: Vec<watch::Sender<Option<Answer>>>,
    pub(super) services: Services,
    /// For each of the pool's own queries that is outstanding.
    pub(super) queries: VecDeque<oneshot::Sender<Result<Rows, Vec<u8>>>>,
    pub(super) role: Writability,
    /// The hook made the session read-only, so that is no sign of anything.
    pub(super) read_only_by_hook: bool,
    /// Caches are due to be cleared that only a check can reach, such as the driver's types.
    pub(super) caches_are_stale: bool,
    /// When the cache was last searched for unused statements.
    swept_at: Instant,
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
    Stale,
    SchemaChanged { committed: bool },
    WeighCache,
    DropUnused(Vec<String>),
    CommitModeSet,
    CopyFailed,
    Provide(Need),
    Drop(Services),
    Answer(watch::Sender<Option<Answer>>, Answer),
}

#[derive(Clone)]
pub(super) struct End {
    pub(super) error: WireError,
    /// In words, since the driver does not tell its callers.
    pub(super) cause: String,
    pub(super) at: Instant,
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
    pub(super) fn new(options: Arc<Options>, machine: Machine) -> Self {
        Self {
            options,
            follow_ups: Vec::new(),
            phase: Phase::LoggingIn,
            versions: Versions::default(),
            machine,
            cleaning: Cleaning::Off,
            traffic: Traffic::default(),
            end: None,
            borrower: None,
            is_harmless: false,
            checks: Vec::new(),
            services: Services::default(),
            queries: VecDeque::new(),
            role: Writability::Unchanged,
            read_only_by_hook: false,
            caches_are_stale: false,
            swept_at: Instant::now(),
            large_statements: HashSet::new(),
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn advance(&mut self, step: Step) {
        match step {
            Step::Adopted => {
                self.cleaning.keep_recorded(&mut self.machine);
                self.machine.recording = None;
            }
            Step::Lend => self.cleaning.loan_begins(&mut self.machine),
            Step::Return => {
                // What has been recorded and not kept may be a borrower's.
                self.machine.recording = None;
                self.versions.loan += 1;
                if !self.services.is_empty() {
                    let services = std::mem::take(&mut self.services);
                    self.follow_ups.push(FollowUp::Drop(services));
                }
            }
            Step::AttemptBegins { is_afresh } => {
                self.machine.begin_attempt(is_afresh);
                self.is_harmless = false;
            }
            _ => {}
        }
        self.phase = self.phase.after(step);
    }

    /// Call it at rest.
    pub(super) fn end_work(&mut self) {
        self.machine.end_loan();
        self.checks.clear();
        let now = Instant::now();
        if now - self.swept_at >= SWEEP_EVERY {
            self.swept_at = now;
            let unused = self.machine.unused_statements();
            self.follow_ups.push(FollowUp::DropUnused(unused));
        }
        let is_returned = matches!(self.phase, Phase::Used | Phase::Abandoned);
        let mut needs_cleaning = is_returned && self.cleaning.is_due(&self.machine);
        if needs_cleaning
            && self.cleaning.can_wait()
            && self.machine.can_clean_soon()
            && self.is_sound()
        {
            self.machine.clean_soon(now);
            needs_cleaning = false;
        }
        self.advance(Step::WorkEnds { needs_cleaning });
    }

    /// Whether something that could commit may still be sent.
    pub(super) fn is_open_ended(&self) -> bool {
        self.end.is_some() || self.traffic.write_blocked || self.machine.may_yet_send_commit()
    }

    pub(super) fn may_send(&self) -> bool {
        self.end.is_none() && self.traffic.write_failure.is_none()
    }

    /// Returns how many of the bytes the driver is to have as they are.
    pub(super) fn received(&mut self, bytes: &[u8]) -> usize {
        self.traffic.reading = false;
        self.traffic.reads += 1;
        let passed = self.machine.receive(bytes, Instant::now());
        self.traffic.deliveries += u64::from(passed > 0);
        if !self.machine.is_working() {
            self.traffic.unanswered_bytes = 0;
        }
        passed
    }

    pub(super) fn give_to_driver(&mut self, buf: &mut ReadBuf<'_>) {
        if self.machine.has_bytes_for_driver() {
            self.traffic.reading = false;
            self.traffic.deliveries += 1;
            (self.machine).take_for_driver(buf.remaining(), |bytes| buf.put_slice(bytes));
        }
    }

    /// Returns whether the driver is to read on.
    pub(super) fn lost(&mut self, cause: &str) -> bool {
        self.traffic.reading = false;
        self.machine.lost();
        let write_failure = self.traffic.write_failure.clone();
        self.absorb(write_failure.as_deref().unwrap_or(cause));
        self.machine.has_bytes_for_driver() || self.machine.lingers()
    }

    pub(super) fn abort(&mut self, why: &str) {
        self.machine.abort(why);
        self.absorb(why);
    }

    pub(super) fn pulse(&self) -> Pulse {
        let traffic = &self.traffic;
        let is_held_up = !traffic.reading && self.machine.has_unanswered_statement();
        Pulse {
            reads: traffic.reads,
            writes: traffic.writes,
            awaits_server: traffic.reading
                && (traffic.write_blocked || self.machine.awaits_reply()),
            bulk_bytes: traffic.bulk_bytes(),
            unread_rows: (is_held_up && self.end.is_none()).then_some(traffic.deliveries),
        }
    }

    /// Nothing but probes is in flight, provided that the driver has just been polled.
    pub(super) fn is_at_rest(&self) -> bool {
        self.traffic.reading && !self.traffic.write_blocked && !self.machine.is_working()
    }

    /// Whether it can be lent as it is, once it is at rest.
    pub(super) fn is_tidy(&self) -> bool {
        self.phase == Phase::Fresh && self.is_sound()
    }

    /// Whether it lacks nothing, except perhaps a cleaning.
    pub(super) fn is_sound(&self) -> bool {
        self.end.is_none()
            && !self.machine.is_in_transaction()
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

    /// Takes in the machine's events. `cause` is for an end that it cannot put in words.
    pub(super) fn absorb(&mut self, cause: &str) {
        while let Some(event) = self.machine.next_event() {
            let follow_up = match event {
                Event::Failed(error) => FollowUp::Respond(error),
                Event::Replied(reply) => {
                    let _ = self.queries.pop_front().map(|query| query.send(reply));
                    continue;
                }
                Event::Needs(Need::Settling(writer)) => {
                    self.services.unsettled = Some(writer);
                    continue;
                }
                Event::Needs(need) => FollowUp::Provide(need),
                Event::Ended(error) => {
                    self.queries.clear();
                    self.end = Some(End {
                        cause: error.cause().unwrap_or(cause).to_owned(),
                        error: error.clone(),
                        at: Instant::now(),
                    });
                    FollowUp::Respond(error)
                }
                Event::Began(id, answer) => match self.checks.get(id as usize) {
                    Some(check) => FollowUp::Answer(check.clone(), answer),
                    None => continue,
                },
                Event::CopyFailed => FollowUp::CopyFailed,
                Event::Prepared => FollowUp::WeighCache,
                Event::CleaningIsHindered => {
                    self.cleaning.note_hindrance();
                    continue;
                }
                Event::Stale => FollowUp::Stale,
                Event::SqlPrepare => {
                    self.cleaning.note_sql_prepare();
                    continue;
                }
                Event::Deallocated => {
                    self.cleaning.note_all_deallocated();
                    FollowUp::SchemaChanged { committed: false }
                }
                Event::CommitModeSet => FollowUp::CommitModeSet,
                Event::OutOfRecovery => FollowUp::ReadOnlyChanged(false),
                // Each cleaning turns it off, and the replayed hook turns it on again.
                Event::ReadOnly(_) if self.phase == Phase::SettingUp && self.read_only_by_hook => {
                    continue;
                }
                Event::ReadOnly(now) if now || self.options.on_connect.is_none() => {
                    FollowUp::ReadOnlyChanged(now)
                }
                // The hook itself may cause what follows, which would then hit every new connection.
                _ if self.phase == Phase::SettingUp => continue,
                Event::ReadOnly(now) => FollowUp::ReadOnlyChanged(now),
                Event::SchemaChanged { committed } => FollowUp::SchemaChanged { committed },
                // Statements that it cached meanwhile may be garbled, so no setting mends it.
                Event::WrongEncoding => FollowUp::MarkForClose("settings_lost"),
                Event::SettingsReset if self.cannot_restore_hook() => {
                    FollowUp::MarkForClose("settings_lost")
                }
                Event::SettingsReset => continue,
            };
            if self.phase != Phase::LoggingIn {
                self.follow_ups.push(follow_up);
            }
        }
    }

    fn cannot_restore_hook(&self) -> bool {
        self.options.on_connect.is_some() && !self.options.clean_on_return
    }
}
