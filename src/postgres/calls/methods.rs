//! The four statement methods, on each type that has them.

use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use super::scope::Scope;
use super::terms::Terms;
use super::tx::Tx;
use crate::error::Error;
use crate::pool::Idempotent;
use crate::postgres::backend::{PgPool, Postgres};

macro_rules! statements {
    ($($(#[$doc:meta])* $method:ident -> $output:ty;)*) => {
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
                Terms::of(self).statement(stringify!($method), sql, params)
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
                Terms::of_idempotent(self).statement(stringify!($method), sql, params)
            }
        )*}

        impl Scope {$(
            #[doc = concat!("Like [`PgPool::", stringify!($method), "`], also in what cancelling it does, on this scope's terms.")]
            #[track_caller]
            pub fn $method<'a>(
                &'a self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                self.statement(stringify!($method), sql, params)
            }
        )*}

        impl Tx<'_> {$(
            $(#[$doc])*
            ///
            /// The statement is cached. If the future is dropped, a statement that has been sent
            /// runs on, as a part of the transaction.
            ///
            /// # Errors
            /// [`Statement`](crate::ErrorKind::Statement), with the driver's error as its source.
            pub fn $method<'a>(
                &'a self,
                sql: &'a str,
                params: &'a [&'a (dyn ToSql + Sync)],
            ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
                self.traced(stringify!($method), sql, params)
            }
        )*}
    };
}

statements! {
    /// Runs a statement, and returns its rows.
    query -> Vec<Row>;
    /// Runs a statement that returns exactly one row. With any other count it fails, though it
    /// has run.
    query_one -> Row;
    /// Runs a statement that returns one row or none. With more it fails, though it has run.
    query_opt -> Option<Row>;
    /// Runs a statement, and returns the number of rows that it changed.
    execute -> u64;
}

impl Scope {
    /// Runs statements that are separated by semicolons, as one transaction. They are not cached.
    ///
    /// If the future is dropped, the batch is cancelled, and may still take effect.
    ///
    /// # Errors
    /// As for [`execute`](Self::execute). A batch also fails if it leaves a transaction open, or
    /// ends one that the scope has opened.
    #[track_caller]
    pub fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        self.statement("batch_execute", sql, &[])
    }
}

impl Tx<'_> {
    /// Runs statements that are separated by semicolons, and not cached. Its errors, and what
    /// cancelling it does, are as for [`execute`](Self::execute).
    pub fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        self.traced("batch_execute", sql, &[])
    }
}
