//! The pool's calls compile, and run, where apps really write them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mendpool::deadpool_postgres::GenericClient;
use mendpool::postgres::Tx;
use mendpool::tokio_postgres::IsolationLevel;
use mendpool::{PgPool, tokio_postgres};
use testkit::Cluster;

use crate::support::{config, pool};

type AppError = Box<dyn std::error::Error + Send + Sync>;

async fn length(client: &impl GenericClient, text: &str) -> Result<i32, tokio_postgres::Error> {
    Ok(client
        .query_one("SELECT length($1)", &[&text])
        .await?
        .get(0))
}

async fn one(tx: &Tx<'_>) -> Result<i32, AppError> {
    Ok(length(&**tx, "a").await?)
}

struct Service {
    pool: PgPool,
    prefix: String,
}

impl Service {
    async fn total_length(&self, words: &[&str]) -> Result<i32, AppError> {
        let runs = AtomicUsize::new(0);
        let total = self.pool.transaction(async |tx| {
            runs.fetch_add(1, SeqCst);
            let mut total = length(&**tx, &self.prefix).await?;
            for word in words {
                total += length(&**tx, word).await?;
            }
            Ok::<_, AppError>(total)
        });
        Ok(total.await? * runs.load(SeqCst) as i32)
    }
}

#[tokio::test]
async fn closures_borrow_locals_inside_a_spawned_task() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("call_sites"));
    let task = tokio::spawn(async move {
        let owned = String::from("four");
        let borrowed: &str = &owned[..2];
        let service = Service {
            pool: pool.clone(),
            prefix: "abc".to_owned(),
        };
        let serializable = pool.scope().isolation_level(IsolationLevel::Serializable);
        let idempotent = pool.idempotent();
        Ok::<_, AppError>([
            pool.transaction(one).await?,
            serializable
                .transaction(async |tx| Ok::<_, AppError>(length(&**tx, borrowed).await?))
                .await?,
            idempotent
                .transaction(async |tx| Ok::<_, AppError>(length(&**tx, &owned).await?))
                .await?,
            service.total_length(&[borrowed, &owned]).await?,
            pool.query_one("SELECT length($1)", &[&borrowed])
                .await?
                .get(0),
            pool.run("length", async |client| length(client, borrowed).await)
                .await?,
            length(&*pool.get().await?, &owned).await?,
            pool.transaction(async move |tx| Ok::<_, AppError>(length(&**tx, &owned).await?))
                .await?,
        ])
    });
    assert_eq!(task.await.unwrap().unwrap(), [1, 2, 4, 9, 2, 2, 4, 4]);
}
