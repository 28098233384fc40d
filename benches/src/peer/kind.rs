//! The pools that are compared, and their settings.

use std::time::Duration;
use std::{fmt, io};

use anyhow::Result;
use bb8_postgres::PostgresConnectionManager;
use clap::ValueEnum;
use deadpool_postgres::{ManagerConfig, RecyclingMethod, Runtime};
use mendpool::{PgPool, PoolConfig, Postgres};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Executor, PgConnection};
use tokio_postgres::config::TargetSessionAttrs;
use tokio_postgres::{Config, NoTls};

use super::{Peer, cached_bb8};

// The tuned peers get mendpool's default limits.
pub const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(75);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_TIMEOUT: Duration = Duration::from_secs(15);

/// Ends a leaked transaction, and fails on a read-only server.
const CHECK: &str =
    "ROLLBACK; DO $$ BEGIN ASSERT current_setting('transaction_read_only') = 'off'; END $$";

const HOOK: &str = "SET ROLE pg_read_all_stats; SET statement_timeout = '30s'";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// Default settings.
    Mendpool,
    /// With `clean_on_return` off.
    MendpoolUncleaned,
    /// With a hook that sets a role and a timeout.
    MendpoolHooked,
    /// deadpool-postgres with its defaults, which check nothing.
    Deadpool,
    /// With `RecyclingMethod::Verified`.
    DeadpoolVerified,
    /// With `RecyclingMethod::Clean`.
    DeadpoolClean,
    /// With timeouts, `target_session_attrs`, and a check that rolls back and tests for read-only.
    DeadpoolTuned,
    /// bb8-postgres with its defaults, and a statement cache.
    Bb8,
    /// With timeouts and `target_session_attrs`.
    Bb8Tuned,
    /// Default settings, without statement logging.
    Sqlx,
    /// With timeouts, and hooks that roll back and test for read-only.
    SqlxTuned,
}

impl Kind {
    /// Builds a pool of at most `size` connections, and opens none.
    pub fn build(self, url: &str, size: usize) -> Result<Peer> {
        match self {
            Self::Mendpool | Self::MendpoolUncleaned | Self::MendpoolHooked => {
                self.mendpool(url, size)
            }
            Self::Deadpool | Self::DeadpoolVerified | Self::DeadpoolClean | Self::DeadpoolTuned => {
                self.deadpool(url, size)
            }
            Self::Bb8 | Self::Bb8Tuned => self.bb8(url, size.try_into()?),
            Self::Sqlx | Self::SqlxTuned => self.sqlx(url, size.try_into()?),
        }
    }

    fn mendpool(self, url: &str, size: usize) -> Result<Peer> {
        let config = PoolConfig::default().name(self.to_string()).max_size(size);
        let mut postgres = Postgres::new(url)?.clean_on_return(self != Self::MendpoolUncleaned);
        if self == Self::MendpoolHooked {
            postgres = postgres
                .on_connect(|client| Box::pin(async { Ok(client.batch_execute(HOOK).await?) }));
        }
        Ok(Peer::Mendpool(PgPool::with_backend(postgres, config)?))
    }

    fn deadpool(self, url: &str, size: usize) -> Result<Peer> {
        let recycling_method = match self {
            Self::DeadpoolVerified => RecyclingMethod::Verified,
            Self::DeadpoolClean => RecyclingMethod::Clean,
            Self::DeadpoolTuned => RecyclingMethod::Custom(CHECK.into()),
            _ => RecyclingMethod::Fast,
        };
        let config = ManagerConfig { recycling_method };
        let manager = deadpool_postgres::Manager::from_config(self.driver(url)?, NoTls, config);
        let mut builder = deadpool_postgres::Pool::builder(manager).max_size(size);
        if self == Self::DeadpoolTuned {
            builder = builder
                .runtime(Runtime::Tokio1)
                .wait_timeout(Some(ACQUIRE_TIMEOUT))
                .create_timeout(Some(CONNECT_TIMEOUT))
                .recycle_timeout(Some(CHECK_TIMEOUT));
        }
        Ok(Peer::Deadpool(builder.build()?))
    }

    fn bb8(self, url: &str, size: u32) -> Result<Peer> {
        let manager = cached_bb8::Manager(PostgresConnectionManager::new(self.driver(url)?, NoTls));
        let mut builder = bb8::Pool::builder().max_size(size);
        if self == Self::Bb8Tuned {
            builder = builder.connection_timeout(ACQUIRE_TIMEOUT);
        }
        Ok(Peer::Bb8(builder.build_unchecked(manager)))
    }

    fn sqlx(self, url: &str, size: u32) -> Result<Peer> {
        let server = url.parse::<PgConnectOptions>()?.disable_statement_logging();
        let mut options = PgPoolOptions::new().max_connections(size);
        if self == Self::SqlxTuned {
            options = options
                .acquire_timeout(ACQUIRE_TIMEOUT)
                .test_before_acquire(false)
                .after_connect(|connection, _| Box::pin(check(connection)))
                .before_acquire(|connection, _| {
                    Box::pin(async { check(connection).await.map(|()| true) })
                });
        }
        Ok(Peer::Sqlx(options.connect_lazy_with(server)))
    }

    fn driver(self, url: &str) -> Result<Config> {
        let mut config: Config = url.parse()?;
        if matches!(self, Self::DeadpoolTuned | Self::Bb8Tuned) {
            config
                .target_session_attrs(TargetSessionAttrs::ReadWrite)
                .connect_timeout(CONNECT_TIMEOUT)
                .tcp_user_timeout(TCP_TIMEOUT)
                .keepalives_idle(TCP_TIMEOUT / 3)
                .keepalives_interval(TCP_TIMEOUT / 3);
        }
        Ok(config)
    }
}

async fn check(connection: &mut PgConnection) -> sqlx::Result<()> {
    let checked = tokio::time::timeout(CHECK_TIMEOUT, connection.execute(CHECK)).await;
    checked.map_err(io::Error::from)?.map(drop)
}

/// The name on the command line.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
