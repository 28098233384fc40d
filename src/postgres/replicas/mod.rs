//! Reads that may take a replica, and where each of them goes.

mod destination;
mod lsn_check;
mod position;
mod primary;
mod progress;
mod reads;
mod replica;
mod samples;
mod standing;
mod wanted;
mod way_back;

pub use position::Position;
pub(crate) use reads::Reads;
