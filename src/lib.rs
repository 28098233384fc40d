//! A self-healing connection pool, PostgreSQL first.
//!
//! It replaces its connections after a failover, waits for a paused database, reaps idle and old
//! connections, and exercises each one on return without making the next borrower wait.
//!
//! ```no_run
//! use mendpool::{PgPool, PoolConfig};
//!
//! # async fn example() -> Result<(), mendpool::Error> {
//! let pool = PgPool::new("postgres://app@localhost/app", PoolConfig::default().max_size(16))?;
//!
//! // A real `deadpool_postgres::Client`. Nothing on it is ever repeated.
//! let client = pool.get().await?;
//! let statement = client.prepare_cached("SELECT $1::int8").await?;
//! let row = client.query_one(&statement, &[&1_i64]).await?;
//! drop(client);
//!
//! // The pool's own calls are repeated when that is provably safe.
//! let rows = pool.query("SELECT name FROM users WHERE id = $1", &[&7_i64]).await?;
//!
//! // A scope adds options. This one finds out what became of a write whose reply was lost.
//! pool.create_commit_table().await?;
//! pool.scope().exactly_once().execute("INSERT INTO visits DEFAULT VALUES", &[]).await?;
//!
//! pool.close().await;
//! # Ok(()) }
//! ```
//!
//! Start at [`Pool`] and [`PoolConfig`], or with the tutorial in the repository's `docs` folder. To
//! pool another protocol, implement [`Backend`].
//!
//! | Feature | Default | |
//! |---|---|---|
//! | `postgres` | on | the PostgreSQL backend |
//! | `rustls` | on | built-in TLS for it |
//! | `rustls-no-provider` | off | the same without a provider, for an app that installs its own |
//! | `prometheus` | on | an exporter for the metrics |
//! | `diesel` | off | diesel-async's connection on this pool |
//! | `serde` | off | settings from files and the environment |
#![warn(missing_docs, missing_debug_implementations)]
// Without a backend of ours, nothing observes its connections.
#![cfg_attr(not(feature = "postgres"), allow(dead_code))]

mod backend;
pub mod cdc;
mod config;
mod error;
#[cfg(test)]
mod layers;
mod pool;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "prometheus")]
pub mod prometheus;
mod shield;
mod status;
mod telemetry;
mod verdict;

pub use backend::{Backend, ConnectError};
pub use config::PoolConfig;
pub use error::{Error, ErrorKind, Outcome};
pub use pool::{Idempotent, Pool, Pooled};
#[cfg(feature = "postgres")]
#[doc(inline)]
pub use postgres::{PgConnection, PgPool, Postgres};
pub use status::Status;
pub use verdict::{Action, Verdict};

/// The version of `metrics` that the pool reports to. A recorder from another sees nothing.
pub use metrics;
#[cfg(feature = "postgres")]
pub use {deadpool_postgres, tokio_postgres};

/// Has `cargo test` compile the Rust blocks of the manual. `examples/tutorial` runs the tutorial's.
#[cfg(all(doctest, feature = "diesel", feature = "prometheus", feature = "serde"))]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            struct $name;
        )*};
    }

    pages! {
        Readme: "../README.md",
        Configuration: "../docs/configuration.md",
        Hosted: "../docs/hosted.md",
        Replicas: "../docs/replicas.md",
        Retries: "../docs/retries.md",
    }
}
