//! An attempt at one statement or batch.

use std::pin::pin;

use super::attempt::Attempt;
use super::context::Context;
use super::runner::{Output, Params, Runner};
use crate::error::Error;
use crate::pool::Failure;
use crate::postgres::backend::PgConnection;
use crate::postgres::protocol::{Span, Work};

pub(crate) async fn statement<T: Output>(
    context: &Context<'_>,
    connection: &PgConnection,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Failure<T, Error>> {
    let runner = Runner::new(connection, context.terms);
    let session = runner.session;
    let mut attempt = Attempt::begin(context, connection, session, Span::Request);
    let work = if T::IS_BATCH {
        Work::Several
    } else {
        session.expect_single_statement();
        Work::Single
    };
    let result = async {
        if context.check.is_some_and(|check| check.goes_first(session)) {
            Box::pin(attempt.check_first(connection)).await?;
        }
        attempt.checked(pin!(runner.run(sql, params, || ()))).await
    };
    match result.await {
        Ok(output) => Ok(output),
        Err(error) => Err(attempt.fail(work, error).await),
    }
}

impl<'a> Context<'a> {
    /// A whole call, with its retries.
    #[track_caller]
    pub fn statement<T: Output>(
        self,
        method: &'static str,
        sql: &'a str,
        params: Params<'a>,
    ) -> impl Future<Output = Result<T, Error>> {
        let call = self.call(method, Some(sql));
        self.pool.retry(call, async move |connection| {
            statement(&self, connection, sql, params).await
        })
    }
}
