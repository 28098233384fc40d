//! The PostgreSQL protocol, without I/O. The scanner only reads it: bytes in, facts and fates out.
//! The adapter rewrites it for a pooler.

mod adapter;
mod class;
mod conversation;
mod decision;
mod fate;
mod frames;
mod pooler;
mod recording;
mod request;
mod scanner;
mod seen;
mod server_error;
mod sql;
mod statements;
#[cfg(test)]
mod tests;

pub(crate) use adapter::{Adapter, HELD_ROWS_TEXT};
pub(crate) use class::{is_of, is_serializable_on_standby};
pub(crate) use conversation::TrackedSettings;
pub(crate) use decision::{Decision, Facts, Response, Work, decide};
pub(crate) use fate::{CommitRisk, Outcomes, RequestOutcome};
pub use pooler::Pooler;
pub(crate) use recording::{Parameter, Query, Recording};
pub(crate) use scanner::Scanner;
pub(crate) use seen::{Seen, WireError};
pub use server_error::ServerError;
pub(crate) use server_error::{
    COLUMNS_CHANGED, COLUMNS_MISCOUNTED, PLAN_IS_STALE, SESSION_STATE_REFUSED,
};
pub(crate) use sql::{BEGIN_AFRESH, Sql, sanitize};
