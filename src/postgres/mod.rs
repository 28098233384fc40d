//! The PostgreSQL backend.

mod backend;
mod calls;
mod cancel;
mod commit_table;
mod contract;
mod credentials;
mod dial;
#[cfg(feature = "diesel")]
mod diesel;
mod error;
mod held;
mod identifier;
mod listen;
mod lock;
mod meaning;
mod member;
mod options;
mod pool;
mod rooms;
mod session;
mod settings;
mod spans;
pub(crate) mod text_row;
mod transport;
mod watchdog;
mod wire;

#[cfg(feature = "diesel")]
pub use self::diesel::{Diesel, DieselConnection, DieselPool};
pub use backend::Postgres;
pub use calls::{Executor, Position, Scope, TransactionBuilder, Tx};
pub use cancel::CancelHandle;
pub use credentials::Credentials;
pub use listen::{ListenEvent, Listener};
pub use lock::AdvisoryLock;
pub use meaning::Pooler;
pub use pool::{PgConnection, PgPool};
pub use transport::Socket;
pub use wire::ServerError;
