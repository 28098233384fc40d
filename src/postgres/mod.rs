//! The PostgreSQL backend.

mod backend;
mod call;
mod connect;
mod connection;
#[cfg(feature = "diesel")]
mod diesel;
mod error;
mod exactly_once;
mod hosts;
mod listen;
mod lock;
mod protocol;
mod queries;
mod replicas;
mod scope;
mod shared;
mod watchdog;

#[cfg(feature = "diesel")]
pub use self::diesel::{Diesel, DieselConnection, DieselPool};
pub use backend::{CancelHandle, PgConnection, PgPool, Postgres};
pub use call::Tx;
pub use connect::credentials::Credentials;
pub use connect::transport::Socket;
pub(crate) use connection::TextRow;
pub use listen::{ListenEvent, Listener};
pub use lock::AdvisoryLock;
pub use protocol::{Pooler, ServerError};
pub use replicas::Position;
pub use scope::{Executor, Scope};
