//! Every pool behind one interface, each on its fastest path.

mod cached_bb8;
mod kind;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use sqlx::Executor;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

pub use kind::{ACQUIRE_TIMEOUT, Kind};

/// The cheapest statement that [`Lease::value`] takes.
pub const ECHO: &str = "SELECT $1::int8";

pub enum Peer {
    Mendpool(mendpool::PgPool),
    Deadpool(deadpool_postgres::Pool),
    Bb8(bb8::Pool<cached_bb8::Manager>),
    Sqlx(sqlx::PgPool),
}

/// A borrowed connection.
pub enum Lease<'a> {
    Mendpool(mendpool::PgConnection),
    Deadpool(deadpool_postgres::Object),
    Bb8(bb8::PooledConnection<'a, cached_bb8::Manager>),
    Sqlx(sqlx::pool::PoolConnection<sqlx::Postgres>),
}

impl Peer {
    pub async fn get(&self) -> Result<Lease<'_>> {
        Ok(match self {
            Self::Mendpool(pool) => Lease::Mendpool(pool.get().await?),
            Self::Deadpool(pool) => Lease::Deadpool(pool.get().await?),
            Self::Bb8(pool) => Lease::Bb8(pool.get().await?),
            Self::Sqlx(pool) => Lease::Sqlx(pool.acquire().await?),
        })
    }

    /// Get, [`Lease::value`], return.
    pub async fn value(&self, sql: &'static str, n: i64) -> Result<i64> {
        self.get().await?.value(sql, n).await
    }

    /// The same from the statement's text, the shortest way that the pool offers.
    pub async fn value_from_text(&self, sql: &'static str, n: i64) -> Result<i64> {
        let rows = match self {
            Self::Mendpool(pool) => pool.query(sql, &[&n]).await?,
            _ => self.get().await?.client()?.query(sql, &[&n]).await?,
        };
        Ok(rows[0].try_get(0)?)
    }

    /// The same in the fastest way that is safe behind any pooler. The driver needs the types for that.
    pub async fn value_behind_pooler(&self, sql: &'static str, n: i64) -> Result<i64> {
        if let Self::Mendpool(_) = self {
            return self.value_from_text(sql, n).await;
        }
        let lease = self.get().await?;
        let rows = lease
            .client()?
            .query_typed(sql, &[(&n, Type::INT8)])
            .await?;
        Ok(rows[0].try_get(0)?)
    }

    /// Opens `count` connections, and has each prepare and run `sql`.
    pub async fn warm(&self, count: usize, sql: &'static str) -> Result<()> {
        let mut leases = try_join_all((0..count).map(|_| self.get())).await?;
        try_join_all(leases.iter_mut().map(|lease| lease.value(sql, 0))).await?;
        Ok(())
    }
}

impl Lease<'_> {
    /// Runs a statement from one `int8` to one `int8`. It is prepared once per connection.
    pub async fn value(&mut self, sql: &'static str, n: i64) -> Result<i64> {
        let statement = match self {
            Self::Mendpool(client) => client.prepare_cached(sql).await?,
            Self::Deadpool(client) => client.prepare_cached(sql).await?,
            Self::Bb8(connection) => connection.prepare_cached(sql).await?,
            Self::Sqlx(connection) => {
                let query = sqlx::query_scalar(sql).bind(n);
                return Ok(query.fetch_one(&mut **connection).await?);
            }
        };
        let row = self.client()?.query_one(&statement, &[&n]).await?;
        Ok(row.try_get(0)?)
    }

    /// Runs statements as plain text.
    pub async fn batch(&mut self, sql: &'static str) -> Result<()> {
        match self {
            Self::Sqlx(connection) => _ = connection.execute(sql).await?,
            _ => self.client()?.batch_execute(sql).await?,
        }
        Ok(())
    }

    pub fn client(&self) -> Result<&Client> {
        Ok(match self {
            Self::Mendpool(client) => client,
            Self::Deadpool(client) => client,
            Self::Bb8(connection) => &connection.client,
            Self::Sqlx(_) => bail!("sqlx has a driver of its own"),
        })
    }
}
