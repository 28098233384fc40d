//! What the caller has in hand, and the driver's methods on it.

use std::pin::pin;

use futures_util::TryStreamExt;
use mendpool::deadpool_postgres::{ClientWrapper, StatementCache, Transaction};
use mendpool::postgres::Tx;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::program::{Method, Style};
use crate::sql::{Bound, Sql};
use crate::transcript::describe;

pub enum Handle<'a, 't> {
    Connection(&'a mut ClientWrapper),
    Transaction(&'a mut Transaction<'t>),
    Tx(&'a Tx<'t>),
    /// A shared reference to any of those, through `Deref`.
    Driver(&'a Client, &'a StatementCache),
}

impl<'t> Handle<'_, 't> {
    pub fn driver(&self) -> (&Client, &StatementCache) {
        match self {
            Self::Connection(client) => (client, &client.statement_cache),
            Self::Transaction(transaction) => (transaction.client(), &transaction.statement_cache),
            Self::Tx(tx) => (tx.client(), &tx.statement_cache),
            Self::Driver(client, cache) => (client, cache),
        }
    }

    pub fn shared(&self) -> Handle<'_, 't> {
        match (self, self.driver()) {
            (Self::Tx(tx), _) => Handle::Tx(tx),
            (_, (client, cache)) => Handle::Driver(client, cache),
        }
    }

    /// One of the driver's own methods, through `Deref`.
    pub async fn call_driver(
        &self,
        method: Method,
        sql: &Sql,
        n: i64,
        style: Style,
    ) -> Result<Vec<String>, tokio_postgres::Error> {
        let ((client, cache), bound) = (self.driver(), sql.bound(n, style));
        let (Bound { text, .. }, params) = (&bound, &bound.params()[..]);
        let rows = match method {
            Method::Execute => return Ok(vec![client.execute(text, params).await?.to_string()]),
            Method::PrepareCached => {
                client
                    .query(&cache.prepare(client, text).await?, params)
                    .await?
            }
            Method::Query => client.query(text, params).await?,
            Method::QueryOne => vec![client.query_one(text, params).await?],
            Method::QueryOpt => Vec::from_iter(client.query_opt(text, params).await?),
            Method::QueryTyped => client.query_typed(text, &bound.typed_params()).await?,
            Method::Stream => {
                client
                    .query_raw(text, params.to_vec())
                    .await?
                    .try_collect()
                    .await?
            }
            Method::FirstRow => {
                let mut stream = pin!(client.query_raw(text, params.to_vec()).await?);
                Vec::from_iter(stream.try_next().await?)
            }
            Method::SimpleQuery => {
                let messages = client.simple_query(&sql.inlined(n, style)).await?;
                return Ok(messages.iter().filter_map(describe_simple).collect());
            }
            Method::CopyOut => {
                let text = format!("COPY ({}) TO STDOUT", sql.inlined(n, style));
                let lines = client.copy_out(&text).await?;
                return lines.map_ok(|line| format!("{line:?}")).try_collect().await;
            }
        };
        Ok(rows.into_iter().map(describe).collect())
    }
}

fn describe_simple(message: &SimpleQueryMessage) -> Option<String> {
    let SimpleQueryMessage::Row(row) = message else {
        return None;
    };
    let values: Vec<_> = (0..row.len()).map(|index| row.get(index)).collect();
    Some(format!("{values:?}"))
}
