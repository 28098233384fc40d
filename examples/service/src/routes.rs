//! The HTTP handlers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use mendpool::postgres::Executor;
use mendpool::prometheus::Renderer;
use mendpool::{Error, ErrorKind, Outcome, PgPool};
use tokio::time::Instant;
use tracing::error;

use crate::cache::StockCache;

pub struct Shop {
    pub pool: PgPool,
    /// For each request: it covers the wait for a connection, and every attempt.
    pub timeout: Duration,
    /// Empty until the start-up is done.
    pub stock: OnceLock<StockCache>,
}

type Reply = (StatusCode, String);
type Failure = (StatusCode, &'static str);

const STARTING: Failure = (StatusCode::SERVICE_UNAVAILABLE, "starting: try again\n");

pub fn router(shop: Arc<Shop>, metrics: Renderer) -> Router {
    Router::new()
        .route("/orders/{item}", post(order))
        .route("/stock", get(list_stock))
        // Liveness ignores the database, since restarting this process would not mend that.
        .route("/live", get(StatusCode::OK))
        .route("/ready", get(ready))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(shop)
}

/// Sends nothing to the database, so it answers at once even in an outage.
async fn ready(State(shop): State<Arc<Shop>>) -> StatusCode {
    if shop.stock.get().is_some() && shop.pool.is_ready() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn list_stock(State(shop): State<Arc<Shop>>) -> Result<String, Failure> {
    let stock = shop.stock.get().ok_or(STARTING)?;
    let deadline = Instant::now() + shop.timeout;
    stock.list(deadline).await.map_err(explain)
}

async fn order(State(shop): State<Arc<Shop>>, Path(item): Path<String>) -> Result<Reply, Failure> {
    shop.stock.get().ok_or(STARTING)?;
    let db = shop.pool.scope().exactly_once().timeout(shop.timeout);
    match place_order(&db, &item).await.map_err(explain)? {
        Some(id) => Ok((StatusCode::CREATED, format!("order {id}\n"))),
        None => Err((StatusCode::CONFLICT, "not in stock\n")),
    }
}

/// After a failover or a deadlock the pool runs the closure again, unless it has committed.
async fn place_order(db: &impl Executor, item: &str) -> Result<Option<i64>, Error> {
    db.atomic(async |tx| {
        let take = "UPDATE stock SET remaining = remaining - 1 WHERE item = $1 AND remaining > 0";
        if tx.execute(take, &[&item]).await? == 0 {
            return Ok(None);
        }
        let record = "INSERT INTO orders (item) VALUES ($1) RETURNING id";
        Ok(Some(tx.query_one(record, &[&item]).await?.try_get("id")?))
    })
    .await
}

/// Only work that took no effect gets a 503, which invites clients and proxies to repeat it.
fn explain(error: Error) -> Failure {
    use ErrorKind::{Busy, Closed, TimedOut, Unreachable};
    error!(%error, "a request failed");
    match (error.outcome(), error.kind()) {
        (Outcome::NotApplied, Busy | Closed | TimedOut | Unreachable) => {
            (StatusCode::SERVICE_UNAVAILABLE, "not done: try again\n")
        }
        (Outcome::NotApplied, _) => (StatusCode::INTERNAL_SERVER_ERROR, "not done\n"),
        (Outcome::Applied | Outcome::Unknown, _) => (
            StatusCode::INTERNAL_SERVER_ERROR,
            "perhaps done: check before trying again\n",
        ),
    }
}
