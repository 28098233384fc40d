//! Those of one pool who try for a lock. They take turns on one session, and a winner keeps it.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};

use super::claim::Claim;
use crate::error::{Error, ErrorKind};
use crate::pool::{Dedicated, Needs, backoff};
use crate::postgres::backend::{PgPool, Postgres, until_restored};
use crate::shield::debug;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) type Won = (Dedicated<Postgres>, Claim);

/// The session closes when the last of them has left.
#[derive(Default)]
pub(super) struct Waiters {
    session: Mutex<Session>,
    last_answer: parking_lot::Mutex<Option<Instant>>,
    /// Of those who wait for one key, only the first polls.
    turns: parking_lot::Mutex<HashMap<i64, Weak<Mutex<()>>>>,
}

#[derive(Default)]
struct Session {
    claim: Option<Claim>,
    dedicated: Option<Dedicated<Postgres>>,
}

impl Waiters {
    pub(super) fn of(pool: &PgPool) -> Arc<Self> {
        let current = (pool.backend().extensions).get::<parking_lot::Mutex<Weak<Self>>>();
        upgrade_or_renew(&mut current.lock())
    }

    /// It waits and fails as `get` does. The caller must stop when the pool closes.
    pub(super) async fn try_once(&self, pool: &PgPool, key: i64) -> Result<Option<Won>, Error> {
        let (began, limit) = (Instant::now(), pool.config().acquire_timeout);
        let mut session = self.take_turn(began, limit).await?;
        let dedicated = match &session.dedicated {
            Some(dedicated) => dedicated.clone(),
            None => (session.dedicated)
                .insert(Dedicated::for_session(pool, "lock", Needs::Writable)?)
                .clone(),
        };
        // It is taken out, so that it closes if this is cancelled or fails. Even a refused request may
        // have taken the lock, which only closing is sure to undo.
        let tried = (session.claim.take()).map(|claim| claim.try_for(key, &dedicated));
        let claim = match OptionFuture::from(tried).await {
            Some(Ok(claim)) => claim,
            unusable => {
                if let Some(Err(error)) = unusable {
                    let pool = &pool.config().name;
                    debug!(pool, key, %error, "waiting for a lock on a new connection");
                }
                let make = |held| Claim::make(held, key, &dedicated);
                dedicated.hold(self.time_left(began, limit), make).await?
            }
        };
        *self.last_answer.lock() = Some(Instant::now());
        if claim.is_won {
            session.dedicated = None;
            return Ok(Some((dedicated, claim)));
        }
        session.claim = Some(claim);
        Ok(None)
    }

    /// Once it has reached the server it waits without a limit. It polls, since a backend that waited
    /// in `pg_advisory_lock` would hold a snapshot, and so hold back vacuum.
    pub(super) async fn win(&self, pool: &PgPool, key: i64) -> Result<Won, Error> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            upgrade_or_renew(turns.entry(key).or_default())
        };
        if let Some(won) = self.try_once(pool, key).await? {
            return Ok(won);
        }
        let (_turn, mut tries) = (turn.lock().await, 0);
        loop {
            sleep(backoff::doubling(FIRST_PAUSE, LONGEST_PAUSE, tries)).await;
            if let Some(won) = until_restored(pool.config(), || self.try_once(pool, key)).await {
                return Ok(won);
            }
            tries += 1;
        }
    }

    async fn take_turn(
        &self,
        began: Instant,
        limit: Duration,
    ) -> Result<MutexGuard<'_, Session>, Error> {
        let mut turn = pin!(self.session.lock());
        loop {
            if let Ok(session) = timeout(self.time_left(began, limit), &mut turn).await {
                return Ok(session);
            }
            if self.time_left(began, limit).is_zero() {
                let message = format!("server unreachable after {limit:?}: still connecting");
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
        }
    }

    /// While the server answers those ahead, a caller is only waiting for its turn.
    fn time_left(&self, began: Instant, limit: Duration) -> Duration {
        let since = self.last_answer.lock().map_or(began, |at| at.max(began));
        limit.saturating_sub(since.elapsed())
    }
}

fn upgrade_or_renew<T: Default>(weak: &mut Weak<T>) -> Arc<T> {
    let strong = weak.upgrade().unwrap_or_default();
    *weak = Arc::downgrade(&strong);
    strong
}
