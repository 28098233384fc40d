//! Tasks that write distinct numbers, and never repeat a write by themselves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use crate::{Ledger, Told};

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each writer starts a write this often, unless its last one is still under way.
    /// The writers' starts are spread evenly.
    Every(Duration),
    /// Each writer pauses this long after a write.
    Pause(Duration),
}

/// Dropping it drops the calls that are under way.
#[derive(Default)]
pub struct Writers {
    tasks: JoinSet<()>,
    is_stopped: Arc<AtomicBool>,
}

impl Writers {
    /// Adds `count` writers. `write` gets the writer's index, and the number to store.
    pub fn start<T, E: Send + 'static, F>(
        &mut self,
        ledger: &Ledger<E>,
        count: u32,
        pace: Pace,
        write: impl FnOnce(u32, i64) -> F + Clone + Send + 'static,
    ) where
        F: Future<Output = Result<T, (Told, E)>> + Send,
    {
        for writer in 0..count {
            let (ledger, write) = (ledger.clone(), write.clone());
            let is_stopped = self.is_stopped.clone();
            let mut ticks = None;
            if let Pace::Every(period) = pace {
                let first = Instant::now() + period * writer / count;
                let ticks = ticks.insert(interval_at(first, period));
                ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            }
            self.tasks.spawn(async move {
                while !is_stopped.load(SeqCst) {
                    if let Some(ticks) = &mut ticks {
                        ticks.tick().await;
                    }
                    let write = write.clone();
                    ledger.write(move |n| write(writer, n)).await;
                    if let Pace::Pause(pause) = pace {
                        sleep(pause).await;
                    }
                }
            });
        }
    }

    /// Adds a caller who makes this one call.
    pub fn start_one(&mut self, call: impl Future + Send + 'static) {
        self.tasks.spawn(async { _ = call.await });
    }

    /// Lets each writer finish, and passes on its panic.
    pub async fn stop(self) {
        self.is_stopped.store(true, SeqCst);
        self.tasks.join_all().await;
    }

    /// Drops the calls that are under way, and waits until that is done.
    pub async fn abort(mut self) {
        self.tasks.shutdown().await;
    }
}
