//! When a read that has left the replicas, and waits for the primary, had better go back.
//!
//! None of these waits has a deadline: each is raced with one that has.

use std::future::pending;
use std::time::Duration;

use tokio::time::sleep;

use super::destination::Reason;
use super::lsn_check::LsnCheck;
use super::samples::Samples;
use super::standing::Standing;
use crate::pool::{Checkout, Pool, Supply};
use crate::postgres::backend::PgBackend;

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

pub(super) struct WayBack<'a, B: PgBackend> {
    pub primary: &'a Pool<B>,
    /// With the reason for which the read has left them.
    pub replicas: Option<(&'a Pool<B>, Reason)>,
    pub checkout: Checkout,
    /// That costs a connection, so a read does it only once.
    pub may_leave_attempt: bool,
}

impl<B: PgBackend> WayBack<'_, B> {
    pub async fn instead_of_queueing(&self) {
        let Some((replicas, reason)) = self.replicas else {
            return pending().await;
        };
        let standing = Standing::of(replicas);
        loop {
            sleep(BETWEEN_LOOKS).await;
            let may_do_better = match reason {
                Reason::Unavailable => true,
                Reason::LagUnknown => !self.primary_is_down(),
                Reason::Behind | Reason::Failed | Reason::Writable => self.primary_is_down(),
                _ => false,
            };
            if may_do_better && standing.is_out() {
                standing.try_again(replicas);
            } else if may_do_better && !matches!(replicas.supply(&self.checkout), Supply::AllInUse)
            {
                return;
            }
        }
    }

    /// A pooler lends connections to a primary that is down, and then does not answer `BEGIN`.
    pub async fn instead_of_silence(&self, check: Option<&LsnCheck<B>>) {
        let Some(check) = check.filter(|_| self.may_leave_attempt) else {
            return pending().await;
        };
        loop {
            self.instead_of_queueing().await;
            if check.status().is_none() && self.primary_is_down() {
                return;
            }
        }
    }

    fn primary_is_down(&self) -> bool {
        Samples::kept_up(self.primary).is_down()
    }
}
