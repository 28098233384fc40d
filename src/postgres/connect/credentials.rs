//! A user name and password that may change while the pool runs.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_postgres::Config;

use crate::backend::{ConnectError, DialFailure};
use crate::error::BoxError;
use crate::postgres::connect::settings::{Finding, Settings};

pub(crate) type Provider =
    dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

/// What a provider gives for one login. See [`Postgres::credentials`](crate::Postgres::credentials).
#[derive(Clone)]
#[must_use]
pub struct Credentials {
    user: Option<String>,
    password: String,
}

impl Credentials {
    /// A password or token for the connection string's user.
    pub fn password(password: impl Into<String>) -> Self {
        Self {
            user: None,
            password: password.into(),
        }
    }

    /// Logs in as another user than the connection string's.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

/// Puts what the provider gives into `login`.
pub(crate) async fn provide(
    provider: &Provider,
    login: &mut Config,
    deadline: Instant,
) -> Result<(), ConnectError> {
    let asked = AssertUnwindSafe(async { provider().await }).catch_unwind();
    let answer = match timeout_at(deadline, asked).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(_)) => Err("it panicked".into()),
        Err(_) => Err("it timed out".into()),
    };
    let credentials = answer.map_err(|error| {
        ConnectError::new(DialFailure::Credentials, error)
            .context("the credentials provider failed")
    })?;
    login.password(credentials.password);
    if let Some(user) = credentials.user {
        login.user(user);
    }
    Ok(())
}

/// Gives `login` the password file's password for `host`, unless it has one. The file is read each
/// time, so that it can be rotated. Returns a note for [`explain`].
pub(crate) async fn look_up(
    settings: &Arc<Settings>,
    host: usize,
    login: &mut Config,
    deadline: Instant,
) -> Option<String> {
    if login.get_password().is_some() {
        return None;
    }
    let settings = settings.clone();
    let reading = tokio::task::spawn_blocking(move || match &settings.password_file {
        Some(file) => file.look_up(host, &settings.login),
        None => Finding::default(),
    });
    // The server may need no password, so a slow disk must leave time for the login.
    let Ok(Ok(finding)) = timeout((deadline - Instant::now()) / 2, reading).await else {
        return Some("the password file could not be read in time".to_owned());
    };
    if let Some(password) = finding.password {
        login.password(password);
    }
    finding.note
}

/// Adds the note to a refusal that may be about the password.
pub(crate) fn explain(mut error: ConnectError, note: Option<String>) -> ConnectError {
    // A missing password is the driver's error, which has no code. Poolers use the last two.
    let of_password = |error: &tokio_postgres::Error| {
        (error.code()).is_none_or(|code| matches!(code.code(), "28P01" | "08P01" | "XX000"))
    };
    if let Some(note) = note
        && error.reason == DialFailure::LoginRefused
        && error.source.downcast_ref().is_some_and(of_password)
    {
        error.message = format!("{} ({note})", error.message);
    }
    error
}
