//! An attempt at one statement or batch.

use std::pin::pin;

use super::attempt::Attempt;
use super::context::Context;
use super::runner::{Output, Params, Runner};
use crate::error::Error;
use crate::pool::{Call, Failure, Pooled};
use crate::postgres::backend::{PgBackend, PgConnection};
use crate::postgres::connection::TextRow;
use crate::postgres::error::statement_error;
use crate::postgres::protocol::{Span, Work};

pub(crate) async fn statement<T: Output>(
    context: &Context<'_>,
    connection: &PgConnection,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Failure<Error>> {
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

impl<B: PgBackend> Context<'_, B> {
    /// A whole call for a query of the pool's own, which does no harm if it runs twice. Returns its
    /// last row.
    pub async fn query_row(self, call: Call<'_>, sql: &str) -> Result<TextRow, Error> {
        let attempt = async move |connection: &mut Pooled<B>| {
            let session = &connection.pg().session;
            match session.query_row(sql).await {
                Ok(row) => Ok(row),
                Err(cause) => {
                    let report = session.report(Work::Harmless).await;
                    Err(Failure::reported(report, statement_error(cause)))
                }
            }
        };
        self.pool.retry(call, attempt).await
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
