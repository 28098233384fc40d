//! What a pool lends, as far as tidying needs it.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use bytes::BytesMut;
use deadpool_postgres::Client;
use futures_util::future::try_join_all;
use tokio_postgres::types::{IsNull, Kind, ToSql, Type, to_sql_checked};

use crate::error::BoxError;
use crate::postgres::protocol::{Parameter, Query};

pub(crate) type Requests = Vec<Arc<Query>>;

pub(crate) trait Connection: Send {
    type Error: StdError + Send + Sync + 'static;

    fn probe(&mut self) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Runs them in order, in as few round trips as it can.
    fn run(&mut self, requests: Requests) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Those that the session cannot reach by itself.
    fn clear_caches(&mut self);

    /// `None` where another library keeps the driver's client to itself.
    fn client(&self) -> Option<&Client>;
}

impl Connection for Client {
    type Error = tokio_postgres::Error;

    async fn probe(&mut self) -> Result<(), Self::Error> {
        self.check_connection().await
    }

    async fn run(&mut self, requests: Requests) -> Result<(), Self::Error> {
        let replies = requests.iter().map(|query| send(self, query));
        try_join_all(replies).await.map(drop)
    }

    fn clear_caches(&mut self) {
        self.clear_type_cache();
    }

    fn client(&self) -> Option<&Client> {
        Some(self)
    }
}

async fn send(client: &Client, query: &Query) -> Result<(), tokio_postgres::Error> {
    if query.parameters.is_empty() {
        return client.batch_execute(&query.text).await;
    }
    let type_of = |oid| Type::new(String::new(), oid, Kind::Simple, String::new());
    let parameters: Vec<_> = (query.parameters.iter())
        .map(|parameter| (parameter as _, type_of(parameter.declared_type)))
        .collect();
    (client.execute_typed(&query.text, &parameters).await).map(drop)
}

impl ToSql for Parameter {
    fn to_sql(&self, type_: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        self.value.to_sql(type_, out)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// The driver logs it, and it may be a secret.
impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parameter").finish_non_exhaustive()
    }
}
