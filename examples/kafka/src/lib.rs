//! mendpool on Kafka's protocol: a pool per broker.

mod connection;

use std::collections::HashMap;

use kafka_protocol::messages::ApiVersionsRequest;
use mendpool::{Action, Backend, ConnectError, Pool, PoolConfig, Verdict};

pub use connection::{Connection, Error};

/// One broker, as `host:port`.
pub struct Broker(String);

impl Backend for Broker {
    type Connection = Connection;
    type Error = Error;

    async fn connect(&self) -> Result<Connection, ConnectError> {
        let mut connection = Connection::open(&self.0).await?;
        // An open port does not prove that a broker is behind it.
        self.exercise(&mut connection).await?;
        Ok(connection)
    }

    async fn exercise(&self, connection: &mut Connection) -> Result<(), Error> {
        connection.call(1, &ApiVersionsRequest::default()).await?;
        Ok(())
    }

    fn classify(&self, error: &Error) -> Verdict {
        match error {
            Error::Unencodable(_) => Verdict::failed(),
            Error::OutOfStep => Verdict::not_run("out_of_step").then(Action::Close),
            // No reset: a healthy broker also hangs up, on a request that it dislikes.
            Error::NoReply(_) => Verdict::unknown("connection_lost").then(Action::Close),
        }
    }

    fn endpoint(&self) -> String {
        self.0.clone()
    }
}

/// The pools of one cluster. They share a name; the `endpoint` label tells their metrics apart.
pub struct Brokers {
    config: PoolConfig,
    pools: HashMap<String, Pool<Broker>>,
}

impl Brokers {
    pub fn new(config: PoolConfig) -> Self {
        let pools = HashMap::new();
        Self { config, pools }
    }

    /// The pool of the broker at `host:port`, built on first use.
    pub fn pool(&mut self, address: &str) -> Result<Pool<Broker>, mendpool::Error> {
        if let Some(pool) = self.pools.get(address) {
            return Ok(pool.clone());
        }
        let pool = Pool::with_backend(Broker(address.to_owned()), self.config.clone())?;
        self.pools.insert(address.to_owned(), pool.clone());
        Ok(pool)
    }
}
