//! The HTTP handlers.

use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use mendpool::postgres::Executor;
use mendpool::prometheus::Renderer;
use mendpool::{Error, ErrorKind, Outcome, PgPool};
use tracing::error;

use crate::cache::StockCache;

/// Long enough for a failover.
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn router(pool: PgPool, stock: StockCache, metrics: Renderer) -> Router {
    Router::new()
        .route("/orders/{item}", post(order))
        .route("/stock", get(list_stock).with_state(stock))
        .route("/ready", get(ready))
        .route("/metrics", get(async move || metrics.render()))
        .with_state(pool)
}

/// Sends nothing to the database, so it answers at once however that fares.
async fn ready(State(pool): State<PgPool>) -> StatusCode {
    if pool.is_ready() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

async fn list_stock(State(stock): State<StockCache>) -> Result<String, StatusCode> {
    stock.list().await.map_err(|error| {
        error!(%error, "cannot list the stock");
        StatusCode::SERVICE_UNAVAILABLE
    })
}

async fn order(State(pool): State<PgPool>, Path(item): Path<String>) -> (StatusCode, String) {
    let db = pool.scope().exactly_once().timeout(TIMEOUT);
    match place_order(&db, &item).await {
        Ok(Some(id)) => (StatusCode::CREATED, format!("order {id}\n")),
        Ok(None) => (StatusCode::CONFLICT, "not in stock\n".to_owned()),
        Err(error) => {
            error!(%error, "cannot place an order");
            let (status, advice) = explain(&error);
            (status, format!("{advice}\n"))
        }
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

fn explain(error: &Error) -> (StatusCode, &'static str) {
    match error.kind() {
        ErrorKind::Statement => (StatusCode::INTERNAL_SERVER_ERROR, "not placed"),
        _ if error.outcome() == Outcome::NotApplied => {
            (StatusCode::SERVICE_UNAVAILABLE, "not placed: try again")
        }
        // Not 503, which invites clients and proxies to repeat the request.
        _ => (
            StatusCode::INTERNAL_SERVER_ERROR,
            "perhaps placed: check before trying again",
        ),
    }
}
