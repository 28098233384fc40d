//! The table that writers fill. Whoever needs more columns adds them behind `n`.

use tokio_postgres::Client;

use crate::Cluster;

/// No key, so that a doubled write shows.
pub const CREATE_TABLE: &str = "CREATE TABLE numbers (n int8 NOT NULL)";

/// The numbers in the rows that meet an SQL condition, in order.
pub async fn numbers_where(client: &Client, condition: &str) -> Vec<i64> {
    let sql = format!("SELECT ARRAY(SELECT n FROM numbers WHERE {condition} ORDER BY n)");
    let row = client.query_one(&sql, &[]).await;
    row.expect("read the numbers").get(0)
}

impl Cluster {
    /// All stored numbers, in order.
    pub async fn numbers(&self) -> Vec<i64> {
        numbers_where(&self.client().await, "true").await
    }
}
