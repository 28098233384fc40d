//! What a call's attempts have in common.

use crate::pool::{Call, Limits, Trace};
use crate::postgres::backend::PgPool;
use crate::postgres::connection::Session;
use crate::postgres::protocol::{Answer, Terms};

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub pool: &'a PgPool,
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
}

impl<'a> Context<'a> {
    pub fn new(pool: &'a PgPool, limits: Limits) -> Self {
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
        let call = Call::new(method, self.limits).on(self.pool.backend(), sql);
        call.unless(self.terms.settings.mistake())
    }
}
