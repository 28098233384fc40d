//! Work that many callers may ask for, and that runs once for all of them.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::Instant;

/// It ends with the time from which the next may begin.
type Run = Shared<BoxFuture<'static, Instant>>;

/// It has a task of its own, so that no caller has to wait for it, and none can abort it.
#[derive(Default)]
pub(crate) struct SingleFlight(Mutex<Option<Run>>);

impl SingleFlight {
    /// Starts `work`, unless the last run is under way or the pause that it returned is not over.
    /// Either way the result, which may be dropped, is a wait for the latest run.
    pub fn start<F>(&self, work: impl FnOnce() -> F) -> Run
    where
        F: Future<Output = Duration> + Send + 'static,
    {
        let mut latest = self.0.lock();
        latest.take_if(|run| (run.clone().now_or_never()).is_some_and(|at| at <= Instant::now()));
        let run = latest.get_or_insert_with(|| {
            let task = tokio::spawn(work().map(|pause| Instant::now() + pause));
            let ended = task.map(|next| next.unwrap_or_else(|_| Instant::now()));
            ended.boxed().shared()
        });
        run.clone()
    }

    pub fn latest(&self) -> Option<Run> {
        self.0.lock().clone()
    }
}
