//! What it takes to give the next borrower the session as it was set up.

use postgres_protocol::escape::escape_literal;

use crate::postgres::protocol::{Machine, query};

pub(super) enum Cleaning {
    Off,
    /// The connection keeps its backend. A function can change that unseen, so any work counts.
    Reset(Reset),
    /// The next request may reach another backend. Only the settings that the pooler tracks are
    /// this connection's own, and they are put back.
    Restore,
}

#[derive(Default)]
pub(super) struct Reset {
    /// Why the set-up cannot be replayed.
    obstacle: Option<&'static str>,
    /// The last borrower has left something that could fail the cleaning.
    is_hindered: bool,
    /// The machine's, as the loan began.
    work_count: u64,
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
            (true, true) => Self::Restore,
            (true, false) => Self::Reset(Reset::default()),
        }
    }

    pub(super) fn note_hindrance(&mut self) {
        if let Self::Reset(reset) = self {
            reset.is_hindered = true;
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
        machine.adopt_settings();
        if let (Self::Reset(reset), Some(_)) = (self, &machine.recording) {
            reset.obstacle = reset.obstacle.or(machine.keep_recorded().err());
            reset.set_up_has_prepared |= std::mem::take(&mut reset.has_prepared);
        }
    }

    pub(super) fn loan_begins(&mut self, machine: &mut Machine) {
        if !matches!(self, Self::Off) {
            machine.settings_are_restored();
        }
        if let Self::Reset(reset) = self {
            (reset.work_count, reset.is_hindered) = (machine.work_count(), false);
        }
    }

    /// Whether the next borrower may have the connection before it has been cleaned. If the cleaning
    /// then fails, so does that borrower's first request.
    pub(super) fn can_wait(&self) -> bool {
        matches!(self, Self::Reset(it) if it.obstacle.is_none()
            && !(it.is_hindered || it.has_prepared))
    }

    pub(super) fn is_due(&self, machine: &Machine) -> bool {
        match self {
            Self::Off => false,
            Self::Reset(reset) => reset.work_count != machine.work_count(),
            Self::Restore => machine.changed_settings().next().is_some(),
        }
    }

    pub(super) fn requests(&self, machine: &Machine) -> Result<Vec<u8>, Uncleanable> {
        match self {
            Self::Off => Ok(Vec::new()),
            Self::Reset(reset) if reset.has_prepared => Err(Uncleanable::SqlPrepare),
            Self::Reset(reset) => match reset.obstacle {
                Some(obstacle) => Err(Uncleanable::NoReplay(obstacle)),
                None => Ok(machine.cleaning_requests()),
            },
            Self::Restore => {
                let sets = (machine.changed_settings())
                    .map(|(name, value)| format!("SET {name} = {};", escape_literal(value)));
                Ok(query(&sets.collect::<String>()))
            }
        }
    }
}
