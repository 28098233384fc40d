//! An app's backend that wraps `Postgres`, and forwards `connect`, `exercise` and `classify`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mendpool::deadpool_postgres::Client;
use mendpool::tokio_postgres::Error;
use mendpool::{Backend, ConnectError, Pool, Postgres, Verdict};
use testkit::{Proxy, Shutdown, eventually};

use crate::sessions::{SLEEP, hooked, sleeps, text};
use crate::support::{INSERT, cluster, config, count_numbers, drop_at, ends};

struct Wrapper {
    inner: Arc<Postgres>,
    /// Connects in a task of its own, out of the pool's sight.
    spawns: bool,
    exercises: Arc<AtomicUsize>,
}

struct Wrapped {
    client: Client,
}

impl Wrapper {
    fn new(postgres: Postgres, spawns: bool) -> Self {
        Self {
            inner: postgres.into(),
            spawns,
            exercises: Arc::default(),
        }
    }
}

impl Backend for Wrapper {
    type Connection = Wrapped;
    type Error = Error;

    async fn connect(&self) -> Result<Wrapped, ConnectError> {
        let inner = self.inner.clone();
        let connect = async move { inner.connect().await };
        let client: Client = if self.spawns {
            tokio::spawn(connect).await??
        } else {
            connect.await?
        };
        client.batch_execute("SET app.wrapped = yes").await?;
        Ok(Wrapped { client })
    }

    async fn exercise(&self, connection: &mut Wrapped) -> Result<(), Error> {
        self.exercises.fetch_add(1, SeqCst);
        self.inner.exercise(&mut connection.client).await
    }

    fn classify(&self, error: &Error) -> Verdict {
        self.inner.classify(error)
    }
}

#[tokio::test]
async fn cleaning_keeps_what_the_wrapper_set_and_nothing_of_a_borrowers() {
    let cluster = cluster().await;
    // Out of the pool's sight, the wrapper's statements cannot be told from the first borrower's.
    for (spawns, kept) in [(false, "yes"), (true, "")] {
        let wrapper = Wrapper::new(hooked(&cluster.url(), "SET app.hooked = hooked"), spawns);
        let pool = Pool::with_backend(wrapper, config("wrapped_cleaning").max_size(1)).unwrap();
        let deed = "SET app.hooked = no; SET app.wrapped = no";
        pool.get()
            .await
            .unwrap()
            .client
            .batch_execute(deed)
            .await
            .unwrap();
        let settings = "current_setting('app.hooked') || current_setting('app.wrapped')";
        let seen = text(&pool.get().await.unwrap().client, settings).await;
        assert_eq!((seen, pool.status().opened), (format!("hooked{kept}"), 1));
    }
}

#[tokio::test]
async fn a_leaked_transaction_swallows_no_write() {
    let cluster = cluster().await;
    for (round, (spawns, exercise)) in (1..).zip([(false, true), (false, false), (true, true)]) {
        let wrapper = Wrapper::new(Postgres::new(&cluster.url()).unwrap(), spawns);
        let exercises = wrapper.exercises.clone();
        let config = config("wrapped_leak")
            .max_size(1)
            .exercise_on_return(exercise);
        let pool = Pool::with_backend(wrapper, config).unwrap();
        let leak = "BEGIN; INSERT INTO numbers VALUES (-1)";
        pool.get()
            .await
            .unwrap()
            .client
            .batch_execute(leak)
            .await
            .unwrap();
        for n in 0..5_i64 {
            pool.get()
                .await
                .unwrap()
                .client
                .execute(INSERT, &[&n])
                .await
                .unwrap();
        }
        assert_eq!(
            (count_numbers(&cluster).await, pool.status().opened),
            (5 * round, 1)
        );
        assert!(
            !exercise || exercises.load(SeqCst) >= 5,
            "its own exercise is still called"
        );
    }
}

#[tokio::test]
async fn cleaning_and_cancelling_work_as_without_the_wrapper() {
    let cluster = cluster().await;
    cluster.sql("CREATE ROLE guest").await;
    for spawns in [false, true] {
        let postgres = Postgres::new(&cluster.url()).unwrap().clean_on_return(true);
        let pool = Pool::with_backend(
            Wrapper::new(postgres, spawns),
            config("wrapped_clean").max_size(1),
        )
        .unwrap();
        pool.get()
            .await
            .unwrap()
            .client
            .batch_execute("SET ROLE guest")
            .await
            .unwrap();
        let next = pool.get().await.unwrap();
        let user = next
            .client
            .query_one("SELECT current_user::text", &[])
            .await;
        assert_eq!(user.unwrap().get::<_, &str>(0), "postgres");

        drop_at(next.client.batch_execute(SLEEP), sleeps(&cluster, 1)).await;
        drop(next);
        sleeps(&cluster, 0).await;
        ends(pool.get())
            .await
            .unwrap()
            .client
            .batch_execute("SELECT 1")
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_failover_resets_the_pool_and_unsent_work_is_repeated() {
    let cluster = cluster().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let wrapper = Wrapper::new(Postgres::new(&proxy.url()).unwrap(), false);
    let pool = Pool::with_backend(wrapper, config("wrapped_failover")).unwrap();
    drop(pool.get().await.unwrap());
    cluster.restart(Shutdown::Fast).await;
    eventually("the pool resets", || async { pool.status().resets == 1 }).await;

    proxy.drop_reply_to(INSERT.as_bytes());
    let insert = pool.run("insert", async |wrapped| {
        wrapped.client.execute(INSERT, &[&1_i64]).await
    });
    insert.await.unwrap();
    assert_eq!(
        (count_numbers(&cluster).await, pool.status().retries),
        (1, 1)
    );
}
