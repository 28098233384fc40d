//! `LISTEN`, with a word about whatever may have been missed.

mod inbox;
mod subscriber;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, ErrorKind, Outcome};
use crate::pool::{Dedicated, Needs};
use crate::postgres::backend::PgPool;
use crate::postgres::queries::quote;
use inbox::Inbox;
pub use inbox::ListenEvent;
use subscriber::{Change, Channels, Subscriber, Verb};

/// Receives the notifications of some channels. **Every one arrives, or a [`Gap`](ListenEvent::Gap)
/// does.** See [`PgPool::listen`](crate::Pool::listen). As a [`Stream`] it yields what
/// [`recv`](Self::recv) returns, and ends after the error.
///
/// It reads on while the app does not, so the server's queue does not fill. Each unread
/// notification counts with its channel, its payload and 160 bytes.
///
/// | Cause of a gap | Noticed, with the default settings |
/// |---|---|
/// | The session ends in a restart, a crash or a termination | at once |
/// | The server turns read-only | within 2 s |
/// | The link goes silent | within 6 s if a new connection finds evidence, and else within 12 s |
/// | A standby is promoted, and the old primary stays writable | within about 12 s |
/// | The pool resets, and a new connection reaches another primary | at once |
/// | The address is pointed at another cluster, and the old one stays writable | within 40 s |
/// | The app has left 32 MiB unread | at once. The gap takes the place of all of it |
///
/// The listener then looks for the primary for as long as that takes, through refused logins too.
/// It passes over standbys, whatever `target_session_attrs` says. It takes a read-only primary,
/// unless the pool asks for a writable one or has met one. No event marks the start of an outage,
/// so a cache serves what it has until the gap.
///
/// # Its connection
///
/// A listener has a connection of its own, beyond `max_size`, with the pool's credentials and
/// `on_connect` hook. The same holds for an [`AdvisoryLock`](super::AdvisoryLock).
///
/// - It keeps a serverless database awake, with a request every 2 s and a login at each host every
///   8 s.
/// - It needs a session. Behind a pooler in transaction mode, build a second pool on the server's
///   own address. In session mode, declare [`Pooler::Session`](super::Pooler::Session); the pooler
///   must clean a backend between clients, as PgBouncer does by default.
/// - It is not replaced at `max_age`. After a reset, and every 20 to 30 s, the pool logs in once
///   more, and replaces it only if that reaches another server.
/// - The handle counts as a clone of the pool, and so keeps it open.
#[must_use = "it stops listening when it is dropped"]
pub struct Listener {
    _task: AbortOnDropHandle<()>,
    inbox: Arc<Inbox>,
    changes: mpsc::Sender<Change>,
    stream_has_ended: bool,
    /// Keeps a pool open that was built only for this.
    pool: PgPool,
}

impl PgPool {
    /// Listens on these channels, from the moment that it returns until the listener is dropped or
    /// the pool is closed. A name is taken as `pg_notify` takes it, so `"Jobs"` hears
    /// `NOTIFY "Jobs"` and not `NOTIFY Jobs`.
    ///
    /// Listen first and load second, so that no change falls between the two. Load from the
    /// primary, since a standby may be behind.
    ///
    /// ```no_run
    /// use mendpool::postgres::ListenEvent;
    ///
    /// # async fn reload_all() {}
    /// # async fn reload(_: &str) {}
    /// # async fn example(pool: mendpool::PgPool) -> Result<(), mendpool::Error> {
    /// let mut listener = pool.listen(["prices"]).await?;
    /// reload_all().await;
    /// loop {
    ///     match listener.recv().await? {
    ///         ListenEvent::Notification(change) => reload(change.payload()).await,
    ///         _ => reload_all().await, // a Gap
    ///     }
    /// }
    /// # }
    /// ```
    ///
    /// Cancelling it leaves nothing listening.
    ///
    /// # Errors
    /// [`Config`](ErrorKind::Config) behind a pooler in transaction mode, and unless each name has
    /// 1 to 63 bytes and no NUL; [`Statement`](ErrorKind::Statement) if the server refuses; and
    /// those of [`get`](Self::get).
    pub async fn listen(
        &self,
        channels: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Listener, Error> {
        let channels = quote_all(channels)?;
        let subscribe = |held| subscriber::subscribe(held, &channels);
        let dedicated = Dedicated::for_session(self, "listener", Needs::Primary)?;
        let held = dedicated.hold(self.config().acquire_timeout, subscribe);
        let held = (dedicated.until_closed(held).await).ok_or_else(Error::closed)??;
        let inbox = Arc::new(Inbox::new(dedicated.config().name.clone()));
        inbox.attach(held.session());
        let (changes, asked) = mpsc::channel(1);
        let subscriber = Subscriber {
            inbox: inbox.clone(),
            channels,
            changes: asked,
        };
        Ok(Listener {
            _task: dedicated.spawn(|dedicated| subscriber.run(dedicated, held)),
            inbox,
            changes,
            stream_has_ended: false,
            pool: self.clone(),
        })
    }
}

impl Listener {
    /// Waits for the next event, for as long as it takes. Cancelling it loses none.
    ///
    /// # Errors
    /// [`Closed`](ErrorKind::Closed), after the last event, once the pool is closed or the runtime
    /// that started the listener has ended.
    pub async fn recv(&mut self) -> Result<ListenEvent, Error> {
        std::future::poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Listens on these channels too, from the moment that it returns.
    ///
    /// If it is cancelled, all of them are added or none. Repeating it does no harm.
    ///
    /// # Errors
    /// As for [`PgPool::listen`](crate::Pool::listen). In an outage it waits for `acquire_timeout`,
    /// and [`Unreachable`](ErrorKind::Unreachable) then means the same as cancelling.
    pub async fn listen(
        &self,
        channels: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<(), Error> {
        self.change(Verb::Listen, quote_all(channels)?).await
    }

    /// Stops listening on these channels. What they have already sent is still delivered.
    ///
    /// Its errors, and what cancelling it does, are those of [`listen`](Self::listen).
    pub async fn unlisten(
        &self,
        channels: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<(), Error> {
        self.change(Verb::Unlisten, quote_all(channels)?).await
    }

    async fn change(&self, verb: Verb, channels: Channels) -> Result<(), Error> {
        Handle::try_current().map_err(|_| Error::no_runtime())?;
        let made = async {
            loop {
                let (done, answer) = oneshot::channel();
                let change = Change {
                    verb,
                    channels: channels.clone(),
                    done,
                };
                self.changes.send(change).await.map_err(|_| stopped())?;
                // There is no answer if the connection was lost meanwhile.
                if let Ok(result) = answer.await {
                    return result;
                }
            }
        };
        let limit = self.pool.config().acquire_timeout;
        timeout(limit, made).await.unwrap_or_else(|_| {
            let message = format!("server unreachable after {limit:?}: cannot change the channels");
            Err(Error::new(ErrorKind::Unreachable, message).with_outcome(Outcome::Unknown))
        })
    }

    fn poll_recv(&self, cx: &mut Context<'_>) -> Poll<Result<ListenEvent, Error>> {
        // An app that works through a backlog must still let the connection's task read.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let event = ready!(self.inbox.poll_take(cx));
        turn.made_progress();
        Poll::Ready(event.ok_or_else(stopped))
    }
}

impl Stream for Listener {
    type Item = Result<ListenEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.stream_has_ended {
            return Poll::Ready(None);
        }
        let received = ready!(self.poll_recv(cx));
        self.stream_has_ended = received.is_err();
        Poll::Ready(Some(received))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("pool", &self.pool.config().name)
            .finish_non_exhaustive()
    }
}

fn quote_all(channels: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Channels, Error> {
    let names = channels.into_iter();
    names.map(|name| quote("channel", name.as_ref())).collect()
}

fn stopped() -> Error {
    let message = "the listener has stopped: its pool is closed, or its runtime has ended";
    Error::new(ErrorKind::Closed, message)
}
