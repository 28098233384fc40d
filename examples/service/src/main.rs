//! A small shop on axum, with migrations, a cache, a leader's job, metrics, readiness and graceful
//! shutdown. It needs sessions, so it does not run behind a pooler in transaction mode.
//!
//! ```sh
//! DATABASE_URL=postgres://app@localhost/app LISTEN=127.0.0.1:8080 cargo run -p service-example
//! curl -X POST 127.0.0.1:8080/orders/teapot
//! curl 127.0.0.1:8080/stock
//! ```
//!
//! It listens at once: `/live` answers while it still waits for the database, and `/ready` says 503
//! until it has migrated. `TIMEOUT_SECONDS` is the deadline of each request.

mod cache;
mod history;
mod migrate;
mod routes;

use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use mendpool::{Pool, PoolConfig, Postgres};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::{error, info, warn};

use cache::StockCache;
use routes::Shop;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// How long open requests get to finish after a signal.
const DRAIN: Duration = Duration::from_secs(15);
/// Long enough for a failover.
const TIMEOUT_SECONDS: u64 = 60;

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt::init();
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!(error, "the service failed");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<(), BoxError> {
    let metrics = mendpool::prometheus::install()?;
    let pool = Pool::with_backend(Postgres::from_env()?, PoolConfig::default().name("shop"))?;
    let address = env::var("LISTEN").unwrap_or_else(|_| "127.0.0.1:8080".to_owned());
    let seconds = env::var("TIMEOUT_SECONDS").map_or(Ok(TIMEOUT_SECONDS), |text| text.parse())?;
    let shop = Arc::new(Shop {
        pool,
        timeout: Duration::from_secs(seconds),
        stock: Default::default(),
    });

    // A start-up that succeeds disables its branch, and the server goes on.
    let result = tokio::select! {
        biased;
        served = serve(&address, routes::router(shop.clone(), metrics)) => served,
        Err(error) = start_up(&shop) => Err(error),
    };
    // Last, because open requests still need connections.
    shop.pool.close().await;
    result
}

async fn start_up(shop: &Shop) -> Result<(), BoxError> {
    migrate::run(&shop.pool).await?;
    shop.pool.create_commit_table().await?;
    let stock = StockCache::start(&shop.pool).await?;
    shop.stock.get_or_init(|| stock);
    tokio::spawn(history::run(shop.pool.clone()));
    info!("ready");
    Ok(())
}

/// Serves until SIGTERM or Ctrl-C, and then until the open requests are answered.
async fn serve(address: &str, app: axum::Router) -> Result<(), BoxError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let listener = TcpListener::bind(address).await?;
    info!(address, "listening");

    let (stop, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, app).with_graceful_shutdown(async {
        let _ = stopped.await;
    });
    let server = tokio::spawn(server.into_future());
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("shutting down");
    drop(stop);
    match timeout(DRAIN, server).await {
        Ok(served) => served??,
        Err(_) => warn!("giving up on the open requests"),
    }
    Ok(())
}
