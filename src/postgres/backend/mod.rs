//! `Postgres`, and its contract with the engine.

mod cancel;
mod contract;
mod dedicated;
mod observer;
mod pool;
mod postgres;
mod spans;

pub use cancel::CancelHandle;
pub(crate) use dedicated::{DedicatedSession, PROBE_INTERVAL, until_restored};
pub(crate) use observer::PgObserver;
pub use pool::{PgBackend, PgConnection, PgPool};
pub use postgres::Postgres;
