//! One trait for a pool, a scope and a transaction.

use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use super::terms::Scope;
use crate::error::Error;
use crate::pool::Limits;
use crate::postgres::backend::PgPool;
use crate::postgres::call::{Context, Tx};

use sealed::SendWork;

mod sealed {
    pub trait Sealed {}

    /// An async closure whose future is `Send`, which `AsyncFnOnce` has no way to say.
    pub trait SendWork<A, R>: FnOnce(A) -> Self::Future {
        type Future: Future<Output = R> + Send;
    }

    impl<A, R, F: FnOnce(A) -> W, W: Future<Output = R> + Send> SendWork<A, R> for F {
        type Future = W;
    }
}

/// Declares the statement methods, or with `forward` hands them to the type's own.
macro_rules! statements {
    ($($forward:ident)?) => {
        statements!(query -> Vec<Row>, $($forward)?);
        statements!(query_one -> Row, $($forward)?);
        statements!(query_opt -> Option<Row>, $($forward)?);
        statements!(execute -> u64, $($forward)?);
    };
    ($method:ident -> $output:ty,) => {
        #[doc = concat!("[`Scope::", stringify!($method), "`] or [`Tx::", stringify!($method), "`], also in what cancelling it does.")]
        #[track_caller]
        fn $method<'a>(
            &'a self,
            sql: &'a str,
            params: &'a [&'a (dyn ToSql + Sync)],
        ) -> impl Future<Output = Result<$output, Error>> + Send + 'a;
    };
    ($method:ident -> $output:ty, forward) => {
        fn $method<'a>(
            &'a self,
            sql: &'a str,
            params: &'a [&'a (dyn ToSql + Sync)],
        ) -> impl Future<Output = Result<$output, Error>> + Send + 'a {
            Self::$method(self, sql, params)
        }
    };
}

/// A [`PgPool`], a [`Scope`] or a [`Tx`], for a function that works with any of them. A pool acts
/// as a scope with no options. Its futures are `Send`. The trait is sealed.
///
/// ```
/// use mendpool::{Error, postgres::Executor};
///
/// async fn add(db: &impl Executor, name: &str) -> Result<u64, Error> {
///     db.atomic(async |tx| {
///         tx.execute("INSERT INTO names VALUES ($1)", &[&name]).await?;
///         tx.execute("UPDATE totals SET names = names + 1", &[]).await
///     })
///     .await
/// }
/// ```
pub trait Executor: sealed::Sealed + Send + Sync {
    statements!();

    /// [`Scope::batch_execute`] or [`Tx::batch_execute`], also in what cancelling it does.
    #[track_caller]
    fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a;

    /// All of `work`, or none of it: [`Scope::transaction`], or inside one [`Tx::savepoint`], also
    /// in its errors and what cancelling it does.
    #[track_caller]
    fn atomic<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + Send
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone + Send,
        F: for<'t, 'c> SendWork<&'t Tx<'c>, Result<T, E>>,
        T: Send,
        E: From<Error> + Send;
}

impl sealed::Sealed for PgPool {}

impl Executor for PgPool {
    statements!(forward);

    fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        Context::new(self, Limits::default()).statement("batch_execute", sql, &[])
    }

    fn atomic<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + Send
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone + Send,
        F: for<'t, 'c> SendWork<&'t Tx<'c>, Result<T, E>>,
        T: Send,
        E: From<Error> + Send,
    {
        self.transaction(async move |tx: &Tx<'_>| call(work, tx).await)
    }
}

impl sealed::Sealed for Scope {}

impl Executor for Scope {
    statements!(forward);

    fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        self.batch_execute(sql)
    }

    fn atomic<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + Send
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone + Send,
        F: for<'t, 'c> SendWork<&'t Tx<'c>, Result<T, E>>,
        T: Send,
        E: From<Error> + Send,
    {
        self.transaction(async move |tx: &Tx<'_>| call(work, tx).await)
    }
}

impl sealed::Sealed for Tx<'_> {}

impl Executor for Tx<'_> {
    statements!(forward);

    fn batch_execute<'a>(
        &'a self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Error>> + Send + 'a {
        self.batch_execute(sql)
    }

    fn atomic<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + Send
    where
        F: AsyncFnOnce(&Tx<'_>) -> Result<T, E> + Clone + Send,
        F: for<'t, 'c> SendWork<&'t Tx<'c>, Result<T, E>>,
        T: Send,
        E: From<Error> + Send,
    {
        self.savepoint(async move |tx: &Tx<'_>| call(work, tx).await)
    }
}

fn call<A, R, F: SendWork<A, R>>(work: F, tx: A) -> F::Future {
    work(tx)
}
