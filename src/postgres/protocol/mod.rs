//! The PostgreSQL protocol, without I/O or a clock.
//!
//! Start at [`Machine`]. It stands between the driver and the server, applies a loan's terms, and
//! knows what became of each request.

mod admission;
mod borrower;
mod cleaning;
mod decision;
mod description;
mod effects;
mod event;
mod frames;
mod held_rows;
mod loan;
mod local_settings;
mod machine;
mod naming;
mod outbox;
mod outcome;
mod pooler;
mod recording;
mod request;
mod server_error;
mod session_settings;
mod sql;
mod statements;
mod terms;
#[cfg(test)]
mod tests;
mod type_lookups;
mod validations;

pub(crate) use decision::{Decision, Facts, Response, Work, decide};
pub(crate) use event::{Answer, Event, Need, Rows, WireError};
pub(crate) use frames::query;
pub(crate) use held_rows::HELD_ROWS_TEXT;
pub(crate) use loan::{MARKER_TEXT, Marker, Span};
pub(crate) use machine::{Machine, Peer};
pub(crate) use naming::Keeper;
pub(crate) use outcome::{CommitRisk, Outcomes, Report, RequestOutcome};
pub use pooler::Pooler;
pub(crate) use recording::Recording;
pub use server_error::ServerError;
pub(crate) use server_error::{IN_DOUBT, REFUSED, is_of, is_serializable_on_standby};
pub(crate) use sql::{Sql, sanitize};
pub(crate) use terms::{Check, Ending, Terms};
pub(crate) use validations::Validations;
