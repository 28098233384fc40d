//! Running SQL text through a connection's cache of statements.

use std::borrow::Cow;
use std::error::Error as _;
use std::pin::{Pin, pin};

use deadpool_postgres::StatementCache;
use futures_util::FutureExt;
use tokio_postgres::types::{ToSql, WrongType};
use tokio_postgres::{Client, Row, Statement};

use super::terms::Terms;
use crate::postgres::backend::PgConnection;
use crate::postgres::connection::Session;

pub(super) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];
pub(super) type DriverResult<T> = Result<T, tokio_postgres::Error>;

/// The result of one of the driver's methods, which stands for that method.
pub(super) trait Output: Sized {
    const IS_BATCH: bool;

    /// `once_sent` may queue requests behind it. It is not called if the driver has sent nothing.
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
        send(pin!(runner.client.batch_execute(sql)), &mut once_sent).await
    }
}

/// The result of a method that takes a prepared statement.
pub(super) trait Prepared: Sized {
    async fn of(client: &Client, statement: &Statement, params: Params<'_>) -> DriverResult<Self>;
}

macro_rules! prepared {
    ($($method:ident -> $output:ty),*) => {$(
        impl Prepared for $output {
            async fn of(client: &Client, statement: &Statement, params: Params<'_>) -> DriverResult<Self> {
                client.$method(statement, params).await
            }
        }
    )*};
}

prepared!(query -> Vec<Row>, query_one -> Row, query_opt -> Option<Row>, execute -> u64);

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
                }
                result => return result,
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Runner<'a> {
    pub client: &'a Client,
    pub cache: Option<&'a StatementCache>,
    pub session: &'a Session,
    /// That of the call's settings.
    pub namespace: Option<u64>,
}

impl<'a> Runner<'a> {
    pub fn new(connection: &'a PgConnection, terms: &Terms<'_>) -> Self {
        Self {
            client: connection,
            cache: Some(&connection.statement_cache),
            session: &connection.pg().session,
            namespace: terms.settings.namespace(),
        }
    }

    pub fn without_cache(self) -> Self {
        Self {
            cache: None,
            namespace: None,
            ..self
        }
    }

    /// Each namespace needs statements of its own. The difference is in the text, because a pooler's
    /// cache goes by that too.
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
