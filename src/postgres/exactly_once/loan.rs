//! Making a loan exactly-once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::register::{CANNOT_REGISTER, register};
use super::settle::settle;
use crate::config::MAX_DURATION;
use crate::error::{Error, ErrorKind};
use crate::pool::{Failure, Pool};
use crate::postgres::backend::PgBackend;
use crate::postgres::call::Context;
use crate::postgres::connection::{Session, Settler};
use crate::postgres::protocol::Work;
use crate::postgres::queries::commit_table::{Manner, Writer};

struct ExactlyOnce<B: PgBackend> {
    pool: Pool<B>,
    limit: Duration,
    synchronous_commit: Option<String>,
}

/// Call it before the terms are set. A missing table or grant shows here, before any work.
pub(crate) async fn begin<B: PgBackend, E>(
    context: &Context<'_, B>,
    session: &Session,
) -> Result<(), Failure<E>> {
    let (pool, settings) = (context.pool, &context.terms.settings);
    let limit = (context.limits.timeout).unwrap_or(pool.config().acquire_timeout);
    let settler = Arc::new(ExactlyOnce {
        pool: pool.clone(),
        limit: limit.min(MAX_DURATION),
        synchronous_commit: settings.get("synchronous_commit").map(str::to_owned),
    });
    if !context.terms.read_only
        && session.needs_writer()
        && let Err(error) = settler.register(session, None).await
    {
        let report = Box::pin(session.report_now(Work::Harmless)).await;
        return Err(Failure::reported(report, error));
    }
    session.make_exactly_once(settler);
    Ok(())
}

impl<B: PgBackend> ExactlyOnce<B> {
    fn manner(&self, cluster: Option<i64>) -> Manner<'_> {
        Manner {
            synchronous_commit: self.synchronous_commit.as_deref(),
            asks_cluster: cluster.is_some(),
        }
    }
}

impl<B: PgBackend> Settler for ExactlyOnce<B> {
    fn register<'a>(
        &'a self,
        session: &'a Session,
        spent: Option<&'a Writer>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let table = &self.pool.backend().postgres().commit_table;
            let manner = self.manner(session.server().cluster);
            // In mid-loan this is part of the borrower's work, which a scope's timeout does not limit.
            let limit = self.limit.max(self.pool.config().acquire_timeout);
            let registered = timeout(limit, register(table, session, spent, &manner)).await;
            registered.unwrap_or_else(|_| {
                let message = format!("{CANNOT_REGISTER}: there was no answer in time");
                Err(Error::new(ErrorKind::Statement, message))
            })
        })
    }

    fn settle(&self, writer: Writer) -> BoxFuture<'_, Result<bool, Error>> {
        let sql = writer.fence_sql(&self.manner(writer.cluster));
        Box::pin(async move { settle(&self.pool, &writer, &sql, self.limit).await })
    }
}
