//! Logging in, and making a real `deadpool_postgres::Client` of the result.

use std::sync::{Arc, OnceLock};

use deadpool_postgres::{Client, Connect, Manager, ManagerConfig};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::Config;
use tokio_postgres::config::{SslMode, SslNegotiation};

use super::state::State;
use super::tap::{AlreadyEncrypted, Tap};
use super::{Refused, Session};
use crate::backend::ConnectError;
use crate::pool::Link;
use crate::postgres::connect::transport::{SocketControl, Stream};
use crate::postgres::connect::{Options, Route, dial_failure};
use crate::postgres::connection::Identity;
use crate::postgres::protocol::{Keeper, Machine, Peer, Validations};

impl Session {
    pub fn new(
        options: Arc<Options>,
        refused: Arc<Refused>,
        validations: Arc<Validations>,
        link: Arc<Link>,
        route: Route,
        socket: Arc<SocketControl>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            me: me.clone(),
            runtime: Handle::current(),
            link,
            refused,
            route,
            socket,
            task: OnceLock::new(),
            cache: OnceLock::new(),
            server: OnceLock::new(),
            event_sink: OnceLock::new(),
            on_notification: OnceLock::new(),
            state: Mutex::new(State::new(options.clone(), Machine::new(validations))),
            driver: Mutex::default(),
            alarm: Mutex::new(Box::pin(sleep_until(Instant::now()))),
            types_are_stale: false.into(),
            lingers: false.into(),
            loan_names: 0.into(),
            cached_names: 0.into(),
            progressed: Notify::new(),
            extensions: Default::default(),
            options,
        })
    }

    pub async fn log_in(
        self: &Arc<Self>,
        stream: Stream,
        mut login: Config,
    ) -> Result<Client, ConnectError> {
        if stream.is_encrypted() {
            login
                .ssl_mode(SslMode::Require)
                .ssl_negotiation(SslNegotiation::Direct);
        } else {
            login.ssl_mode(SslMode::Disable);
        }
        let tap = Tap::new(stream, self.clone());
        let connected = login.connect_raw(tap, AlreadyEncrypted).await;
        let (client, connection) =
            connected.map_err(|error| ConnectError::new(dial_failure(&error), error))?;

        // Only a deadpool-postgres pool can make its client, which then outlives that pool.
        let ready_made = ReadyMade(Mutex::new(Some((client, self.spawn(connection)))));
        let manager = Manager::from_connect(Config::new(), ready_made, ManagerConfig::default());
        let client = deadpool_postgres::Pool::builder(manager)
            .max_size(1)
            .build()?
            .get()
            .await?;
        let _ = self.cache.set(Arc::downgrade(&client.statement_cache));
        Ok(client)
    }

    /// The process id that came with the login. A pooler makes one up.
    pub fn announced_pid(&self) -> Option<i32> {
        self.state.lock().machine.key.map(|(pid, _)| pid)
    }

    pub fn sent_password(&self) -> bool {
        self.state.lock().machine.has_sent_password
    }

    /// Ends the login with what its questions have found out.
    pub fn identify(&self, server: Identity, keeper: Keeper) {
        let instance = server.instance.as_ref();
        self.state.lock().machine.logged_in(&Peer {
            pooler: server.pooler,
            keeper,
            is_writable: !server.read_only,
            server: (self.host(), instance.map(|it| (it.started, &*it.address))),
            tells_xid: server.tells_xid,
            era: self.link.era,
        });
        let _ = self.server.set(server);
    }
}

type Parts = (tokio_postgres::Client, JoinHandle<()>);

struct ReadyMade(Mutex<Option<Parts>>);

impl Connect for ReadyMade {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<Parts, tokio_postgres::Error>> {
        match self.0.lock().take() {
            Some(parts) => Box::pin(std::future::ready(Ok(parts))),
            None => Box::pin(std::future::pending()),
        }
    }
}
