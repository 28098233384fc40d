//! An app that writes distinct numbers in every way that the pool offers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use mendpool::tokio_postgres::Row;
use mendpool::{Error, ErrorKind, PgPool};
use testkit::{Cluster, Ledger, Pace, Told, Writers, told_by};
use tokio::time::{sleep, timeout};

/// `RETURNING *`, so that a migration makes it stale.
const INSERT: &str = "INSERT INTO numbers (n) VALUES ($1) RETURNING *";
const HUNG: Duration = Duration::from_secs(60);
/// Enough for some hours.
const NUMBERS: usize = 1 << 23;

pub struct App {
    pool: PgPool,
    seed: u64,
    cancelling: AtomicBool,
    /// How many writes were made exactly once.
    exactly_once: AtomicU64,
    /// Allocated up front, so that it does not count as growth.
    pub ledger: Ledger<()>,
}

impl App {
    pub fn new(pool: &PgPool, seed: u64) -> Arc<Self> {
        Arc::new(Self {
            pool: pool.clone(),
            seed,
            cancelling: false.into(),
            exactly_once: 0.into(),
            ledger: Ledger::with_capacity(NUMBERS),
        })
    }

    pub fn start_writers(self: &Arc<Self>) -> Writers {
        let (mut writers, app) = (Writers::default(), self.clone());
        let pace = Pace::Pause(Duration::from_millis(2));
        writers.start(&self.ledger, 16, pace, async move |_, n| {
            app.write_or_cancel(n).await.map_err(|told| (told, ()))
        });
        writers
    }

    pub async fn progress(&self) {
        self.ledger.progress(300).await;
    }

    pub async fn cancel_calls_for(&self, length: Duration) {
        self.cancelling.store(true, SeqCst);
        sleep(length).await;
        self.cancelling.store(false, SeqCst);
    }

    pub async fn check(&self, primary: &Cluster) {
        let audit = self.ledger.audit(&primary.numbers().await);
        println!(
            "{} acknowledged, {} not applied, {} applied, {} unknown ({} of them stored), {} cancelled",
            audit.acknowledged,
            audit.not_applied,
            audit.applied,
            audit.unknown,
            audit.unknown_stored,
            audit.unanswered,
        );
        println!(
            "{} lost, {} doubled, {} misreported, {} committed from a leaked transaction",
            audit.lost.len(),
            audit.doubled.len(),
            audit.misreported.len(),
            audit.strays.len(),
        );
        let rows: i64 = primary.value("SELECT count(*) FROM mendpool_commits").await;
        println!(
            "{} exactly-once calls, with no error; {rows} rows in the commit table",
            self.exactly_once.load(SeqCst),
        );
        assert!(rows < 1000, "the commit table grows");
        let mismatches = audit.mismatches();
        assert!(mismatches.is_empty(), "{}", mismatches.join("; "));
    }

    async fn write_or_cancel(&self, n: i64) -> Result<(), Told> {
        let mut rng = Rng::with_seed(self.seed.wrapping_add(n as u64));
        let cancelling = self.cancelling.load(SeqCst);
        let patience = match cancelling {
            true => Duration::from_micros(rng.u64(..8000)),
            false => HUNG,
        };
        match timeout(patience, self.write(n, &mut rng)).await {
            Ok(written) => written.map(drop).map_err(|error| told_by!(error)),
            Err(_) if cancelling => Err(Told::Nothing),
            Err(_) => panic!("a call hung"),
        }
    }

    /// Panics at an error that the pool should have spared its caller.
    async fn write(&self, n: i64, rng: &mut Rng) -> Result<Vec<Row>, Error> {
        let (pool, once) = (&self.pool, self.pool.scope().exactly_once());
        let borrow = async || pool.get().await.expect("no connection");
        if rng.u8(..13) == 0 {
            let leak = "BEGIN; INSERT INTO numbers (n) VALUES (-1)";
            let _ = borrow().await.batch_execute(leak).await;
        }
        let way = rng.u8(..13);
        let written = match way {
            // On a borrowed connection any error may come.
            0..3 => {
                let client = borrow().await;
                return Ok(client
                    .query(&client.prepare_cached(INSERT).await?, &[&n])
                    .await?);
            }
            3..6 => pool.query(INSERT, &[&n]).await,
            6..9 => {
                pool.transaction(async |tx| tx.query(INSERT, &[&n]).await)
                    .await
            }
            9..11 => once.query(INSERT, &[&n]).await,
            _ => {
                once.transaction(async |tx| tx.query(INSERT, &[&n]).await)
                    .await
            }
        };
        let is_once = way >= 9;
        if let Err(error) = &written {
            // Only a plain call may fail, and only because its reply was lost.
            assert!(!is_once, "an exactly-once call failed: {error}");
            assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
        }
        self.exactly_once.fetch_add(is_once.into(), SeqCst);
        written
    }
}
