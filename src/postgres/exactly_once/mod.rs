//! Writes that happen exactly once.
//!
//! A connection *registers* as a writer, with a row in the commit table. Each of its transactions
//! *marks* that row with the next number as it commits. When a reply is lost, the pool *settles*
//! the doubt: it *fences* the row from another connection, and reads the number.

mod create;
mod loan;
mod register;
mod settle;

pub(crate) use loan::begin;
