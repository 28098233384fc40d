//! The stock list, cached until any instance changes the table.

use std::sync::Arc;

use mendpool::{Error, PgPool};
use tokio::sync::{OnceCell, watch};
use tokio::time::Instant;

pub struct StockCache {
    pool: PgPool,
    /// Each change puts an empty cell here. A load that began earlier fills the old cell, so later
    /// requests never see its stale list.
    current: watch::Receiver<Arc<OnceCell<String>>>,
}

impl StockCache {
    /// Listens before anything is cached, so that no change falls between the two.
    pub async fn start(pool: &PgPool) -> Result<Self, Error> {
        let mut listener = pool.listen(["stock"]).await?;
        let (cells, current) = watch::channel(Arc::default());
        tokio::spawn(async move {
            // A gap may hide a change, so it empties the cache too. Closing the pool ends the loop.
            while listener.recv().await.is_ok() {
                cells.send_replace(Arc::default());
            }
        });
        let pool = pool.clone();
        Ok(Self { pool, current })
    }

    /// Requests take turns to load, so the time spent waiting counts towards `deadline`.
    pub async fn list(&self, deadline: Instant) -> Result<String, Error> {
        let cell = self.current.borrow().clone();
        cell.get_or_try_init(|| self.load(deadline)).await.cloned()
    }

    async fn load(&self, deadline: Instant) -> Result<String, Error> {
        let sql = "SELECT format(E'%s %s\\n', item, remaining) FROM stock ORDER BY item";
        let db = self.pool.scope().read_only();
        let rows = db
            .timeout(deadline - Instant::now())
            .query(sql, &[])
            .await?;
        Ok(rows.iter().map(|row| row.get::<_, &str>(0)).collect())
    }
}
