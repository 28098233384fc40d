//! A small shop on axum, with migrations, a cache, a leader's job, metrics, readiness and graceful
//! shutdown. It needs sessions, so it does not run behind a pooler in transaction mode.
//!
//! ```sh
//! DATABASE_URL=postgres://app@localhost/app LISTEN=127.0.0.1:8080 cargo run -p service-example
//! curl -X POST 127.0.0.1:8080/orders/teapot
//! curl 127.0.0.1:8080/stock
//! ```

mod cache;
mod history;
mod migrate;
mod routes;

use std::process::ExitCode;
use std::time::Duration;

use mendpool::{Pool, PoolConfig, Postgres};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::{error, info, warn};

use cache::StockCache;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// How long open requests get to finish after a signal.
const DRAIN: Duration = Duration::from_secs(15);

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
    migrate::run(&pool).await?;
    pool.create_commit_table().await?;
    let stock = StockCache::start(&pool).await?;
    tokio::spawn(history::run(pool.clone()));

    let address = std::env::var("LISTEN").unwrap_or_else(|_| "127.0.0.1:8080".to_owned());
    let served = serve(&address, routes::router(pool.clone(), stock, metrics)).await;
    // Last, because open requests still need connections.
    pool.close().await;
    served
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
