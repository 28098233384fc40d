//! Passwords that come from a provider, and that must not show.

use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mendpool::postgres::Credentials;
use mendpool::{ErrorKind, PgPool, Pool, PoolConfig, Postgres};
use testkit::{Cluster, Level, Logs, Mode, Proxy, eventually};

use crate::recorder::every_page;
use crate::support::{BoxError, CREATE_TABLE, Writers, config, count_numbers};

const SECRET: &str = "hunter2-first";

async fn cluster() -> Cluster {
    let cluster = Cluster::builder()
        .setting("password_encryption", "scram-sha-256")
        // A token arrives in clear text, as with IAM.
        .hba("host all token samenet password\nhost all all samenet scram-sha-256")
        .start()
        .await;
    let users =
        ["app", "token"].map(|user| format!("CREATE USER {user} SUPERUSER PASSWORD '{SECRET}';"));
    cluster.sql(&(users.concat() + CREATE_TABLE)).await;
    cluster
}

/// The provider is told how often it was asked before.
fn pool_asking<F>(
    cluster: &Cluster,
    config: PoolConfig,
    provider: impl Fn(usize) -> F + Send + Sync + 'static,
) -> (PgPool, Arc<AtomicUsize>)
where
    F: Future<Output = Result<Credentials, BoxError>> + Send + 'static,
{
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let url = format!("postgres://app:outdated@{}/postgres", cluster.addr());
    let postgres = Postgres::new(&url).unwrap();
    let postgres = postgres.credentials(move || provider(counter.fetch_add(1, SeqCst)));
    (Pool::with_backend(postgres, config).unwrap(), asked)
}

#[tokio::test]
async fn the_provider_is_asked_at_each_dial_and_may_name_the_user() {
    let cluster = cluster().await;
    let (pool, asked) = pool_asking(&cluster, config("each_dial"), async |before| {
        let credentials = Credentials::password(SECRET);
        Ok(if before == 0 {
            credentials
        } else {
            credentials.user("token")
        })
    });
    assert_eq!(asked.load(SeqCst), 0);
    for (dials, user) in [(1, "app"), (2, "token")] {
        for _ in 0..3 {
            let row = pool.query_one("SELECT current_user", &[]).await.unwrap();
            assert_eq!(row.get::<_, &str>(0), user);
            eventually("it is back", || async { pool.status().available > 0 }).await;
        }
        assert_eq!(asked.load(SeqCst), dials);
        pool.reset();
    }
}

#[tokio::test]
async fn a_rotation_under_load_fails_no_call() {
    let cluster = cluster().await;
    let vault = Arc::new(Mutex::new(SECRET.to_owned()));
    let source = vault.clone();
    let config = config("rotation").max_size(4);
    let (pool, _) = pool_asking(&cluster, config, move |_| {
        std::future::ready(Ok(Credentials::password(&*source.lock().unwrap())))
    });
    let writers = Writers::start(&pool).await;
    for round in 0..3 {
        let secret = format!("hunter2-{round}");
        cluster
            .sql(&format!("ALTER USER app PASSWORD '{secret}'"))
            .await;

        // The vault lags, so a dial fails. The open connections carry the load.
        let failures = pool.status().connect_errors;
        pool.resize(5 + round).unwrap();
        eventually("a dial fails", || async {
            pool.status().connect_errors > failures
        })
        .await;
        writers.progress().await;

        *vault.lock().unwrap() = secret;
        eventually("the pool grows", || async {
            pool.status().size == 5 + round
        })
        .await;
        pool.reset();
        writers.progress().await;
    }
    let outcomes = writers.finish().await;
    assert!(outcomes.errors.is_empty(), "{:#?}", outcomes.errors);
    let stored = count_numbers(&cluster).await;
    assert_eq!(stored as usize, outcomes.acknowledged.len());
}

#[tokio::test]
async fn a_refused_password_is_fetched_once_more_and_not_remembered() {
    let cluster = cluster().await;
    for wrong_answers in [1, 2] {
        let (pool, asked) =
            pool_asking(&cluster, config("stale_secret"), move |before| async move {
                Ok(Credentials::password(if before < wrong_answers {
                    "stale"
                } else {
                    SECRET
                }))
            });
        let refusal = pool.get().await.err().map(|error| error.kind());
        assert_eq!(
            refusal,
            (wrong_answers == 2).then_some(ErrorKind::LoginRefused)
        );
        assert_eq!(asked.load(SeqCst), 2);
        pool.get().await.unwrap();
    }
}

#[tokio::test]
async fn a_provider_that_fails_hangs_or_panics_is_named_and_asked_again() {
    let cluster = cluster().await;
    for fault in ["the vault is sealed", "it timed out", "it panicked"] {
        let logs = Logs::of(fault);
        let mended = Arc::new(Mutex::new(false));
        let is_mended = mended.clone();
        let config = config(fault).connect_timeout(Duration::from_secs(2));
        let (pool, _) = pool_asking(&cluster, config, move |_| {
            let mended = *is_mended.lock().unwrap();
            async move {
                match fault {
                    _ if mended => Ok(Credentials::password(SECRET)),
                    "it timed out" => std::future::pending().await,
                    "it panicked" => panic!("a provider's panic, on purpose"),
                    _ => Err(std::io::Error::other(fault).into()),
                }
            }
        });
        let cause = format!("the credentials provider failed: {fault}");
        let (patient, ()) = tokio::join!(pool.get(), async {
            eventually("a dial fails", || async {
                pool.status().connect_errors > 0
            })
            .await;
            let error = pool
                .get_timeout(Duration::from_millis(1))
                .await
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            assert!(error.to_string().contains(&cause), "{error}");
            assert_eq!(error.source().unwrap().to_string(), fault);
            *mended.lock().unwrap() = true;
        });
        patient.unwrap().batch_execute("SELECT 1").await.unwrap();
        let warnings = logs.at(Level::WARN);
        assert!(
            matches!(&warnings[..], [line] if line.contains(&cause)),
            "{warnings:?}"
        );
    }
}

#[tokio::test]
async fn no_secret_shows_in_a_log_an_error_a_label_or_debug() {
    let cluster = cluster().await;
    let (logs, proxy) = (Logs::of("secrets"), Proxy::start(cluster.addr()).await);
    let mut shown = format!("{:#?}", Credentials::password(SECRET).user("app"));
    let (addr, port) = (proxy.addr(), proxy.port());
    for (password, mode, works) in [
        (SECRET, Mode::Forward, true),
        ("hunter2-wrong", Mode::Forward, false),
        (SECRET, Mode::CloseMidHandshake, false),
    ] {
        proxy.on_connect(mode);
        let mut driver = mendpool::tokio_postgres::Config::new();
        driver.host("127.0.0.1").port(port).dbname("postgres");
        let bare = Postgres::new(&format!("postgres://token@{addr}/postgres")).unwrap();
        for postgres in [
            Postgres::new(&format!("postgres://app:{password}@{addr}/postgres")).unwrap(),
            Postgres::from_config(driver.user("app").password(password)).unwrap(),
            bare.credentials(move || async move { Ok(Credentials::password(password)) }),
        ] {
            shown += &format!("{postgres:#?}");
            let pool = Pool::with_backend(postgres, config("secrets")).unwrap();
            let failed = eventually("a dial fails", || async {
                pool.status().connect_errors > 0
            });
            let outcome = tokio::select! {
                outcome = pool.get() => outcome,
                () = failed => pool.get_timeout(Duration::ZERO).await,
            };
            assert_eq!(outcome.is_ok(), works, "{outcome:?}");
            shown += &match outcome {
                Ok(client) => format!("{client:?} {:?} {:?}", *client, client.cancel_handle()),
                Err(error) => format!("{error} {error:#?}"),
            };
            shown += &format!("{pool:#?}");
        }
    }
    assert!(
        logs.all()
            .concat()
            .contains("password authentication failed")
    );
    shown += &format!("{:?} {}", logs.all(), every_page().await);
    let as_bytes = format!("{:?}", b"hunter2");
    assert!(
        !shown.contains("hunter2") && !shown.contains(as_bytes.trim_matches(['[', ']'])),
        "{shown}"
    );
}
