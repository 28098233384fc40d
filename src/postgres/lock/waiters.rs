//! Those of one pool who try for a lock. They take turns on one session, and a winner keeps it.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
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
        // While the server answers those ahead, this one is only waiting for its turn.
        let left = || {
            limit.saturating_sub(
                self.last_answer
                    .lock()
                    .map_or(began, |at| at.max(began))
                    .elapsed(),
            )
        };
        let mut turn = pin!(self.session.lock());
        let mut session = loop {
            match timeout(left(), &mut turn).await {
                Ok(session) => break session,
                Err(_) if !left().is_zero() => {}
                Err(_) => {
                    let message = format!("server unreachable after {limit:?}: still connecting");
                    return Err(Error::new(ErrorKind::Unreachable, message));
                }
            }
        };
        let dedicated = match &session.dedicated {
            Some(dedicated) => dedicated.clone(),
            None => (session.dedicated)
                .insert(Dedicated::for_session(pool, "lock", Needs::Writable)?)
                .clone(),
        };
        // It is taken out, so that it closes if this is cancelled or fails. Even a refused request may
        // have taken the lock, which only closing is sure to undo.
        let mut tried = None;
        if let Some(claim) = session.claim.take() {
            let (pool, again) = (&pool.config().name, claim.try_again(key, &dedicated).await);
            tried = again
                .inspect_err(|reason| {
                    debug!(pool, key, reason, "waiting for a lock on a new connection")
                })
                .ok();
        }
        let claim = match tried {
            Some(claim) => claim,
            None => (dedicated.hold(left(), |held| Claim::make(held, key))).await?,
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
}

fn upgrade_or_renew<T: Default>(weak: &mut Weak<T>) -> Arc<T> {
    let strong = weak.upgrade().unwrap_or_default();
    *weak = Arc::downgrade(&strong);
    strong
}
