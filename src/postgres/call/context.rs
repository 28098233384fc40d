//! What a call's attempts have in common.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;

use crate::pool::{Call, Checkout, Failure, Limits, Pool, Pooled, Trace};
use crate::postgres::backend::{PgBackend, Postgres};
use crate::postgres::connection::{LoanCheck, Session};
use crate::postgres::protocol::{Answer, Terms};
use crate::verdict::Verdict;

pub(crate) struct Context<'a, B: PgBackend = Postgres> {
    pub pool: &'a Pool<B>,
    pub limits: Limits,
    pub terms: &'a Terms,
    pub check: Option<&'a dyn BeginCheck>,
    /// For attempts that find their own connection. The retry loop notes the others.
    pub trace: &'a Trace,
}

/// Decides, as a read-only transaction begins, whether its server will do.
pub(crate) trait BeginCheck: Sync {
    /// Starts on an attempt. `None` if the server is known to do, and else what to ask it, if anything.
    fn question(&self, session: &Session) -> Option<Option<&'static str>>;

    /// Whether the work should wait for the answer before it is sent.
    fn goes_first(&self, session: &Session) -> bool;

    /// The error says why the server will not do.
    fn weigh(&self, session: &Session, answer: Answer) -> Result<(), &'static str>;

    /// `None` if a server that will do now will do for as long as a loan lasts.
    fn for_loan(&self, session: &Session) -> Option<Arc<dyn LoanCheck>>;
}

impl<B: PgBackend> Copy for Context<'_, B> {}

impl<B: PgBackend> Clone for Context<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, B: PgBackend> Context<'a, B> {
    pub fn new(pool: &'a Pool<B>, limits: Limits) -> Self {
        static NONE: Terms = Terms::NONE;
        Self {
            pool,
            limits,
            terms: &NONE,
            check: None,
            trace: Trace::OFF,
        }
    }

    #[track_caller]
    pub fn call(&self, method: &'static str, sql: Option<&'a str>) -> Call<'a> {
        self.describe(Call::new(method, self.limits), sql)
    }

    pub fn describe(&self, call: Call<'a>, sql: Option<&'a str>) -> Call<'a> {
        let call = call.on(self.pool.backend().postgres(), sql);
        call.unless(self.terms.settings.mistake())
    }

    /// For an attempt that finds its own connection, unless it is served `elsewhere` first.
    pub async fn get_unless<T, E>(
        &self,
        checkout: Checkout,
        limit: Duration,
        elsewhere: impl Future<Output = T>,
    ) -> Result<Either<Pooled<B>, T>, Failure<E>> {
        let _waiting = self.trace.waiting();
        let found = self.pool.get_unless(checkout, limit, elsewhere).await;
        found.map_err(|error| Failure::new(Verdict::failed(), error))
    }
}
