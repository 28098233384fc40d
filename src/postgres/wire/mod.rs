//! A passive reader of the PostgreSQL protocol: bytes in, facts and fates out. It does no I/O.

mod conversation;
mod fate;
mod frames;
mod request;
mod scanner;
mod seen;
mod server_error;
mod sql;
mod statements;
#[cfg(test)]
mod tests;

pub(crate) use fate::{Fate, Fates, Stake};
pub(crate) use scanner::Scanner;
pub(crate) use seen::{Seen, Trouble};
pub use server_error::ServerError;
