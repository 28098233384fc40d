//! The PostgreSQL protocol, without I/O, locks or a clock.
//!
//! Start at [`Machine`]. It stands between the driver and the server, applies a loan's terms, and
//! knows what became of each request.

mod columns;
mod decision;
mod effects;
mod event;
mod frames;
mod loan;
mod local_settings;
mod machine;
mod outbox;
mod outcome;
mod pooler;
mod recording;
mod request;
mod server_error;
mod sql;
mod statements;
mod terms;
#[cfg(test)]
mod tests;

pub(crate) use columns::HELD_ROWS_TEXT;
pub(crate) use decision::{Decision, Facts, Response, Work, decide};
pub(crate) use effects::TrackedSettings;
pub(crate) use event::{Answer, Event, WireError};
pub(crate) use frames::query;
pub(crate) use loan::{MARKER_TEXT, Marker, Span};
pub(crate) use machine::Machine;
pub(crate) use outcome::{CommitRisk, Outcomes, Report, RequestOutcome};
pub use pooler::Pooler;
pub(crate) use recording::Recording;
pub use server_error::ServerError;
pub(crate) use server_error::{IN_DOUBT, REFUSED, is_of, is_serializable_on_standby};
pub(crate) use sql::{Sql, sanitize};
pub(crate) use terms::{CANNOT_MARK, Check, Ending, Mark, Terms};
