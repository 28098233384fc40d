//! What it takes to give the next borrower the session as it was set up.

use postgres_protocol::escape::escape_literal;

use crate::postgres::protocol::{Machine, TrackedSettings, query};

use crate::postgres::queries::{CLEAN, CLEAN_EVERY_NODE};

pub(super) enum Cleaning {
    Off,
    /// The connection keeps its backend. A function can change that unseen, so any work counts.
    Reset(Reset),
    /// The next request may reach another backend. Only the settings that the pooler tracks are
    /// this connection's own, and they go back to these values.
    Restore(TrackedSettings),
}

pub(super) struct Reset {
    /// The frames of the cleaning and then of the set-up, or why that cannot be replayed.
    requests: Result<Vec<u8>, &'static str>,
    /// The machine's, as the loan began.
    work_count: u64,
    has_set: bool,
    /// `RESET ALL` leaves what SQL's `PREPARE` has made, and `DEALLOCATE ALL` would break the driver.
    has_prepared: bool,
    set_up_has_prepared: bool,
}

pub(super) enum Uncleanable {
    SqlPrepare,
    NoReplay(&'static str),
}

impl Cleaning {
    pub(super) fn new(is_on: bool, shares_backend: bool) -> Self {
        match (is_on, shares_backend) {
            (false, _) => Self::Off,
            (true, true) => Self::Restore(TrackedSettings::new()),
            (true, false) => Self::Reset(Reset {
                requests: Ok(query(CLEAN)),
                work_count: 0,
                has_set: false,
                has_prepared: false,
                set_up_has_prepared: false,
            }),
        }
    }

    pub(super) fn note_set(&mut self) {
        if let Self::Reset(reset) = self {
            reset.has_set = true;
        }
    }

    pub(super) fn note_sql_prepare(&mut self) {
        if let Self::Reset(reset) = self {
            reset.has_prepared = true;
        }
    }

    pub(super) fn note_all_deallocated(&mut self) {
        if let Self::Reset(reset) = self {
            reset.has_prepared |= reset.set_up_has_prepared;
        }
    }

    /// What has been recorded becomes a part of the set-up.
    pub(super) fn keep_recorded(&mut self, machine: &mut Machine) {
        match self {
            Self::Off => {}
            Self::Restore(settings) => settings.clone_from(machine.tracked_settings()),
            Self::Reset(reset) => {
                let Some(more) = machine.recording.as_mut().map(|recording| recording.take())
                else {
                    return;
                };
                match (&mut reset.requests, more) {
                    (Ok(requests), Ok(more)) => requests.extend(more),
                    (requests, Err(obstacle)) => *requests = Err(obstacle),
                    (Err(_), Ok(_)) => {}
                }
                reset.set_up_has_prepared |= std::mem::take(&mut reset.has_prepared);
            }
        }
    }

    pub(super) fn loan_begins(&mut self, machine: &Machine) {
        if let Self::Reset(reset) = self {
            (reset.work_count, reset.has_set) = (machine.work_count(), false);
        }
    }

    pub(super) fn is_due(&self, machine: &Machine) -> bool {
        match self {
            Self::Off => false,
            Self::Reset(reset) => reset.work_count != machine.work_count(),
            Self::Restore(settings) => settings != machine.tracked_settings(),
        }
    }

    pub(super) fn requests(&self, machine: &Machine) -> Result<Vec<u8>, Uncleanable> {
        match self {
            Self::Off => Ok(Vec::new()),
            Self::Reset(reset) if reset.has_prepared => Err(Uncleanable::SqlPrepare),
            Self::Reset(reset) => {
                let rest = reset.requests.clone().map_err(Uncleanable::NoReplay)?;
                let first = CLEAN_EVERY_NODE.into_iter().filter(|_| reset.has_set);
                Ok(first.flat_map(query).chain(rest).collect())
            }
            Self::Restore(settings) => {
                let now = machine.tracked_settings();
                let sets = (settings.iter())
                    .filter(|&(name, value)| now.get(name) != Some(value))
                    .map(|(name, value)| format!("SET {name} = {};", escape_literal(value)));
                Ok(query(&sets.collect::<String>()))
            }
        }
    }
}
