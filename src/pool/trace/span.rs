//! A call's span, with the fields of OpenTelemetry's conventions for database clients.
//!
//! No field holds an error's message, since the server may quote a parameter there.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tracing::field::Empty;
use tracing::level_filters::LevelFilter;
use tracing::{Span, info_span};

use crate::config::PoolConfig;
use crate::error::Error;
use crate::shield::shield;

const DEFAULT_SQL_BYTES: usize = 2048;

/// What a backend adds to a span.
pub(crate) trait Database: Send + Sync {
    /// Records `db.system.name`, `db.namespace`, `server.address` and `server.port`.
    fn annotate(&self, span: &Span);

    fn status_code<'e>(&self, error: &'e Error) -> Option<&'e str>;

    /// At most `limit` bytes of `sql`, without its literals.
    fn sanitize(&self, sql: &str, limit: usize) -> String;
}

/// Some SQL, with whoever can read it.
pub(crate) type Statement<'a> = (&'a dyn Database, &'a str);

#[derive(Debug, Default)]
pub(crate) enum Conclusion {
    #[default]
    Cancelled,
    Succeeded,
    Failed(Error),
}

/// Every use of the subscriber is shielded, or its panic could keep a result from the caller.
#[derive(Debug)]
pub(crate) struct CallSpan(Span);

impl CallSpan {
    /// A child of the current span, if a subscriber wants it.
    pub(crate) fn new(
        config: &PoolConfig,
        method: &str,
        sql: Option<Statement<'_>>,
    ) -> Option<Self> {
        // With no subscriber, `tracing` would write each span to the `log` crate.
        if LevelFilter::current() < LevelFilter::INFO {
            return None;
        }
        let span = shield(|| {
            info_span!(
                target: "mendpool::call",
                "mendpool",
                otel.name = method,
                otel.kind = "client",
                db.client.connection.pool.name = config.name,
                db.query.text = sql.and_then(|sql| traced_sql(config, sql)),
                db.system.name = Empty,
                db.namespace = Empty,
                server.address = Empty,
                server.port = Empty,
                db.response.status_code = Empty,
                "error.type" = Empty,
                otel.status_code = Empty,
                mendpool.outcome = Empty,
                mendpool.attempts = Empty,
                mendpool.wait_seconds = Empty,
            )
        })?;
        (!span.is_disabled()).then(|| Self(span))
    }

    pub(super) fn poll_inside<F: Future>(
        &self,
        future: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<F::Output> {
        let entered = shield(|| self.0.enter());
        let polled = future.poll(cx);
        shield(|| drop(entered));
        polled
    }

    pub(super) fn record_effort(&self, attempts: u32, waited: Duration) {
        shield(|| {
            self.0.record("mendpool.attempts", i64::from(attempts));
            self.0.record("mendpool.wait_seconds", waited.as_secs_f64());
        });
    }

    /// Call it once: an exporter may keep every value that a field is given.
    pub(crate) fn record_end(&self, database: Option<&dyn Database>, conclusion: &Conclusion) {
        let span = &self.0;
        shield(|| {
            database.inspect(|database| database.annotate(span));
            span.record("mendpool.outcome", conclusion.label());
            if let Conclusion::Failed(error) = conclusion {
                let code = database.and_then(|database| database.status_code(error));
                let kind = format!("{:?}", error.kind());
                span.record("db.response.status_code", code);
                span.record("error.type", code.unwrap_or(&kind));
                span.record("otel.status_code", "error");
            }
        });
    }
}

impl Drop for CallSpan {
    fn drop(&mut self) {
        shield(|| self.0 = Span::none());
    }
}

impl Conclusion {
    fn label(&self) -> &'static str {
        match self {
            Self::Cancelled => "cancelled",
            Self::Succeeded => "ok",
            Self::Failed(error) => error.outcome().label(),
        }
    }
}

/// What may be shown of `sql`.
pub(super) fn traced_sql(config: &PoolConfig, (database, sql): Statement<'_>) -> Option<String> {
    let limit = config.max_traced_sql.unwrap_or(DEFAULT_SQL_BYTES);
    Some(database.sanitize(sql, limit)).filter(|shown| !shown.is_empty())
}
