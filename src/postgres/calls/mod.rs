//! The pool's own statements and transactions, which are repeated when that is safe.
//!
//! Every public call is a shell that hands its `Terms` to `statement` or to `transaction`.

mod builder;
mod exactly_once;
mod executor;
mod failure;
mod methods;
mod pipeline;
mod reads;
mod runner;
mod scope;
mod settings;
mod sharing;
mod statement;
mod terms;
mod transaction;
mod tx;

pub use builder::TransactionBuilder;
pub use executor::Executor;
pub use reads::Position;
pub use scope::Scope;
pub use tx::Tx;
