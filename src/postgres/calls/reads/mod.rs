//! Reads that may take a replica or share a connection, and where each of them goes.

mod destination;
mod lsn_check;
mod position;
mod primary;
mod progress;
mod replica;
mod samples;
mod single_flight;

use std::pin::pin;
use std::time::Duration;

use tokio::runtime::Handle;

use super::terms::Terms;
use crate::error::Error;
use crate::pool::{Call, Failure};
use crate::postgres::backend::{PgConnection, PgPool};
use destination::{Destination, Reason};
pub(super) use lsn_check::LsnCheck;
pub use position::Position;

/// The terms of a scope that say where it may read.
#[derive(Clone, Debug, Default)]
pub(super) struct Reads {
    pub replicas: Option<PgPool>,
    pub after: Option<Position>,
    pub max_lag: Option<Duration>,
    pub shared: bool,
}

impl Reads {
    pub fn is_plain(&self) -> bool {
        self.replicas.is_none() && self.after.is_none() && self.max_lag.is_none() && !self.shared
    }

    /// Tries a replica, then a shared connection of the primary, and then one of its own.
    ///
    /// `alone` and `shared` each make one attempt. The second finds its own connection, and returns
    /// `Ok(None)` if the work is to run alone.
    pub async fn run<T, E, A, S>(
        &self,
        terms: Terms<'_>,
        call: Call<'_>,
        alone: A,
        shared: S,
    ) -> Result<T, E>
    where
        A: AsyncFnOnce(&Terms<'_>, &mut PgConnection) -> Result<T, Failure<T, E>> + Clone,
        S: AsyncFnOnce(&Terms<'_>) -> Result<Option<T>, Failure<T, E>> + Clone,
        E: From<Error>,
    {
        Handle::try_current().map_err(|_| Error::no_runtime())?;
        let mut underway = terms.pool.begin(call)?;
        let trace = &underway.trace();
        let terms = Terms { trace, ..terms };
        let attempts = pin!(async {
            let destination =
                Destination::counted_in(terms.pool, self.after.map(|_| Reason::NoReplicas));
            if let Some(replicas) = &self.replicas {
                let (alone, shared) = (alone.clone(), shared.clone());
                let work = async |terms: &Terms<'_>| match shared(terms).await? {
                    // A shared read that was screened has had its one try on a replica.
                    None if terms.screen.and_then(LsnCheck::status).is_none() => {
                        replica::alone(terms, call, alone).await.map(Some)
                    }
                    output => Ok(output),
                };
                let mut detour =
                    Box::pin(replica::attempt(self, terms, replicas, &destination, work));
                if let Some(result) = underway.shortcut(detour.as_mut()).await {
                    return result;
                }
            }
            primary::run(self, terms, &mut underway, &destination, alone, shared).await
        });
        trace.around(attempts).await
    }
}
