//! Running tokio-postgres's `Connection`.
//!
//! A request waits in a channel until the `Connection` is polled, and until then the machine
//! cannot see it. So whoever needs the truth takes a turn at polling it, and its task polls it the
//! rest of the time. No lock is held during a turn, since the app's code runs in it.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::MutexGuard;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, coop};
use tokio::time::{Instant, sleep};
use tokio_postgres::AsyncMessage;

use super::Session;
use super::phase::Phase;
use super::state::State;
use super::tap::Tap;
use crate::error::describe;
use crate::pool::patiently;
use crate::postgres::protocol::CommitRisk;
use crate::shield::{info, shield};
use crate::verdict::{Action, reason};

/// Of tokio's budget for a task's turn. The app spends at least one on each notification, and on
/// a shared thread it would fall behind for good if more were read in a turn than it can take.
const BUDGET_PER_NOTIFICATION: usize = 8;

type Connection = tokio_postgres::Connection<Tap, Tap>;

#[derive(Default)]
pub(super) struct Driver {
    /// `None` while someone takes a turn, and before and after the connection's life.
    connection: Option<Box<Connection>>,
    /// Someone found the turn taken, so the task must poll again.
    missed: bool,
    /// The next turn is the last.
    stopping: bool,
    ended: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    /// All that was queued has been offered to the socket.
    Had,
    Missed,
    Ended,
}

impl Session {
    /// Ends the connection now: nothing more is sent. Calls in progress fail with `why`.
    pub fn abort(&self, why: &str) {
        self.update(|state| state.abort(why));
        self.driver.lock().stopping = true;
        self.take_turn();
    }

    /// Reads what has arrived, even if the runtime that the socket belongs to is blocked.
    pub fn catch_up(&self) {
        self.turn(true);
        self.progressed.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        self.driver.lock().ended
    }

    /// Resolves when the socket is closed. The caller sets the deadline.
    pub async fn ended(&self) {
        self.wait_until(|_| false).await;
    }

    /// Returns a task for deadpool's client to abort when it is dropped. Were that the
    /// connection's own task, no Terminate would be sent.
    pub(super) fn spawn(self: &Arc<Self>, connection: Connection) -> JoinHandle<()> {
        self.driver.lock().connection = Some(Box::new(connection));
        let (client_alive, client_gone) = oneshot::channel::<()>();
        let session = scopeguard::guard(self.clone(), |session| {
            session.abort("its client or its runtime is gone");
        });
        tokio::spawn(async move {
            let grace = async {
                let _ = client_gone.await;
                let limit = session.config().check_timeout;
                // A hook's blocked backend would outlive its socket, and each dial would add another.
                if session.state.lock().phase() == Phase::SettingUp && session.is_working() {
                    let synchronous = session.server().synchronous;
                    let _ = Box::pin(session.cancel_unseen(synchronous, CommitRisk::Write, limit))
                        .await;
                }
                Box::pin(sleep(limit)).await;
            };
            tokio::select! {
                biased;
                () = poll_fn(|cx| session.poll_in_task(cx)) => {}
                () = grace => {}
            }
        });
        tokio::spawn(async move {
            let _alive = client_alive;
            std::future::pending().await
        })
    }

    /// Waits until `condition` holds with nothing queued in the driver, or the connection ends.
    pub(super) async fn wait_until(&self, condition: impl Fn(&State) -> bool) {
        loop {
            let progressed = self.progressed.notified();
            match self.take_turn() {
                Turn::Had if condition(&self.state.lock()) => return,
                Turn::Ended => return,
                Turn::Had | Turn::Missed => progressed.await,
            }
        }
    }

    /// The same for up to `limit`. False if the time ran out.
    pub(super) async fn wait_within(
        &self,
        limit: Duration,
        condition: impl Fn(&State) -> bool,
    ) -> bool {
        if patiently(limit, self.wait_until(&condition))
            .await
            .is_some()
        {
            return true;
        }
        self.catch_up();
        condition(&self.state.lock())
    }

    pub(super) fn take_turn(&self) -> Turn {
        self.turn(false)
    }

    fn poll_in_task(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.task.get_or_init(|| cx.waker().clone());
        let turn = self.take_turn();
        self.progressed.notify_waiters();
        if turn == Turn::Ended {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    fn turn(&self, forced: bool) -> Turn {
        let mut driver = self.driver.lock();
        let Some(mut connection) = driver.connection.take() else {
            driver.missed = true;
            return if driver.ended {
                Turn::Ended
            } else {
                Turn::Missed
            };
        };
        let cause = loop {
            let last = driver.stopping;
            let (polled, lingers) = MutexGuard::unlocked(&mut driver, || {
                self.socket.set_forced(forced);
                // The driver logs to the app's logger, and this can run inside a handle's `Drop`.
                let polled = shield(|| self.poll(&mut connection, self.waker()));
                self.socket.set_forced(false);
                let polled = polled.unwrap_or_else(|| Poll::Ready("the driver panicked".into()));
                (polled, self.lingers.load(Relaxed))
            });
            match polled {
                Poll::Ready(cause) => break cause,
                Poll::Pending if last || lingers => break String::new(),
                Poll::Pending if driver.stopping => {}
                Poll::Pending => {
                    driver.connection = Some(connection);
                    let missed = std::mem::take(&mut driver.missed);
                    drop(driver);
                    if missed {
                        self.waker().wake_by_ref();
                    }
                    return Turn::Had;
                }
            }
        };
        drop(driver);
        self.finish(connection, &cause);
        Turn::Ended
    }

    /// Has the task woken at `deadline`. While calls follow each other, the alarm is only put off.
    pub(super) fn set_alarm(&self, deadline: Option<Instant>) {
        let Some(deadline) = deadline else {
            return;
        };
        let (mut alarm, mut cx) = (self.alarm.lock(), Context::from_waker(self.waker()));
        alarm.as_mut().reset(deadline);
        // A timer panics once its runtime has shut down.
        if shield(|| alarm.as_mut().poll(&mut cx).is_ready()) == Some(true) {
            self.waker().wake_by_ref();
        }
    }

    /// The task's, whoever polls. Until the task has first run, it needs no waking.
    pub(super) fn waker(&self) -> &Waker {
        self.task.get().unwrap_or(Waker::noop())
    }

    /// Ready, with the cause, once the driver has ended.
    fn poll(&self, connection: &mut Connection, waker: &Waker) -> Poll<String> {
        let mut cx = Context::from_waker(waker);
        loop {
            match ready!(connection.poll_message(&mut cx)) {
                Some(Ok(AsyncMessage::Notice(notice))) => info!(
                    pool = self.config().name,
                    severity = notice.severity(),
                    code = notice.code().code(),
                    notice = notice.message(),
                    "the server sent a notice",
                ),
                Some(Ok(AsyncMessage::Notification(notification))) => {
                    if let Some(receive) = self.on_notification.get() {
                        receive(notification);
                        for _ in 0..BUDGET_PER_NOTIFICATION {
                            ready!(coop::poll_proceed(&mut cx)).made_progress();
                        }
                    }
                }
                Some(Ok(_)) => {}
                Some(Err(error)) => return Poll::Ready(describe(&error)),
                None => return Poll::Ready(String::new()),
            }
        }
    }

    fn finish(&self, mut connection: Box<Connection>, cause: &str) {
        self.update(|state| state.abort(cause));
        if self.link.close_reason().is_none() {
            self.link.report(Action::Close, reason::CONNECTION_LOST);
        }
        // Dropping it also breaks the cycle through the tap.
        match self.lingers.load(Relaxed) && cause.is_empty() {
            true => self.linger(|it| poll_fn(move |cx| it.poll(&mut connection, cx.waker()))),
            false => drop(connection),
        }
        self.driver.lock().ended = true;
        self.waker().wake_by_ref();
        self.progressed.notify_waiters();
    }
}
