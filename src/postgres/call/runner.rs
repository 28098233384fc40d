//! Running SQL text through a connection's cache of statements.

use std::borrow::Cow;
use std::error::Error as _;
use std::pin::{Pin, pin};

use deadpool_postgres::StatementCache;
use futures_util::FutureExt;
use tokio_postgres::types::{ToSql, WrongType};
use tokio_postgres::{Client, Row, Statement};

use crate::error::Error;
use crate::postgres::backend::PgConnection;
use crate::postgres::connection::Session;
use crate::postgres::error::{is_wrong_row_count, no_rows, statement_error};
use crate::postgres::protocol::Terms;

pub(crate) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];
/// `None` if a row is missing.
type DriverResult<T> = Result<Option<T>, tokio_postgres::Error>;

/// The result of one of the driver's methods, which stands for that method.
pub(crate) trait Output: Sized {
    const IS_BATCH: bool;

    async fn run(
        runner: Runner<'_>,
        sql: &str,
        params: Params<'_>,
        once_sent: impl FnMut(),
    ) -> DriverResult<Self>;
}

impl Output for () {
    const IS_BATCH: bool = true;

    async fn run(
        runner: Runner<'_>,
        sql: &str,
        _: Params<'_>,
        mut once_sent: impl FnMut(),
    ) -> DriverResult<()> {
        let batch = runner.client.batch_execute(sql).map(|done| done.map(Some));
        send(pin!(batch), &mut once_sent).await
    }
}

/// The result of a method that takes a prepared statement.
pub(crate) trait Prepared: Sized {
    async fn of(client: &Client, statement: &Statement, params: Params<'_>) -> DriverResult<Self>;
}

macro_rules! prepared {
    ($($output:ty = $method:ident, $then:expr;)*) => {$(
        impl Prepared for $output {
            async fn of(client: &Client, statement: &Statement, params: Params<'_>) -> DriverResult<Self> {
                client.$method(statement, params).await.map($then)
            }
        }
    )*};
}

prepared! {
    Vec<Row> = query, Some;
    // The driver's `query_one` does not tell no row from too many.
    Row = query_opt, std::convert::identity;
    Option<Row> = query_opt, Some;
    u64 = execute, Some;
}

impl<T: Prepared> Output for T {
    const IS_BATCH: bool = false;

    async fn run(
        runner: Runner<'_>,
        sql: &str,
        params: Params<'_>,
        mut once_sent: impl FnMut(),
    ) -> DriverResult<T> {
        let (client, sql) = (runner.client, runner.cache_key(sql));
        let cache = (runner.cache).filter(|_| runner.session.is_worth_caching(&sql));
        let mut may_be_stale = true;
        if runner.session.take_stale_types() {
            client.clear_type_cache();
        }
        loop {
            let statement = match cache {
                Some(cache) => cache.prepare(client, &sql).await?,
                None => Box::pin(client.prepare(&sql)).await?,
            };
            match send(pin!(T::of(client, &statement, params)), &mut once_sent).await {
                // A retyped column can stop a statement in the driver, before anything is sent.
                Err(error) if is_wrong_type(&error) && std::mem::take(&mut may_be_stale) => {
                    cache.and_then(|cache| cache.remove(&sql, &[]));
                    client.clear_type_cache();
                    runner.session.revise(&sql);
                }
                result => return result,
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Runner<'a> {
    pub client: &'a Client,
    pub cache: Option<&'a StatementCache>,
    pub session: &'a Session,
    /// That of the call's settings.
    pub namespace: Option<u64>,
}

impl<'a> Runner<'a> {
    pub fn new(connection: &'a PgConnection, terms: &Terms) -> Self {
        Self {
            client: connection,
            cache: Some(&connection.statement_cache),
            session: &connection.pg().session,
            namespace: terms.settings.namespace(),
        }
    }

    /// `once_sent` may queue requests behind it. It is not called if the driver has sent nothing.
    /// An error's outcome is yet to be found out.
    pub async fn run<T: Output>(
        self,
        sql: &str,
        params: Params<'_>,
        once_sent: impl FnMut(),
    ) -> Result<T, Error> {
        let mut result = T::run(self, sql, params, once_sent).await;
        if let Some(held_rows) = self.session.held_rows()
            && (result.as_ref().err()).is_none_or(|error| is_wrong_row_count(error))
        {
            let uncached = Self {
                cache: None,
                namespace: None,
                ..self
            };
            result = Box::pin(T::run(uncached, held_rows, &[], || ())).await;
        }
        match result.map_err(statement_error)? {
            Some(output) => Ok(output),
            None => Err(Box::pin(no_rows()).await),
        }
    }

    /// The same text can have other types under another `search_path` or role. With one statement
    /// for both, each change from one to the other would find it stale.
    pub fn cache_key<'s>(&self, sql: &'s str) -> Cow<'s, str> {
        match self.namespace {
            Some(namespace) => format!("{sql}\n-- mendpool {namespace:016x}").into(),
            None => sql.into(),
        }
    }
}

/// The driver sends a request at its first poll, or fails then.
async fn send<T>(
    mut request: Pin<&mut impl Future<Output = DriverResult<T>>>,
    once_sent: &mut impl FnMut(),
) -> DriverResult<T> {
    let early = request.as_mut().now_or_never().transpose()?;
    once_sent();
    match early {
        Some(output) => Ok(output),
        None => request.await,
    }
}

fn is_wrong_type(error: &tokio_postgres::Error) -> bool {
    error.source().is_some_and(|cause| cause.is::<WrongType>())
}
