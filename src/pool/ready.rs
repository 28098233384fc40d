//! Waiting until the pool is ready, without borrowing from it.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::shared::Shared;
use crate::backend::Backend;
use crate::error::Error;

impl<B: Backend> Shared<B> {
    pub(super) async fn wait_until_ready(self: &Arc<Self>) -> Result<(), Error> {
        Handle::try_current().map_err(|_| Error::no_runtime())?;
        let (tell, ready) = oneshot::channel();
        let refusals = self.update(|state| state.tell_when_ready(tell, Instant::now()));
        let failure = async {
            loop {
                let woken = self.woken.notified();
                match self.update(|state| state.keep_waiting(refusals, Instant::now())) {
                    Ok(()) => woken.await,
                    Err(error) => return error,
                }
            }
        };
        let limit = self.config.acquire_timeout;
        tokio::select! {
            biased;
            Ok(()) = ready => Ok(()),
            error = failure => Err(error),
            () = sleep(limit) => {
                let error = self.state.lock().timeout_error(limit);
                let kind = error.kind();
                Err(error.within(kind, "the pool is not ready"))
            }
        }
    }
}
