//! The pool's own statements and transactions, which are repeated when that is safe.

mod failure;
mod statement;
mod transaction;

pub use transaction::TransactionBuilder;
