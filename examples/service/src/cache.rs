//! The stock list, cached until any instance changes the table.

use std::sync::Arc;

use mendpool::{Error, PgPool};
use tokio::sync::{OnceCell, watch};

#[derive(Clone)]
pub struct StockCache {
    pool: PgPool,
    /// A change puts a new cell here. So a load that it overtakes fills one that is no longer read.
    current: watch::Receiver<Arc<OnceCell<String>>>,
}

impl StockCache {
    /// Listens before anything is cached, so that no change falls between the two.
    pub async fn start(pool: &PgPool) -> Result<Self, Error> {
        let mut listener = pool.listen(["stock"]).await?;
        let (cells, current) = watch::channel(Arc::default());
        tokio::spawn(async move {
            // A notification and a gap mean the same here. The loop ends when the pool is closed.
            while listener.recv().await.is_ok() {
                cells.send_replace(Arc::default());
            }
        });
        let pool = pool.clone();
        Ok(Self { pool, current })
    }

    pub async fn list(&self) -> Result<String, Error> {
        let cell = self.current.borrow().clone();
        cell.get_or_try_init(|| self.load()).await.cloned()
    }

    async fn load(&self) -> Result<String, Error> {
        let sql = "SELECT format(E'%s %s\\n', item, remaining) FROM stock ORDER BY item";
        let rows = self.pool.scope().read_only().query(sql, &[]).await?;
        Ok(rows.iter().map(|row| row.get::<_, &str>(0)).collect())
    }
}
