//! Any TLS library behind one type, so that the pool is not generic over it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect, TlsStream};

use super::Socket;
use crate::error::BoxError;

pub(super) type Encrypted = Box<dyn TlsStream + Send + Unpin>;

/// Runs a handshake with the server of the given name.
pub(super) type Connector =
    Arc<dyn Fn(String, Socket) -> BoxFuture<'static, Result<Encrypted, BoxError>> + Send + Sync>;

pub(super) fn erase<T>(tls: T) -> Connector
where
    T: MakeTlsConnect<Socket> + Clone + Send + Sync + 'static,
    T::Stream: Send,
    T::TlsConnect: Send,
    <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
{
    Arc::new(move |name, socket| {
        let mut tls = tls.clone();
        Box::pin(async move {
            let handshake = tls.make_tls_connect(&name).map_err(Into::into)?;
            let stream = handshake.connect(socket).await.map_err(Into::into)?;
            Ok(Box::new(stream) as Encrypted)
        })
    })
}
