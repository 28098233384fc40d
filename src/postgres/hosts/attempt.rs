//! Reaching one host.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};
use tokio_postgres::Config;
use tokio_postgres::error::SqlState;

use super::race::race;
use super::{Connected, Search, combine};
use crate::Error;
use crate::backend::{ConnectError, DialFailure};
use crate::postgres::connect::transport::{self, Address, Encryption, SocketControl, Stream};
use crate::postgres::connect::{Route, credentials};
use crate::postgres::connection::Session;

impl Search<'_> {
    pub(super) async fn try_host(
        &self,
        host: usize,
        login: &Config,
    ) -> Result<Connected, ConnectError> {
        let (settings, deadline) = (&self.dialer.options.settings, self.deadline_for_host());
        let reached = async {
            let mut login = login.clone();
            let note = credentials::look_up(settings, host, &mut login, deadline).await;
            let addresses = self.resolve(host, deadline).await?;
            let attempt = |address| self.try_address(host, address, &login, deadline);
            let outcome = race(&addresses, deadline, attempt).await;
            // This spares the host a survey's login, unless an address was left untried.
            if outcome.is_err() || addresses.len() == 1 {
                let timed_out = Instant::now() >= deadline;
                self.dialer.memory.lock().asked[host].note(self.link.era, timed_out);
            }
            // Report the error of an address that answered, not of one like ::1 where nothing listens.
            let answered = |error: &ConnectError| error.reason != DialFailure::Unreachable;
            outcome.map_err(|errors| credentials::explain(combine(errors, answered), note))
        };
        reached
            .await
            .map_err(|error| error.context(&settings.hosts[host]))
    }

    /// Logs in at each, since each may lead to another server. `visit` closes the connection.
    pub(super) async fn visit_every_address<F: Future>(
        &self,
        host: usize,
        except: Option<Address>,
        visit: impl Fn(Connected) -> F,
    ) -> Vec<F::Output> {
        let (settings, deadline) = (&self.dialer.options.settings, self.deadline_for_host());
        let mut addresses = self.resolve(host, deadline).await.unwrap_or_default();
        addresses.retain(|address| Some(address) != except.as_ref());
        if addresses.is_empty() {
            return Vec::new();
        }
        let Ok(mut login) = self.login().await else {
            return Vec::new();
        };
        credentials::look_up(settings, host, &mut login, deadline).await;
        let (login, visit) = (&login, &visit);
        let visits = addresses.iter().map(|address| async move {
            let own = self
                .try_address(host, address, login, deadline)
                .await
                .ok()?;
            Some(visit(own).await)
        });
        join_all(visits).await.into_iter().flatten().collect()
    }

    pub(super) fn deadline_for_host(&self) -> Instant {
        let limit = self.dialer.options.settings.connect_timeout;
        let own = limit.and_then(|limit| Instant::now().checked_add(limit));
        own.map_or(self.deadline, |own| own.min(self.deadline))
    }

    async fn resolve(&self, host: usize, deadline: Instant) -> Result<Vec<Address>, ConnectError> {
        let settings = &self.dialer.options.settings;
        let mut addresses = timeout_at(deadline, transport::resolve(&settings.hosts[host]))
            .await
            .map_err(|_| {
                ConnectError::new(DialFailure::Unreachable, "looking up the name timed out")
            })??;
        if settings.shuffle_hosts {
            fastrand::shuffle(&mut addresses);
        }
        Ok(addresses)
    }

    async fn try_address(
        &self,
        host: usize,
        address: &Address,
        login: &Config,
        deadline: Instant,
    ) -> Result<Connected, ConnectError> {
        let control = Arc::<SocketControl>::default();
        let outcome = timeout_at(deadline, self.try_plans(host, address, login, &control)).await;
        if outcome.is_ok() || control.heard() {
            self.dialer.memory.lock().answers[host] += 1;
        }
        outcome.unwrap_or_else(|_| Err(ConnectError::timed_out("timed out")))
    }

    /// Falls back from one kind of encryption to the other where the `sslmode` says so.
    async fn try_plans(
        &self,
        host: usize,
        address: &Address,
        login: &Config,
        control: &Arc<SocketControl>,
    ) -> Result<Connected, ConnectError> {
        let mut errors = Vec::new();
        let mut last_tried = None;
        for &encryption in self.dialer.options.transport.plans(address) {
            if last_tried == Some(encryption) {
                break;
            }
            let mut route = Route {
                host,
                address: address.clone(),
                encryption,
            };
            let (error, may_fall_back) = match self
                .dialer
                .options
                .open_stream(&route, control.clone())
                .await
            {
                Ok(stream) => {
                    // A CancelRequest reuses this route, and must be encrypted if the session is.
                    route.encryption = if stream.is_encrypted() {
                        Encryption::Required
                    } else {
                        Encryption::Off
                    };
                    last_tried = Some(route.encryption);
                    let was_encrypted = stream.is_encrypted();
                    let session = Session::new(
                        self.dialer.options.clone(),
                        self.dialer.refused[host].clone(),
                        self.dialer.validations.clone(),
                        self.link.sibling(),
                        route,
                        control.clone(),
                    );
                    match self.try_login(session.clone(), stream, login).await {
                        Ok(connected) => return Ok(connected),
                        Err(error) => {
                            // The refusal may be of the password, which must not go out again in the clear.
                            let would_expose = was_encrypted && session.sent_password();
                            let by_rule = is_refused_by_rule(&error);
                            (error, by_rule && !would_expose)
                        }
                    }
                }
                Err(error) => {
                    let tls_failed = error.reason == DialFailure::LoginRefused;
                    // After a mistake in the app's TLS set-up, do not fall back to plain text.
                    let misconfigured = error.source.is::<Error>();
                    (error, tls_failed && !misconfigured)
                }
            };
            errors.push(error);
            if !may_fall_back {
                break;
            }
        }
        Err(combine(errors, |error| {
            error.reason != DialFailure::LoginRefused
        }))
    }

    async fn try_login(
        &self,
        session: Arc<Session>,
        stream: Stream,
        login: &Config,
    ) -> Result<Connected, ConnectError> {
        let client = session.log_in(stream, login.clone()).await?;
        self.dialer.identify(&session, &client).await?;
        match (self.why_unfit)(session.server()) {
            Some(why) => Err(ConnectError::new(DialFailure::WrongRole, why)),
            None => Ok(Connected { client, session }),
        }
    }
}

/// `pg_hba.conf` may have another rule for the other kind of encryption.
fn is_refused_by_rule(error: &ConnectError) -> bool {
    let code = error
        .source
        .downcast_ref()
        .and_then(tokio_postgres::Error::code);
    code == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
}
