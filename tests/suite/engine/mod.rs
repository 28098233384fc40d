//! The engine on tokio's paused clock, with its real defaults and an in-memory backend.

mod checking;
mod counting;
mod fake;
mod model;
mod opening;
mod overload;
mod readiness;
mod reaping;
mod resetting;
mod waiting;
