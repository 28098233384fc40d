//! Single statements.

use std::error::Error as _;

use deadpool_postgres::Client;
use tokio_postgres::types::{ToSql, WrongType};
use tokio_postgres::{Row, Statement};

use super::failure::failure;
use crate::error::Error;
use crate::pool::{Call, Failure, Idempotent, Pooled};
use crate::postgres::backend::Postgres;
use crate::postgres::error::is_wrong_row_count;
use crate::postgres::meaning::Work;
use crate::postgres::pool::PgPool;
use crate::postgres::session::Session;

type Params<'a> = &'a [&'a (dyn ToSql + Sync)];
type DriverResult<T> = Result<T, tokio_postgres::Error>;

/// The result of one of the driver's methods.
trait Output: Sized {
    async fn of(client: &Client, statement: &Statement, params: Params<'_>) -> DriverResult<Self>;
}

macro_rules! statements {
    ($($(#[$doc:meta])* $method:ident -> $output:ty;)*) => {
        $(impl Output for $output {
            async fn of(client: &Client, statement: &Statement, params: Params<'_>) -> DriverResult<Self> {
                client.$method(statement, params).await
            }
        })*

        impl PgPool {$(
            $(#[$doc])*
            ///
            /// The statement is cached, and repeated whenever it provably took no effect.
            /// If the future is dropped, the statement is cancelled, and may still take effect.
            ///
            /// # Errors
            /// Those of [`get`](Self::get); [`Statement`](crate::ErrorKind::Statement), with the
            /// driver's error as its source; [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown)
            /// if the reply was lost. [`Error::outcome`] says what became of the statement.
            #[track_caller]
            pub fn $method<'a>(
                &'a self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                self.retry(Call::new(stringify!($method), false), async move |connection| attempt(connection, sql, params).await)
            }
        )*}

        impl<'a> Idempotent<'a, Postgres> {$(
            #[doc = concat!("Like [`PgPool::", stringify!($method), "`], also in what cancelling it does.")]
            #[track_caller]
            pub fn $method(
                self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                self.0.retry(Call::new(stringify!($method), true), async move |connection| attempt(connection, sql, params).await)
            }
        )*}
    };
}

statements! {
    /// Runs a statement, and returns its rows.
    query -> Vec<Row>;
    /// Runs a statement that returns exactly one row. With any other count it fails, though it
    /// has taken effect.
    query_one -> Row;
    /// Runs a statement that returns one row or none. With more it fails, though it has taken
    /// effect.
    query_opt -> Option<Row>;
    /// Runs a statement, and returns the number of rows that it changed.
    execute -> u64;
}

async fn attempt<T: Output>(
    connection: &mut Pooled<Postgres>,
    sql: &str,
    params: Params<'_>,
) -> Result<T, Failure<Error>> {
    let session = &connection.member().session;
    session.expect_single_statement();
    let mut result = run_cached(connection, session, sql, params).await;
    if let Some(held_rows) = session.held_rows()
        && (result.as_ref().err()).is_none_or(|error| is_wrong_row_count(error))
    {
        result = Box::pin(run_once(connection, held_rows)).await;
    }
    match result {
        Ok(output) => Ok(output),
        Err(error) => {
            let account = Box::pin(session.account(Work::Single)).await;
            Err(failure(account, "statement failed", Some(error)))
        }
    }
}

async fn run_cached<T: Output>(
    client: &Client,
    session: &Session,
    sql: &str,
    params: Params<'_>,
) -> DriverResult<T> {
    let mut may_be_stale = true;
    loop {
        let statement = match session.is_worth_caching(sql) {
            true => client.prepare_cached(sql).await?,
            false => Box::pin(client.prepare(sql)).await?,
        };
        match T::of(client, &statement, params).await {
            // A retyped column can stop a statement in the driver, before anything is sent.
            Err(error) if is_wrong_type(&error) && std::mem::take(&mut may_be_stale) => {
                client.statement_cache.remove(sql, &[]);
                client.clear_type_cache();
            }
            result => return result,
        }
    }
}

fn is_wrong_type(error: &tokio_postgres::Error) -> bool {
    error.source().is_some_and(|cause| cause.is::<WrongType>())
}

async fn run_once<T: Output>(client: &Client, sql: &str) -> DriverResult<T> {
    T::of(client, &client.prepare(sql).await?, &[]).await
}
