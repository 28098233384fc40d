//! What a span says of a PostgreSQL server.

use tokio_postgres::error::SqlState;
use tracing::Span;

use crate::error::Error;
use crate::pool::Database;
use crate::postgres::backend::Postgres;
use crate::postgres::connect::settings::{Host, Settings};
use crate::postgres::connection::Session;
use crate::postgres::protocol::sanitize;

/// For a call that got no connection. It names the first host.
impl Database for Postgres {
    fn annotate(&self, span: &Span) {
        annotate(span, &self.options().settings, 0);
    }

    fn status_code<'e>(&self, error: &'e Error) -> Option<&'e str> {
        error.code().map(SqlState::code)
    }

    fn sanitize(&self, sql: &str, limit: usize) -> String {
        sanitize(sql, limit)
    }
}

impl Database for Session {
    fn annotate(&self, span: &Span) {
        annotate(span, self.settings(), self.host());
    }

    fn status_code<'e>(&self, error: &'e Error) -> Option<&'e str> {
        error.code().map(SqlState::code)
    }

    fn sanitize(&self, sql: &str, limit: usize) -> String {
        sanitize(sql, limit)
    }
}

fn annotate(span: &Span, settings: &Settings, host: usize) {
    let login = &settings.login;
    span.record("db.system.name", "postgresql");
    span.record("db.namespace", login.get_dbname().or(login.get_user()));
    match &settings.hosts[host] {
        Host::Tcp { name, port, .. } => span
            .record("server.address", name)
            .record("server.port", i64::from(*port)),
        #[cfg(unix)]
        Host::Unix(path) => span.record("server.address", path.to_str()),
    };
}
