//! The one path of the pool's own calls: put the loan under its terms, run the work on it, and have
//! the connection report what became of that. The engine then repeats it or not.

mod attempt;
mod context;
mod loan;
mod runner;
mod statement;
mod transaction;
mod tx;

pub(crate) use attempt::Attempt;
pub(crate) use context::{BeginCheck, Context};
pub(crate) use loan::{get, run};
pub(crate) use runner::{Output, Params, Runner};
pub(crate) use statement::statement;
pub(crate) use transaction::transaction;
pub use tx::Tx;
