//! What errors, fates and the watchdog's evidence mean. All of it is pure.

mod class;
mod decision;
mod evidence;
mod identity;
mod login;
mod pooler;

pub(crate) use class::{is_of, is_serializable_on_standby};
pub(crate) use decision::{Decision, Facts, Response, Work, decide};
pub(crate) use evidence::{Activity, Evidence, weigh};
pub(crate) use identity::{Identity, Instance, Lineage, timeline_of};
pub(crate) use login::dial_failure;
pub use pooler::Pooler;
