//! Opening a connection: choosing among hosts, logging in, and checking the server's role.

mod attempt;
mod identify;
mod look;
mod memory;
mod race;
mod replicas;
mod role;
mod survey;
mod timelines;

use std::sync::Arc;

use deadpool_postgres::Client;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_postgres::Config;

use crate::backend::{ConnectError, DialFailure};
use crate::pool::{Link, Needs, Writes};
use crate::postgres::connect::settings::Target;
use crate::postgres::connect::{Options, credentials};
use crate::postgres::connection::{Identity, Lineage, Refused, Session};
use crate::postgres::protocol::Validations;
use look::Looks;
use memory::Memory;
use race::race;
use survey::Asked;

pub(crate) struct Dialer {
    options: Arc<Options>,
    /// For each host.
    refused: Vec<Arc<Refused>>,
    pub validations: Arc<Validations>,
    /// Never held across an await, or while logging.
    memory: Mutex<Memory>,
    looks: Looks,
}

pub(crate) struct Connected {
    pub client: Client,
    pub session: Arc<Session>,
}

/// A search for a server that is fit.
pub(crate) struct Search<'a> {
    pub dialer: &'a Dialer,
    pub link: &'a Link,
    pub deadline: Instant,
    pub why_unfit: &'a (dyn Fn(&Identity) -> Option<&'static str> + Sync),
}

impl Connected {
    /// Waits a moment for the socket to close, so that the server does not count the next one too.
    pub async fn close(self) {
        drop(self.client);
        let _ = timeout(self.session.config().overdue_after(), self.session.ended()).await;
    }
}

impl Search<'_> {
    pub async fn among(&self, hosts: &[usize]) -> Result<Connected, ConnectError> {
        match self.once(hosts).await {
            // The secret may have been rotated between being fetched and being used.
            Err(error)
                if error.reason == DialFailure::LoginRefused
                    && self.dialer.options.credentials.is_some() =>
            {
                self.once(hosts).await
            }
            outcome => outcome,
        }
    }

    async fn once(&self, hosts: &[usize]) -> Result<Connected, ConnectError> {
        let login = self.login().await?;
        let outcome = race(hosts, self.deadline, |&host| self.try_host(host, &login)).await;
        // The login counts as refused only if every host says so.
        outcome.map_err(|errors| combine(errors, |error| error.reason != DialFailure::LoginRefused))
    }

    async fn login(&self) -> Result<Config, ConnectError> {
        let options = &self.dialer.options;
        let mut login = options.settings.login.clone();
        if let Some(provider) = &options.credentials {
            credentials::provide(&**provider, &mut login, self.deadline).await?;
        }
        Ok(login)
    }
}

impl Dialer {
    pub fn new(options: Arc<Options>) -> Self {
        let hosts = options.settings.hosts.len();
        let memory = Memory {
            answers: vec![0; hosts],
            asked: vec![Asked::default(); hosts],
            ..Memory::default()
        };
        Self {
            options,
            refused: (0..hosts).map(|_| Arc::default()).collect(),
            validations: Arc::default(),
            memory: Mutex::new(memory),
            looks: Looks::default(),
        }
    }

    /// Logs in to a server that is fit for borrowers.
    pub async fn find_server(
        self: &Arc<Self>,
        link: &Link,
        deadline: Instant,
    ) -> Result<Connected, ConnectError> {
        let found = loop {
            let found = self.find_by_target(link, deadline).await?;
            self.survey_after_login(&found.session).await;
            if !self.is_superseded(found.session.server()) {
                break found;
            }
            found.close().await;
        };
        if let Some(writes) = self.writes_on(found.session.server()) {
            link.note(writes);
        }
        Ok(found)
    }

    /// What it says about writes that the pool has taken this server.
    fn writes_on(&self, server: &Identity) -> Option<Writes> {
        match self.options.settings.target {
            Some(target) if target.is_for_reads() => Some(Writes::NotExpected),
            _ if !server.read_only => Some(Writes::Possible),
            _ => (self.memory.lock().role.is_degraded()).then_some(Writes::Impossible),
        }
    }

    async fn find_by_target(
        &self,
        link: &Link,
        deadline: Instant,
    ) -> Result<Connected, ConnectError> {
        let (config, target) = (&*link.config, self.target(link.needs));
        let any_role = |server: &Identity| self.why_timeline_is_unfit(server);
        let search = Search {
            dialer: self,
            link,
            deadline,
            why_unfit: &|server| match target {
                Some(Target::PreferStandby) => any_role(server),
                Some(target) => target.why_unfit(server).or_else(|| any_role(server)),
                None => any_role(server).or_else(|| self.why_role_is_unfit(server, config)),
            },
        };
        let is_pools = link.needs == Needs::Nothing;
        let avoids_any = is_pools && self.memory.lock().replicas.avoids_any();
        if target == Some(Target::PreferStandby) || avoids_any {
            let first_choice = Search {
                // A silent server must leave time for the second choice.
                deadline: deadline - (deadline - Instant::now()) / 2,
                why_unfit: &|server| {
                    (target.and_then(|target| target.why_unfit(server)))
                        .or_else(|| any_role(server))
                        .or((is_pools && self.is_passed_over(server))
                            .then_some("it is passed over"))
                },
                ..search
            };
            if let Ok(preferred) = self.choose(&first_choice).await {
                return Ok(preferred);
            }
            self.memory.lock().replicas.forget();
        }
        self.choose(&search).await
    }

    /// Looks for a writable server. If there is one, the pool is a writer's from now on.
    pub async fn find_writable(&self, link: &Link) -> bool {
        let search = Search {
            dialer: self,
            link,
            deadline: Instant::now() + link.config.connect_timeout,
            why_unfit: &|server| {
                Target::ReadWrite
                    .why_unfit(server)
                    .or_else(|| self.why_timeline_is_unfit(server))
            },
        };
        let Ok(found) = search.among(&self.hosts_in_order()).await else {
            return false;
        };
        self.memory.lock().last_good_host = found.session.host();
        self.memory.lock().role.found_writable();
        found.close().await;
        true
    }

    /// Looks for a primary that was promoted after `lineage`. Its login notes its timeline.
    pub async fn look_for_successor(&self, lineage: Lineage, link: &Link) {
        let search = Search {
            dialer: self,
            link,
            deadline: Instant::now() + link.config.check_timeout,
            why_unfit: &|_| (!self.has_met_later_than(lineage)).then_some("it is no successor"),
        };
        if let Ok(found) = search.among(&self.hosts_in_order()).await {
            found.close().await;
        }
    }

    pub fn hosts_in_order(&self) -> Vec<usize> {
        let settings = &self.options.settings;
        let mut hosts: Vec<usize> = (0..settings.hosts.len()).collect();
        if settings.shuffle_hosts {
            fastrand::shuffle(&mut hosts);
        } else {
            let last_good = self.memory.lock().last_good_host;
            hosts.sort_by_key(|&host| host != last_good);
        }
        hosts
    }

    async fn choose(&self, search: &Search<'_>) -> Result<Connected, ConnectError> {
        let chosen = search.among(&self.hosts_in_order()).await?;
        // A dedicated connection must not change the host that the app's dials try first.
        if search.link.needs == Needs::Nothing {
            self.memory.lock().last_good_host = chosen.session.host();
        }
        Ok(chosen)
    }
}

/// One error with all the messages. Its reason and source are those of the last `telling` error,
/// or of the last error if none is.
fn combine(errors: Vec<ConnectError>, telling: impl Fn(&ConnectError) -> bool) -> ConnectError {
    let mut messages: Vec<&str> = errors.iter().map(|error| error.message.as_str()).collect();
    messages.dedup();
    let message = messages.join("; ");
    match errors.into_iter().max_by_key(telling) {
        Some(chosen) => ConnectError { message, ..chosen },
        None => ConnectError::new(DialFailure::Unreachable, "no host to try"),
    }
}
