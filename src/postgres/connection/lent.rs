//! What a pool lends, as far as a check needs it.

use deadpool_postgres::Client;

pub(crate) trait Connection: Send {
    type Error;

    fn probe(&mut self) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Those that the session cannot reach by itself.
    fn clear_caches(&mut self);

    /// `None` where another library keeps the driver's client to itself.
    fn client(&self) -> Option<&Client>;
}

impl Connection for Client {
    type Error = tokio_postgres::Error;

    async fn probe(&mut self) -> Result<(), Self::Error> {
        self.check_connection().await
    }

    fn clear_caches(&mut self) {
        self.clear_type_cache();
    }

    fn client(&self) -> Option<&Client> {
        Some(self)
    }
}
