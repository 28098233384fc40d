//! Tasks that write distinct numbers in every way that the pool offers, and the record of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use mendpool::{Error, ErrorKind, Outcome, PgPool};
use testkit::{Cluster, Ledger, Told, eventually};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// `RETURNING *`, so that a migration makes it stale.
const INSERT: &str = "INSERT INTO numbers (n) VALUES ($1) RETURNING *";
const HUNG: Duration = Duration::from_secs(60);
/// Enough for some hours.
const NUMBERS: usize = 1 << 23;

pub struct Writers {
    shared: Arc<Shared>,
    rng: Rng,
    tasks: JoinSet<()>,
}

struct Shared {
    pool: PgPool,
    running: AtomicBool,
    cancelling: AtomicBool,
    acknowledged: AtomicU64,
    /// Those of them that were written exactly once.
    exactly_once: AtomicU64,
    /// Allocated up front, so that it does not count as growth.
    ledger: Ledger,
}

impl Writers {
    pub fn new(pool: &PgPool, rng: Rng) -> Self {
        let shared = Shared {
            pool: pool.clone(),
            running: false.into(),
            cancelling: false.into(),
            acknowledged: 0.into(),
            exactly_once: 0.into(),
            ledger: Ledger::with_capacity(NUMBERS),
        };
        Self {
            shared: Arc::new(shared),
            rng,
            tasks: JoinSet::new(),
        }
    }

    pub fn start(&mut self) {
        self.shared.running.store(true, SeqCst);
        for _ in 0..16 {
            let (shared, mut rng) = (self.shared.clone(), self.rng.fork());
            self.tasks.spawn(async move {
                while shared.running.load(SeqCst) {
                    shared.write_one(&mut rng).await;
                    sleep(Duration::from_millis(2)).await;
                }
            });
        }
    }

    /// Passes on a writer's panic.
    pub async fn stop(&mut self) {
        self.shared.running.store(false, SeqCst);
        std::mem::take(&mut self.tasks).join_all().await;
    }

    pub async fn progress(&self) {
        let written = || self.shared.acknowledged.load(SeqCst);
        let goal = written() + 300;
        eventually("writes go on", || async { written() >= goal }).await;
    }

    pub async fn cancel_calls_for(&self, length: Duration) {
        self.shared.cancelling.store(true, SeqCst);
        sleep(length).await;
        self.shared.cancelling.store(false, SeqCst);
    }

    pub async fn check(&self, primary: &Cluster) {
        let stored: Vec<i64> = primary.value("SELECT array_agg(n) FROM numbers").await;
        let audit = self.shared.ledger.audit(&stored);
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
            self.shared.exactly_once.load(SeqCst),
        );
        assert!(rows < 1000, "the commit table grows");
        let mismatches = audit.mismatches();
        assert!(mismatches.is_empty(), "{}", mismatches.join("; "));
    }
}

impl Shared {
    async fn write_one(&self, rng: &mut Rng) {
        let cancelling = self.cancelling.load(SeqCst);
        let patience = if cancelling {
            Duration::from_micros(rng.u64(..8000))
        } else {
            HUNG
        };
        match timeout(patience, self.write(rng.u8(..14))).await {
            Ok(Ok(())) => {}
            // The pool's own calls must ride out every fault, unless a reply was lost.
            Ok(Err(error)) if error.kind() == ErrorKind::OutcomeUnknown => {}
            Ok(Err(error)) => panic!("a call failed: {error}"),
            Err(_) if cancelling => {}
            Err(_) => panic!("a call hung"),
        }
    }

    /// Returns the errors of the pool's own calls. On a borrowed connection any error may come.
    async fn write(&self, way: u8) -> Result<(), Error> {
        let pool = &self.pool;
        match way {
            0 => {
                let leak = "BEGIN; INSERT INTO numbers (n) VALUES (-1)";
                let _ = pool.get().await?.batch_execute(leak).await;
                Ok(())
            }
            1..=3 => {
                let n = self.ledger.next_number();
                let client = pool.get().await?;
                let write = async {
                    let insert = client.prepare_cached(INSERT).await?;
                    Ok(client.query(&insert, &[&n]).await?)
                };
                let _ = self.record(n, write.await);
                Ok(())
            }
            4..=6 => {
                let n = self.ledger.next_number();
                self.record(n, pool.query(INSERT, &[&n]).await)
            }
            7..=9 => {
                let n = self.ledger.next_number();
                let write = pool.transaction(async |tx| {
                    Ok(tx.query(&tx.prepare_cached(INSERT).await?, &[&n]).await?)
                });
                self.record(n, write.await)
            }
            _ => {
                let (n, db) = (self.ledger.next_number(), pool.scope().exactly_once());
                let written = match way % 2 {
                    0 => db.query(INSERT, &[&n]).await,
                    _ => {
                        db.transaction(async |tx| tx.query(INSERT, &[&n]).await)
                            .await
                    }
                };
                if let Err(error) = self.record(n, written) {
                    panic!("an exactly-once call failed: {error}");
                }
                self.exactly_once.fetch_add(1, SeqCst);
                Ok(())
            }
        }
    }

    /// Notes what the writer of `n` was told, and passes its error on.
    fn record<T>(&self, n: i64, written: Result<T, Error>) -> Result<(), Error> {
        let told = written
            .as_ref()
            .map_or_else(told_by, |_| Told::Acknowledged);
        self.ledger.record(n, told);
        self.acknowledged.fetch_add(written.is_ok().into(), SeqCst);
        written.map(drop)
    }
}

fn told_by(error: &Error) -> Told {
    match (error.outcome(), error.kind()) {
        (Outcome::NotApplied, _) => Told::NotApplied,
        (Outcome::Applied, _) => Told::Applied,
        (Outcome::Unknown, ErrorKind::OutcomeUnknown) => Told::Unknown,
        (Outcome::Unknown, _) => Told::Failed,
    }
}
