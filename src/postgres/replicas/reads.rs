//! The order in which a read tries its servers.

use std::pin::pin;

use tokio::runtime::Handle;

use super::destination::{Destination, Reason};
use super::position::Bounds;
use super::way_back::WayBack;
use super::{primary, replica};
use crate::error::Error;
use crate::pool::{Call, Checkout, Failure, Pool, Pooled};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::Context;

/// The terms of a scope that say where it may read.
pub(crate) struct Reads<B: PgBackend> {
    pub replicas: Option<Pool<B>>,
    pub bounds: Bounds,
}

impl<B: PgBackend> Reads<B> {
    pub fn is_plain(&self) -> bool {
        self.replicas.is_none() && self.bounds.is_none()
    }

    /// Tries a replica, then a shared connection of the primary, and then one of its own. While it
    /// waits for that, it may go back to the replicas.
    ///
    /// `alone` and `shared` each make one attempt. The second finds its own connection, and returns
    /// `Ok(None)` if the work is to run alone.
    pub async fn run<T, E, A, S>(
        &self,
        context: Context<'_, B>,
        call: Call<'_>,
        alone: A,
        shared: S,
    ) -> Result<T, E>
    where
        A: AsyncFnOnce(&Context<'_, B>, &mut Pooled<B>) -> Result<T, Failure<E>> + Clone,
        S: AsyncFnOnce(&Context<'_, B>, Checkout) -> Result<Option<T>, Failure<E>> + Clone,
        E: From<Error>,
    {
        Handle::try_current().map_err(|_| Error::no_runtime())?;
        let mut underway = context.pool.begin(call)?;
        let trace = &underway.trace();
        let context = Context { trace, ..context };
        let attempts = pin!(async {
            // Moved in, since borrowing them would require the closures to be `Sync`.
            let (alone, shared) = (alone, shared);
            let destination = Destination::counted_in(
                context.pool,
                self.bounds.after.map(|_| Reason::NoReplicas),
            );
            let checkout = underway.checkout();
            let mut way_back = WayBack {
                primary: context.pool,
                replicas: None,
                checkout,
                may_leave_attempt: self.replicas.is_some(),
            };
            loop {
                if let Some(replicas) = &self.replicas {
                    let (alone, shared) = (alone.clone(), shared.clone());
                    let mut detour = Box::pin(replica::attempt(
                        self.bounds,
                        context,
                        checkout,
                        replicas,
                        &destination,
                        alone,
                        shared,
                    ));
                    if let Some(result) = underway.shortcut(detour.as_mut()).await {
                        return result;
                    }
                    underway.fall_back();
                    way_back.replicas = destination.reason().map(|reason| (replicas, reason));
                }
                let on_primary = primary::run(
                    self.bounds,
                    context,
                    &mut underway,
                    &destination,
                    alone.clone(),
                    shared.clone(),
                    &mut way_back,
                );
                if let Some(result) = on_primary.await {
                    return result;
                }
            }
        });
        trace.around(attempts).await
    }
}
