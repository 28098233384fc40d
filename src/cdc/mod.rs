//! Keeping change-data-capture alive on a quiet database.
//!
//! A consumer that sees no changes acknowledges nothing, so its replication slot retains WAL until
//! the slot is lost or the disk fills. A [`Heartbeat`] gives it something to acknowledge, and on
//! PostgreSQL a `SlotWatch` warns of a slot that falls behind.
//!
//! Each has one connection of its own, beyond `max_size`, and follows the pool through a failover.
//! Their failures are logged and counted, and never reach the app. **Both keep a serverless
//! database awake.**

mod heartbeat;
mod round;
mod series;
#[cfg(feature = "postgres")]
mod slot_watch;

pub use heartbeat::{Heartbeat, HeartbeatBackend, HeartbeatConfig, HeartbeatFault, HeartbeatTable};
#[cfg(feature = "postgres")]
pub use slot_watch::{SlotWatch, SlotWatchConfig};

#[cfg(all(doctest, feature = "postgres"))]
#[doc = include_str!("../../docs/cdc.md")]
struct Manual;
