//! A scope's terms, directly and behind a pooler.

mod leftovers;
mod limits;
mod reads;
mod refusals;
pub mod round_trips;
mod savepoints;
mod settings;
