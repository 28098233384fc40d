//! Holding each of a borrower's transactions to the bounds, as they are when it begins.

use futures_util::future::BoxFuture;

use super::LsnCheck;
use crate::pool::Pool;
use crate::postgres::backend::PgBackend;
use crate::postgres::call::BeginCheck;
use crate::postgres::connection::{LoanCheck, Session};
use crate::postgres::replicas::position::Bounds;
use crate::postgres::replicas::samples::PATIENCE;
use crate::postgres::replicas::wanted::Wanted;

pub(super) struct Recheck<B: PgBackend> {
    pub primary: Pool<B>,
    pub bounds: Bounds,
    pub replicas: Option<Pool<B>>,
}

impl<B: PgBackend> LoanCheck for Recheck<B> {
    fn weigh<'a>(
        &'a self,
        session: &'a Session,
        answer: String,
    ) -> BoxFuture<'a, Result<(), &'static str>> {
        Box::pin(async move {
            let (primary, bounds) = (&self.primary, self.bounds);
            let check = match &self.replicas {
                Some(replicas) => {
                    let wanted = Wanted::of_replica(primary, bounds, PATIENCE).await;
                    let wanted = wanted.ok_or("the replica's lag cannot be measured")?;
                    Some(LsnCheck::for_replicas(
                        primary, replicas, bounds, wanted, false,
                    ))
                }
                None => LsnCheck::for_primary(primary, bounds, false, false),
            };
            check.map_or(Ok(()), |check| check.weigh(session, Ok(answer)))
        })
    }
}
