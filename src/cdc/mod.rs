//! Keeping change-data-capture alive on a quiet database.
//!
//! A consumer that sees no changes acknowledges nothing. While other databases of the cluster
//! write, its replication slot retains WAL until the slot is lost or the disk fills. A
//! [`Heartbeat`] gives it something to acknowledge, and on PostgreSQL a `SlotWatch` warns of a slot
//! that falls behind.
//!
//! Each has one connection of its own, beyond `max_size`, and follows the pool through a failover.
//! They work behind a pooler in transaction mode. Their failures are logged and counted, and never
//! reach the app. **Both keep a serverless database awake.**
//!
//! Of several hosts they take the primary, even while the app's own connections are on a standby.
//! With one host, or a `target_session_attrs` that asks for a standby or a read-only server, they
//! go where the pool goes.
//!
//! With the `serde` feature, `slots` may be one text with commas, and an empty `schema`, `stream`
//! or `slots` is unset.

mod heartbeat;
mod round;
mod series;
#[cfg(feature = "postgres")]
mod slot_watch;

pub use heartbeat::{Heartbeat, HeartbeatBackend, HeartbeatConfig, HeartbeatFault, HeartbeatTable};
#[cfg(feature = "postgres")]
pub use slot_watch::{SlotWatch, SlotWatchConfig};
