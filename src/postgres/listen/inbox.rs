//! The events that the app has not taken yet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio_postgres::Notification;

use crate::pool::Link;
use crate::postgres::connection::Session;
use crate::shield::warn;

const MOST_BYTES: usize = 32 << 20;
/// What a notification takes beside its text: a place in the queue, and two allocations.
const OVERHEAD: usize = 160;

/// What a [`Listener`](super::Listener) receives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ListenEvent {
    /// A `NOTIFY` has been committed.
    Notification(Notification),
    /// Notifications may have been missed, on any channel. The listener is listening again, so
    /// reload now whatever they keep current: each later change comes as an event.
    Gap,
}

pub(super) struct Inbox {
    pool: String,
    /// While it is held, no other lock is taken and no task is woken.
    queue: Mutex<Queue>,
    reader: AtomicWaker,
}

#[derive(Default)]
struct Queue {
    events: VecDeque<ListenEvent>,
    bytes: usize,
    has_ended: bool,
}

impl Inbox {
    pub(super) fn new(pool: String) -> Self {
        Self {
            pool,
            queue: Mutex::default(),
            reader: AtomicWaker::new(),
        }
    }

    /// Takes the session's notifications from now on.
    pub(super) fn attach(self: &Arc<Self>, session: &Session) {
        let (inbox, link) = (self.clone(), session.link().clone());
        session.on_notification(move |notification| inbox.put(notification, &link));
    }

    /// The same with a gap, in one step. So the gap comes after all that was missed, and before
    /// all that follows.
    pub(super) fn attach_after_gap(self: &Arc<Self>, session: &Session) {
        let mut queue = self.queue.lock();
        self.attach(session);
        if !matches!(queue.events.back(), Some(ListenEvent::Gap)) {
            queue.events.push_back(ListenEvent::Gap);
        }
        drop(queue);
        self.reader.wake();
    }

    pub(super) fn end(&self) {
        self.queue.lock().has_ended = true;
        self.reader.wake();
    }

    /// `None` once it has ended and is empty.
    pub(super) fn poll_take(&self, cx: &Context<'_>) -> Poll<Option<ListenEvent>> {
        self.reader.register(cx.waker());
        let mut queue = self.queue.lock();
        let event = queue.events.pop_front();
        match &event {
            Some(ListenEvent::Notification(notification)) => queue.bytes -= weigh(notification),
            None if !queue.has_ended => return Poll::Pending,
            _ => {}
        }
        Poll::Ready(event)
    }

    fn put(&self, notification: Notification, from: &Link) {
        let mut queue = self.queue.lock();
        // A connection that is slow to close would repeat what its successor delivers.
        if from.close_reason().is_some() {
            return;
        }
        queue.bytes += weigh(&notification);
        queue
            .events
            .push_back(ListenEvent::Notification(notification));
        // The whole backlog is dropped, or an app that is too slow would get a gap after each notification.
        let dropped = (queue.bytes > MOST_BYTES).then(|| {
            queue.bytes = 0;
            std::mem::replace(&mut queue.events, [ListenEvent::Gap].into())
        });
        drop(queue);
        self.reader.wake();
        if let Some(dropped) = dropped {
            let (pool, dropped) = (&self.pool, dropped.len());
            warn!(
                pool,
                dropped, "dropping notifications that the app has not read"
            );
        }
    }
}

fn weigh(notification: &Notification) -> usize {
    notification.channel().len() + notification.payload().len() + OVERHEAD
}
