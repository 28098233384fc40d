//! The task that closes one connection. Its slot stays taken meanwhile, so that the server too
//! sees no more than `max_size`.

use std::sync::Arc;

use tokio::time::{Instant, timeout};

use super::entry::Entry;
use super::shared::{Duty, Shared};
use super::state::State;
use crate::backend::Backend;

pub(super) fn task<B: Backend>(
    shared: &Arc<Shared<B>>,
    entry: Entry<B::Connection>,
) -> impl Future<Output = ()> + use<B> {
    let mut duty = Duty::new(shared, State::disconnected);
    async move {
        let goodbye = async {
            duty.shared.backend.disconnect(entry.connection).await;
            if let Some(observer) = entry.observer {
                observer.ended().await;
            }
        };
        // A waiter may need the slot, so a silent server is not waited for long.
        let _ = timeout(duty.shared.config.overdue_after(), goodbye).await;
        duty.finish(|state| state.dispatch(Instant::now()));
    }
}
