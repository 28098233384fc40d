//! The state machine between the driver and the server.
//!
//! Bytes and the time go in, through `send` and `receive`. Bytes, events and the next
//! deadline come out, through `take_for_server`, `take_for_driver`, `next_event` and `deadline`.

mod receive;
mod send;
mod state;

pub(crate) use state::Machine;
