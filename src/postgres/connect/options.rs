//! Everything that the app has said about its server.

use std::sync::Arc;

use deadpool_postgres::Client;
use futures_util::future::BoxFuture;

use crate::backend::ConnectError;
use crate::error::BoxError;
use crate::postgres::connect::credentials::Provider;
use crate::postgres::connect::settings::Settings;
use crate::postgres::connect::transport::{
    Address, Encryption, OpenError, SocketControl, Stream, Transport,
};
use crate::postgres::protocol::{Pooler, ServerError};
use crate::verdict::Action;

type Hook = dyn Fn(&mut Client) -> BoxFuture<'_, Result<(), BoxError>> + Send + Sync;
type Classifier = dyn Fn(&ServerError) -> Option<Action> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Options {
    pub settings: Arc<Settings>,
    pub transport: Transport,
    pub credentials: Option<Arc<Provider>>,
    pub on_connect: Option<Arc<Hook>>,
    pub classify: Option<Arc<Classifier>>,
    pub clean_on_return: bool,
    /// `None`: each login finds out.
    pub pooler: Option<Pooler>,
    pub pooler_prepares: bool,
}

/// How a connection reaches its server.
pub(crate) struct Route {
    /// An index into the connection string's hosts.
    pub host: usize,
    pub address: Address,
    pub encryption: Encryption,
}

impl Options {
    pub async fn open_stream(
        &self,
        route: &Route,
        control: Arc<SocketControl>,
    ) -> Result<Stream, ConnectError> {
        let host = &self.settings.hosts[route.host];
        let opened = self
            .transport
            .open(host, &route.address, route.encryption, control);
        opened.await.map_err(|error| match error {
            OpenError::Io(error) => error.into(),
            OpenError::Tls(error) => ConnectError::login_refused(error),
        })
    }
}
