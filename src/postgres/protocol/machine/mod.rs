//! The state machine between the driver and the server.
//!
//! Bytes and the time go in, through `send`, `receive` and `tick`. Bytes, events and the next
//! deadline come out, through `take_for_server`, `take_for_driver`, `next_event` and `deadline`.

mod copy;
mod cut;
mod enclose;
mod fail;
mod needs;
mod receive;
mod send;
mod session;
mod state;
mod validate;

pub(crate) use session::Peer;
pub(crate) use state::Machine;
