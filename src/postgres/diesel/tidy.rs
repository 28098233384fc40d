//! Sending the pool's own requests through Diesel.

use std::io::Write;

use deadpool_postgres::Client;
use diesel::pg::Pg;
use diesel::result::Error as DieselError;
use diesel::serialize::{self, IsNull, Output, ToSql};
use diesel::sql_types::{Nullable, SqlType, Text};
use diesel_async::{AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};
use futures_util::future::try_join_all;
use tokio_postgres::types::Type;

use super::DieselConnection;
use crate::postgres::connection::{Connection, Requests};
use crate::postgres::protocol::Query;

/// Diesel fixes a parameter's type at compile time. With this one the server infers it.
#[derive(SqlType)]
#[diesel(postgres_type(oid = 0, array_oid = 0))]
struct Inferred;

impl ToSql<Inferred, Pg> for Vec<u8> {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> serialize::Result {
        out.write_all(self)?;
        Ok(IsNull::No)
    }
}

impl Connection for DieselConnection {
    type Error = DieselError;

    async fn probe(&mut self) -> Result<(), DieselError> {
        self.batch_execute("").await
    }

    async fn run(&mut self, requests: Requests) -> Result<(), DieselError> {
        // Diesel prepares a query that has parameters, and a later one would overtake it meanwhile.
        let is_simple = |query: &Query| query.parameters.is_empty();
        for together in requests.chunk_by(|one, next| is_simple(one) && is_simple(next)) {
            try_join_all(together.iter().map(|query| send(&self.diesel, query))).await?;
        }
        Ok(())
    }

    fn clear_caches(&mut self) {
        self.refresh();
    }

    fn client(&self) -> Option<&Client> {
        None
    }
}

async fn send(mut diesel: &AsyncPgConnection, query: &Query) -> Result<(), DieselError> {
    if query.parameters.is_empty() {
        return diesel.batch_execute(&query.text).await;
    }
    let mut bound = diesel::sql_query(&query.text).into_boxed::<Pg>();
    for parameter in &query.parameters {
        let value = parameter.value.clone();
        bound = match parameter.declared_type {
            0 => bound.bind::<Nullable<Inferred>, _>(value),
            oid if oid == Type::TEXT.oid() => {
                let text = value.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                bound.bind::<Nullable<Text>, _>(text)
            }
            _ => {
                let cause = "Diesel cannot replay a parameter that is declared as other than text";
                return Err(DieselError::QueryBuilderError(cause.into()));
            }
        };
    }
    bound.execute(&mut diesel).await.map(drop)
}
